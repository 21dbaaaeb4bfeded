"""Forced codes, the transplant loss, the likelihood and its anchor, on real engines."""

import shutil

import pytest
from support import latent_reference, tiny
from support.runs import (
    assert_first_step,
    assert_same_run,
    lines,
    metrics,
    rollouts,
    train,
    untrained,
)

from ds_latent import LatentReasoner
from ds_latent.common.errors import SharedError
from ds_latent.data.schedule import Schedule
from ds_latent.model.noise import noise_key

ROWS = [{"question": "4", "steps": [], "answer": "4"}, *tiny.arithmetic(11)]
BATCH = 10
SMALL = {"engine.token_budget": 40}
LAYOUTS = {
    "one rank": (1, {}),
    **{f"stage {n}": (2, SMALL | {"engine.zero_stage": n}) for n in range(4)},
    "stage 3, short of memory": (
        2,
        {"engine.zero_stage": 3, "engine.token_budget": 1, "engine.gather_for_decoding": False},
    ),
}
LIKELIHOOD = {"rl.objective": "likelihood", "rl.group_size": 8, "reward.functions": []}


@pytest.fixture
def coded(recipe, bases, tmp_path):
    """coded(name, changes): SFT of a plain LM with forced codes and the transplant loss."""
    common = {
        "model.path": str(bases["llama"]),
        "data.train": str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS)),
        "train.batch_size": BATCH,
        "latent.max_thoughts": 3,
        "prompt.max_answer_tokens": 4,
        "prompt.max_explanation_tokens": 4,
        "sft.first_stage": None,
        "sft.method": "atp-latent",
        "sft.forced_share": 0.5,
        "sft.transplant": True,
    }
    return lambda name="run", changes=None: recipe("sft", name, common | (changes or {}))


