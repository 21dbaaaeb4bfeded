"""Every preset on real engines: against its slow reference, and on to the probe and RL."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from support import latent_reference, reference, tiny
from support import preset_reference as slow
from support.runs import (
    assert_first_step,
    assert_same_run,
    flags,
    lines,
    metrics,
    rollouts,
    train,
    untrained,
)

from ds_latent import LatentReasoner, probe
from ds_latent.api.arguments import make_job
from ds_latent.common.errors import SharedError, UserError
from ds_latent.config.presets import PRESETS
from ds_latent.data.schedule import Schedule
from ds_latent.methods.sft.examples import mixed_stages
from ds_latent.model.noise import noise_key

ROWS = [{"question": "4", "steps": [], "answer": "4"}, *tiny.arithmetic(5)]
BATCH, CAP = len(ROWS), 2
FIRST = [ROWS[index] for index in Schedule(0, BATCH, BATCH).batch(1)]
KEYS = [noise_key(0, 1, place, 0) for place in range(BATCH)]
HOSTS = [ROWS[noise_key(0, 1, 0, -2) % BATCH]["question"]] * BATCH
MIXED = mixed_stages(CAP, 0.3, 0, 1, BATCH)
AT_THE_CAP = {"latent.max_thoughts": CAP, "sft.first_stage": CAP}
WEIGHTS = {"code_loss": 5, "kl": 0.001}

# What makes each preset small, and its loss terms.
CASES = {
    "no-cot": ({}, lambda r: slow.curriculum(r, FIRST, [0] * BATCH, 0)),
    "cot": ({}, lambda r: slow.curriculum(r, FIRST, [0] * BATCH, 10)),
    "coconut": (AT_THE_CAP, lambda r: slow.curriculum(r, FIRST, MIXED, CAP)),
    "sim-cot": (AT_THE_CAP, lambda r: slow.curriculum(r, FIRST, [CAP] * BATCH, CAP)),
    "atp-latent": (AT_THE_CAP, lambda r: reference.sft_terms(r, FIRST, KEYS, CAP)),
    "codi": ({"latent.max_thoughts": 3}, lambda r: slow.codi(r, FIRST, 3)),
    "codi-sim-cot": ({"latent.max_thoughts": CAP}, lambda r: slow.codi(r, FIRST, CAP)),
    "pccot": (
        {"latent.max_thoughts": 5},
        lambda r: slow.codi(r, FIRST, 5, partial(slow.jacobi, iterations=3), first_layer=1),
    ),
    "soft-tokens": ({"latent.max_thoughts": CAP}, lambda r: slow.soft_tokens(r, FIRST, CAP, 4)),
    "forced-codes": (
        {"latent.max_thoughts": 3},
        lambda r: latent_reference.sft_terms(r, FIRST, KEYS, HOSTS, 3, True, False),
    ),
    "packed-tokens": (
        {"latent.max_thoughts": CAP},
        lambda r: slow.soft_tokens(r, FIRST, CAP, 2, HOSTS),
    ),
    "pause": (
        {},
        lambda r: slow.curriculum(r, FIRST, [6] * BATCH, 6, partial(slow.jacobi, iterations=0), 1),
    ),
    "codi-no-latents": ({}, lambda r: slow.codi(r, FIRST, 0)),
}
THINKERS = [name for name in PRESETS if name not in ("no-cot", "cot", "codi-no-latents")]
LAYOUTS = [(1, {}), *((2, {"engine.zero_stage": n, "engine.token_budget": 60}) for n in range(3))]
LAYOUTS += [(2, {"engine.zero_stage": 3, "engine.token_budget": 1})]


@pytest.fixture
def preset(recipe, bases, tmp_path):
    """preset(method, name, changes): its settings for a plain LM."""
    common = {
        "model.path": str(bases["llama"]),
        "data.train": str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS)),
        "train.batch_size": BATCH,
        "train.steps": 2,
        "eval.max_problems": 2,
        "prompt.max_answer_tokens": 4,
        "prompt.max_explanation_tokens": 2,
    }

    def settings(method, name="run", changes=None):
        usual = {k: v for k, v in recipe("sft", name).items() if k != "sft.first_stage"}
        return usual | common | {"sft.method": method} | CASES[method][0] | (changes or {})

    return settings


def test_every_preset_has_a_reference():
    assert CASES.keys() == PRESETS.keys()
    assert len(set(MIXED)) > 1


@pytest.mark.parametrize("method", PRESETS)
def test_loss_and_gradient_equal_the_reference_on_any_layout(on_ranks, preset, tmp_path, method):
    reasoner = untrained(preset(method))
    terms, seconds = CASES[method][1](reasoner), []
    for number, (ranks, engine) in enumerate(LAYOUTS):
        on_ranks(ranks, train, "sft", preset(method, str(number), engine))
        assert_first_step(tmp_path / str(number), terms, WEIGHTS, reasoner.parameters())
        seconds.append(metrics(tmp_path / str(number))[1]["loss"])
    assert seconds == pytest.approx(seconds[:1] * len(LAYOUTS), rel=1e-3)


@pytest.mark.parametrize("method", PRESETS)
def test_it_resumes_under_lora_and_goes_on(on_ranks, preset, recipe, tmp_path, method):
    lora = {"model.lora_rank": 2, "engine.zero_stage": 3, "engine.precision": "bf16"}
    on_ranks(2, train, "sft", preset(method, "whole", lora))
    assert on_ranks(2, train, "sft", preset(method, "run", lora), 1) == [75, 75]
    on_ranks(2, train, "sft", preset(method, "run", lora))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    model = tmp_path / "run/model"
    assert json.loads((model / "ds_latent.json").read_text())["settings"]["method"] == method
    if method in THINKERS:
        assert probe(model, ROWS[:3])["count"] == 3
        changes = {"model.path": str(model), "train.steps": 1, "engine.zero_stage": 3}
        on_ranks(2, train, "rl", recipe("rl", "rl", changes))
        assert metrics(tmp_path / "rl")[0]["grad_norm"] > 0


@pytest.mark.parametrize("transplant", [False, True])
def test_stretching_equals_the_reference_and_resumes(on_ranks, preset, tmp_path, transplant):
    changes = {"sft.stretch": True, "sft.transplant": transplant, "latent.max_thoughts": 4}
    rows = list(FIRST)
    for place, (first, own) in zip(
        (1, 3, 5), zip(FIRST[::2], FIRST[1::2], strict=True), strict=True
    ):
        if first["steps"] and own["steps"] and len(steps := first["steps"] + own["steps"]) <= 4:
            rows[place] = own | {
                "question": f"{first['question']} {own['question']}",
                "steps": steps,
            }
    assert 0 < sum(row not in FIRST for row in rows) < 3
    reasoner = untrained(preset("packed-tokens", "run", changes))
    terms = slow.soft_tokens(reasoner, rows, 4, 2, HOSTS * transplant, stretch=True)
    for number, (ranks, engine) in enumerate(LAYOUTS):
        on_ranks(ranks, train, "sft", preset("packed-tokens", str(number), changes | engine))
        assert_first_step(tmp_path / str(number), terms, WEIGHTS, reasoner.parameters())
    assert (
        on_ranks(2, train, "sft", preset("packed-tokens", "run", changes | engine), 1) == [75] * 2
    )
    on_ranks(2, train, "sft", preset("packed-tokens", "run", changes | engine))
    assert_same_run(tmp_path / "run", tmp_path / str(number))


def test_stretching_stays_within_the_context(on_ranks, preset, tmp_path):
    # Its positions are a table, which has just room for the longest problem.
    short = tiny.write_lm(tmp_path / "short", "gpt2", max_position_embeddings=38)
    changes = {"model.path": str(short), "sft.stretch": True, "latent.max_thoughts": 6}
    changes |= {"sft.first_stage": 0, "sft.last_stage": 0, "train.steps": 8}
    assert on_ranks(1, train, "sft", preset("codi", "run", changes)) == [0]


def test_pccot_with_enough_iterations_is_the_sequential_loop(on_ranks, preset, tmp_path):
    loops = {
        "enough": {"name": "ds_latent.parts:Jacobi", "iterations": 5},
        "few": {"name": "ds_latent.parts:Jacobi", "iterations": 1},
        "sequential": None,
    }
    found = {}
    for name, loop in loops.items():
        on_ranks(1, train, "sft", preset("pccot", name, {"parts.loop": loop}))
        (said,) = LatentReasoner.from_pretrained(tmp_path / name / "model").generate("5-2")
        found[name] = torch.tensor(metrics(tmp_path / name)[0]["grad_norm"]), said.latents
    torch.testing.assert_close(found["enough"], found["sequential"], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(found["few"][1], found["sequential"][1], rtol=1e-3, atol=1e-3)


def test_soft_tokens_decode_as_the_reference_does(preset):
    reasoner = untrained(preset("packed-tokens"))
    policy = reasoner.policy
    with torch.no_grad():
        policy.latent_head.shifts[1].weight.normal_()
        policy.stop_head.start_patient()
        prompt, latents, likeliest = latent_reference.prompt_of(reasoner, "5-2"), [], []
        for _ in range(2 * CAP):
            tops = slow.place_logits(policy, prompt + latents).topk(10)
            vectors = policy.lm.get_input_embeddings()(tops.indices)
            likeliest += tops.indices[:, 0].tolist()
            latents.append(
                slow.superposed(policy, (tops.values.softmax(-1)[..., None] * vectors).sum(1))
            )
    (said,) = reasoner.generate("5-2", max_thoughts=CAP)
    torch.testing.assert_close(said.latents.flatten(0, 1), torch.stack(latents))
    one, other = reasoner.generate("5-2", temperature=0.01, samples=2, max_thoughts=CAP)
    assert not torch.allclose(one.latents, other.latents)
    tokenizer = reasoner.spec.policy.tokenizer
    ends = reasoner.spec.policy.eos
    spelt = [[t for t in likeliest[n : n + 8] if t not in ends] for n in (0, 8)]
    assert said.thoughts == [tokenizer.decode(tokens).strip() for tokens in spelt]
    assert one.thoughts != other.thoughts
    assert reasoner.generate("5-2", latents=[said.latents])[0].thoughts is None


@pytest.mark.parametrize("cap", [2, 3])
def test_steps_that_overflow_their_places_get_a_warning(on_ranks, preset, tmp_path, cap):
    # At a cap of 2, the last thought of a three-step problem has two steps and a line break.
    on_ranks(1, train, "sft", preset("packed-tokens", "run", {"latent.max_thoughts": cap}))
    log = (tmp_path / "run/train.log").read_text()
    assert log.count("up to 15, than their 8 places") == log.count("Warning") == (cap == 2)


def test_earlier_stages_are_mixed_in_evenly():
    counts = Counter(mixed_stages(3, 0.3, 0, 1, 10_000))
    assert [counts[stage] for stage in range(4)] == pytest.approx([1000] * 3 + [7000], abs=120)
    assert set(mixed_stages(3, 0, 0, 1, 100)) == {3}


def test_the_published_chain_from_text_to_coconut_to_sim_cot(on_ranks, preset, tmp_path):
    on_ranks(1, train, "sft", preset("cot", "cot"))
    for method, before in (("coconut", "cot"), ("sim-cot", "coconut"), ("codi", "cot")):
        start = {"model.path": str(tmp_path / before / "model")}
        on_ranks(2, train, "sft", preset(method, method, start))
    assert lines(tmp_path / "sim-cot/eval.jsonl")[-1]["worked_steps"] is not None
    unnamed = preset("codi", "next", {"model.path": str(tmp_path / "codi/model")})
    with pytest.raises(SharedError, match="was trained with `--method codi`"):
        on_ranks(1, train, "sft", unnamed | {"sft.method": None})
    with pytest.raises(SharedError, match=r"per_thought is 2, but .* Set it to 1"):
        on_ranks(1, train, "sft", unnamed | {"sft.method": "coconut"})


def test_a_model_without_thoughts_takes_any_method_afresh(on_ranks, preset, tmp_path):
    on_ranks(1, train, "sft", preset("no-cot", "none"))
    start = {"model.path": str(tmp_path / "none/model"), "latent.max_thoughts": None}
    reasoner = untrained(preset("atp-latent", "run", start))
    assert (reasoner.spec.settings.max_thoughts, reasoner.spec.settings.heads) == (10, True)
    assert reasoner.policy.latent_head.log_var.bias.eq(-4).all()


def test_the_log_says_where_a_run_leaves_its_preset(cli, preset):
    def first_lines(changes):
        own = preset("coconut", "run", {"latent.max_thoughts": 3, "sft.first_stage": 0} | changes)
        return cli("sft", "--dry-run", *flags(own))

    assert "Method: coconut\n" in first_lines({})
    said = first_lines({"sft.curriculum": False})
    assert "coconut, but with sft.curriculum False\n" in said
    assert "Curriculum: stage 3 from step 1\n" in said


def test_a_fixed_count_gains_a_stop_head(on_ranks, preset, recipe, tmp_path):
    on_ranks(1, train, "sft", preset("codi", "codi"))
    gain = {"model.path": str(tmp_path / "codi/model")}
    gain["parts.stop_rule"] = "ds_latent.parts:StopHead"
    on_ranks(2, train, "rl", recipe("rl", "rl", gain | {"train.batch_size": 16, "train.steps": 1}))
    assert lines(tmp_path / "rl/eval.jsonl")[0]["n_thoughts"] == 3
    counts = Counter(line["n_latents"] for line in rollouts(tmp_path / "rl")[1])
    assert 32 < counts[3] < 64
    on_ranks(2, train, "sft", preset("codi", "sft", gain | {"train.steps": 30, "train.lr": 0.02}))
    assert lines(tmp_path / "sft/eval.jsonl")[-1]["n_thoughts"] < 3
    further = preset("codi", "further", {"model.path": str(tmp_path / "sft/model")})
    assert untrained(further).spec.stops_early


def test_rl_without_an_explainer_resumes_without_its_start(on_ranks, preset, recipe, tmp_path):
    on_ranks(1, train, "sft", preset("coconut", "sft"))
    settings = recipe("rl", "rl", {"model.path": str(tmp_path / "sft/model")})
    with pytest.raises(SharedError, match=r"no explainer: set reward\.coherence to 0"):
        on_ranks(1, train, "rl", settings | {"reward.coherence": 0.1})
    with pytest.raises(SharedError, match=r"the latents of .* have no density"):
        on_ranks(1, train, "rl", settings | {"rl.latent_gradient": "score"})
    assert on_ranks(1, train, "rl", settings, 1) == [75]
    shutil.rmtree(tmp_path / "sft")
    assert on_ranks(1, train, "rl", settings) == [0]


def test_a_preset_by_flag_and_by_name_is_overridden_by_any_setting(cli, preset):
    settings = {k: v for k, v in preset("pccot").items() if k != "sft.method"}
    config = make_job("pccot", settings).config
    assert (config.latent.per_thought, config.latent.max_thoughts) == (1, 5)
    heavier = {"parts.method": {"name": "ds_latent.parts:Codi", "weight": 20}}
    options = make_job("pccot", settings | heavier).config.parts.method.options
    assert options == {"embeddings": False, "weight": 20}
    with pytest.raises(UserError, match=r"a preset \(no-cot, cot"):
        make_job("cody", settings)
    words = [word for key, value in settings.items() for word in (f"--{key}", value)]
    assert "teacher   '<|latent|>" in cli("sft", "--method", "codi", "--dry-run", *words)
    assert "one of no-cot, cot" in cli("sft", "--method", "cody", *words, status=2)