@pytest.mark.parametrize(
    ("layout", "forced", "stage"),
    [*((name, True, 2) for name in LAYOUTS), ("stage 2", True, 3), ("stage 3", False, 2)],
)
def test_forced_codes_and_transplants_equal_the_reference(
    on_ranks, coded, tmp_path, layout, forced, stage
):
    (ranks, engine), numbered = LAYOUTS[layout], stage == 3
    changes = {"sft.first_stage": stage, "sft.last_stage": stage}
    if numbered:
        changes["parts.latent"] = {"name": "ds_latent.parts:CodeHead", "numbered": True}
    changes |= {"train.steps": 2, "sft.forced_share": 1 if forced else 0.1}
    settings = coded("run", engine | changes)
    on_ranks(ranks, train, "sft", settings)
    reasoner = untrained(settings)
    rows = [ROWS[index] for index in Schedule(0, len(ROWS), BATCH).batch(1)]
    keys = [noise_key(0, 1, place, 0) for place in range(BATCH)]
    hosts = [ROWS[noise_key(0, 1, n // 8 * 8, -2) % len(ROWS)]["question"] for n in range(BATCH)]
    terms = latent_reference.sft_terms(reasoner, rows, keys, hosts, stage, forced, numbered)
    assert all(terms.values())
    assert_first_step(tmp_path / "run", terms, {"code_loss": 5}, list(reasoner.parameters()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_likelihood_and_its_anchor_equal_the_reference(
    on_ranks, recipe, models, tmp_path, layout
):
    ranks, engine = LAYOUTS[layout]
    changes = {"train.batch_size": BATCH, "train.steps": 2, "rl.anchor_weight": 0.1}
    on_ranks(ranks, train, "rl", recipe("rl", "run", LIKELIHOOD | engine | changes))
    said, reasoner = rollouts(tmp_path / "run")[1], LatentReasoner.from_pretrained(models["llama"])
    assert len({line["n_latents"] for line in said}) > 2
    assert {line["update_rank"] for line in said} == set(range(ranks))
    keys = [noise_key(0, 1, place, 0) for place in range(BATCH)]
    terms = latent_reference.likelihood_terms(reasoner, said, keys)
    policy = reasoner.policy
    assert_first_step(tmp_path / "run", terms, {"anchor_loss": 0.1}, list(policy.parameters()))
    terms["gold_loss"].backward()
    assert all(weight.grad.any() for weight in policy.stop_head.parameters())


@pytest.mark.parametrize(
    "engine",
    [{"engine.zero_stage": 3}, {"model.lora_rank": 2, "engine.precision": "bf16"}],
    ids=["stage-3", "lora-bf16"],
)
def test_they_resume_exactly_across_the_end_of_forcing(on_ranks, coded, recipe, tmp_path, engine):
    further = LIKELIHOOD | engine | {"model.path": str(tmp_path / "sft-whole/model")}
    for command, settings in {
        "sft": lambda name: coded(name, engine),
        "rl": lambda name: recipe("rl", name, further),
    }.items():
        on_ranks(2, train, command, settings(f"{command}-whole"))
        assert on_ranks(2, train, command, settings(command), 1) == [75, 75]
        on_ranks(2, train, command, settings(command))
        assert_same_run(tmp_path / command, tmp_path / f"{command}-whole")
    assert "Forced codes up to step 2, then the" in (tmp_path / "sft/train.log").read_text()


def test_further_training_keeps_the_codes_and_the_explainer(on_ranks, coded, recipe, tmp_path):
    numbered = {"parts.latent": {"name": "ds_latent.parts:CodeHead", "numbered": True}}
    on_ranks(1, train, "sft", coded("first", numbered))
    further = {"model.path": str(tmp_path / "first/model"), "sft.forced_share": 0}
    on_ranks(1, train, "sft", coded("named", further | numbered))
    on_ranks(1, train, "sft", coded("inherited", further))
    assert metrics(tmp_path / "inherited") == metrics(tmp_path / "named")
    assert metrics(tmp_path / "inherited")[0]["code_loss"] > 0
    changes = {"model.path": further["model.path"], "rl.anchor_weight": 0}
    on_ranks(1, train, "rl", recipe("rl", "rl", LIKELIHOOD | changes))
    assert lines(tmp_path / "rl/eval.jsonl")[-1]["worked_steps"] is not None


def test_nothing_rests_on_untrained_weights(on_ranks, recipe, bases, tmp_path):
    (shutil.copytree(bases["llama"], bare := tmp_path / "bare") / "model.safetensors").unlink()
    plain = {"model.path": str(bare), "prompt.max_answer_tokens": 4}
    with pytest.raises(SharedError, match="no weights to adapt"):
        on_ranks(1, train, "sft", recipe("sft", "lora", plain | {"model.lora_rank": 2}))
    with pytest.raises(SharedError, match="no trained explainer"):
        on_ranks(1, train, "rl", recipe("rl", "rl", plain | LIKELIHOOD))
    on_ranks(2, train, "sft", recipe("sft", "sft", plain))
    assert "trained from scratch" in (tmp_path / "sft/train.log").read_text()


def test_grpo_takes_the_anchor_on_any_layout(on_ranks, recipe, tmp_path):
    anchored = {"rl.anchor_weight": 1, "reward.coherence": 0, "train.steps": 2}
    on_ranks(1, train, "rl", recipe("rl", "free", anchored | {"rl.anchor_weight": 0}))
    on_ranks(1, train, "rl", recipe("rl", "one", anchored))
    on_ranks(2, train, "rl", recipe("rl", "two", anchored | LAYOUTS["stage 3"][1]))
    free, one, two = (metrics(tmp_path / name) for name in ("free", "one", "two"))
    assert one[0]["grad_norm"] != pytest.approx(free[0]["grad_norm"], rel=0.01)
    for key in ("anchor_loss", "grad_norm"):
        assert [m[key] for m in two] == pytest.approx([m[key] for m in one], rel=2e-3)


def test_a_fixed_count_learns_from_the_likelihood(on_ranks, coded, recipe, tmp_path):
    coconut = {"sft.forced_share": 0, "latent.heads": False, "sft.explainer_weight": 0}
    on_ranks(2, train, "sft", coded("sft", coconut))
    changes = LIKELIHOOD | {"model.path": str(tmp_path / "sft/model"), "train.steps": 12}
    changes["train.lr"] = 0.01
    with pytest.raises(SharedError, match=r"no explainer: set rl\.anchor_weight to 0"):
        on_ranks(1, train, "rl", recipe("rl", "rl", changes | {"rl.anchor_weight": 1}))
    on_ranks(2, train, "rl", recipe("rl", "rl", changes))
    first, *_, last = metrics(tmp_path / "rl")
    assert last["gold_loss"] < 0.8 * first["gold_loss"]


@pytest.mark.parametrize(
    ("command", "changes", "complaint"),
    [
        ("sft", {"sft.forced_share": 1}, "needs a latent with codes.*has GaussianHead"),
        ("rl", {"rl.objective": "likelihood"}, "rl.group_size is for `rl.objective: grpo`"),
        ("rl", LIKELIHOOD | {"reward.accuracy": 0}, "reward.accuracy is for"),
        ("rl", {"rl.anchor_weight": 1, "rl.latent_gradient": "score"}, "needs rl.latent_gradient"),
        ("rl", LIKELIHOOD | {"reward.coherence": 5}, "reward.coherence is for"),
        ("sft", {"model.explainer_layers": 1}, "brings its own explainer"),
    ],
)
def test_what_would_be_ignored_is_refused(on_ranks, recipe, command, changes, complaint):
    with pytest.raises(SharedError, match=complaint):
        on_ranks(1, train, command, recipe(command, "run", changes))
