"""Steps on real DeepSpeed engines against one process of plain torch."""

import json
from functools import cache
from statistics import mean, stdev

import pytest
import torch
from support import reference, rewards, tiny
from support.runs import lines, metrics, opened, optimizer_state, rollouts, train, weights
from torch.testing import assert_close

from ds_latent import LatentReasoner
from ds_latent.data.schedule import Schedule
from ds_latent.model.noise import noise_key
from ds_latent.rewards.answers import is_well_formed

LR, BATCH, GROUP, STEPS = 1e-3, 5, 4, 2
# Chains of 0 to 4 steps, so that ranks' loops differ in length and the cap of 3 is passed.
ROWS = [
    {"question": "4", "steps": [], "answer": "4"},
    {"question": "2+1+1+1+1", "steps": [f"<<{n}+1={n + 1}>>" for n in range(2, 6)], "answer": "6"},
    {"question": "9", "steps": [], "answer": "9"},
    *tiny.arithmetic(7),
]
SMALL_BATCHES = {"engine.token_budget": 30}
LAYOUTS = {
    "plain python": (1, {"engine.zero_stage": 2}),
    **{f"stage {n}": (2, {"engine.zero_stage": n}) for n in range(4)},
    **{
        f"stage {n}, micro-batches": (2, {"engine.zero_stage": n, **SMALL_BATCHES})
        for n in range(4)
    },
    **{
        f"stage {n}, short of memory": (
            2,
            {
                "engine.zero_stage": n,
                "engine.offload_optimizer": True,
                "engine.gradient_checkpointing": True,
                "engine.gather_for_decoding": False,
                "engine.decode_token_budget": 40,
                **SMALL_BATCHES,
            },
        )
        for n in (2, 3)
    },
    "stage 3, unbalanced": (2, {"engine.zero_stage": 3, "rl.balance": False}),
}


class PlainTorch:
    def __init__(self, model, parts, weight_decay, head_lr=LR):
        self.reasoner = LatentReasoner.from_pretrained(model)
        named = self.reasoner.named_parameters()
        self.weights = {name: w for name, w in named if name.startswith(parts)}
        groups = [
            {"params": w, "lr": LR if ".lm." in n else head_lr} for n, w in self.weights.items()
        ]
        self.adam = torch.optim.AdamW(groups, weight_decay=weight_decay)
        self.solid = {
            name: torch.ones_like(w, dtype=torch.bool) for name, w in self.weights.items()
        }

    def update(self, loss):
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.adam.step()
        for name, weight in self.weights.items():
            # AdamW blows a gradient that is mere rounding up to a full step.
            self.solid[name] &= (weight.grad.abs() > 1e-6) | (weight.grad == 0)
        return float(norm)

    def state(self):
        return {
            name: [
                t.detach().flatten() for t in (w, self.adam.state[w]["exp_avg"], self.solid[name])
            ]
            for name, w in self.weights.items()
        }


@cache
def plain_sft(model):
    plain, expected = PlainTorch(model, ("policy", "explainer"), 0.01), []
    for step in range(1, STEPS + 1):
        rows = [ROWS[index] for index in Schedule(0, len(ROWS), BATCH).batch(step)]
        keys = [noise_key(0, step, place, 0) for place in range(BATCH)]
        terms = reference.sft_terms(plain.reasoner, rows, keys, stage=step + 1)
        loss = sum(terms.values()) - 0.999 * terms["kl"]
        line = {name: value.item() for name, value in (terms | {"loss": loss}).items()}
        expected.append(line | {"grad_norm": plain.update(loss)})
    return expected, plain.state()


@cache
def plain_rl(model, estimator):
    plain, expected, outputs = PlainTorch(model, ("policy",), 0.0, LR / 10), [], {}
    reasoner = plain.reasoner
    policy, spec, limits = reasoner.policy, reasoner.spec, reasoner.spec.limits

    def actions(rollout):
        return reference.rl_actions(policy, limits, rollout, 1.0, estimator)

    for step in range(1, STEPS + 1):
        groups, outputs[step] = [], []
        for place, index in enumerate(Schedule(0, len(ROWS), BATCH).batch(step)):
            row = ROWS[index]
            (prompt,) = spec.prompts([row["question"]])
            keys = [noise_key(0, step, place, sample) for sample in range(GROUP)]
            group = [reference.roll_out(policy, limits, prompt, key, 1.0) for key in keys]
            texts = [spec.policy.decode(r.tokens) for r in group]
            scores = rewards.varied([row["question"]] * GROUP, [r.tokens for r in group])
            scores = [s + 0.5 * is_well_formed(t) for s, t in zip(scores, texts, strict=True)]
            gains = [(score - mean(scores)) / (stdev(scores) + 1e-6) for score in scores]
            with torch.no_grad():
                groups.append([(r, actions(r), gain) for r, gain in zip(group, gains, strict=True)])
            outputs[step] += texts
        losses, norms = [], []
        for mini_batch in (groups[:2], groups[2:]):
            members = [member for group in mini_batch for member in group]
            loss = sum(reference.ppo_loss(actions(r), old, gain) for r, old, gain in members)
            losses.append(loss.item() / len(members))
            if any(gain for *_, gain in members):
                norms.append(plain.update(loss / len(members)))
        expected.append({"loss": mean(losses), "grad_norm": mean(norms)})
    return expected, plain.state(), outputs


def assert_equals_plain(run, expected_lines, expected_state, tolerance=1e-3):
    for line, expected in zip(metrics(run), expected_lines, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, tolerance, 1e-5)
    state = optimizer_state(run / "checkpoints" / f"step-{STEPS}")
    assert state.keys() == expected_state.keys()
    for name, (weight, moment, solid) in expected_state.items():
        assert_close(state[name][1], moment, rtol=tolerance, atol=tolerance / 500)
        assert_close(state[name][0][solid], weight[solid], rtol=0, atol=LR / 20)


def present(line):
    return {key: value for key, value in line.items() if value is not None}


@pytest.fixture
def short(recipe, tmp_path):
    data = str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    common = {"data.train": data, "train.steps": STEPS, "train.batch_size": BATCH}
    own = {
        "sft": {"sft.first_stage": 2, "sft.steps_per_stage": 1, "train.lr_schedule": "constant"},
        "rl": {"rl.updates_per_step": 2, "reward.accuracy": 0},
    }
    return lambda command, changes: recipe(command, "run", common | own[command] | changes)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "unbalanced" not in name])
def test_sft_equals_plain_torch(on_ranks, short, models, tmp_path, layout, architecture):
    size, changes = LAYOUTS[layout]
    on_ranks(size, train, "sft", short("sft", changes | {"model.path": str(models[architecture])}))
    assert_equals_plain(tmp_path / "run", *plain_sft(models[architecture]))


@pytest.mark.parametrize(
    ("estimator", "architecture"), [("pathwise", "gpt2"), ("score", "llama"), ("none", "llama")]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rl_equals_plain_torch(on_ranks, short, models, tmp_path, layout, estimator, architecture):
    (size, changes), model = LAYOUTS[layout], models[architecture]
    changes = changes | {"model.path": str(model), "rl.latent_gradient": estimator}
    on_ranks(size, train, "rl", short("rl", changes | {"reward.coherence": 1e-12}))
    *expected, outputs = plain_rl(model, estimator)
    found = rollouts(tmp_path / "run")
    assert {step: [line["output"] for line in found[step]] for step in found} == outputs
    assert any(line["update_rank"] is None for line in found[1] + found[2])
    assert_equals_plain(tmp_path / "run", *expected, tolerance=5e-3)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (2, {"round_robin_gradients": True, "overlap_comm": True, "reduce_bucket_size": 2000}),
        (3, {"sub_group_size": 5000, "stage3_param_persistence_threshold": 100}),
    ],
)
def test_a_users_zero_options_change_nothing(on_ranks, short, models, tmp_path, stage, options):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": options}))
    settings = short("sft", {"engine.zero_stage": stage, "engine.deepspeed": tmp_path / "ds.json"})
    on_ranks(2, train, "sft", settings, 1)
    on_ranks(2, train, "sft", settings)
    assert_equals_plain(tmp_path / "run", *plain_sft(models["llama"]))


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("command", ["sft", "rl"])
def test_a_rank_with_nothing_to_do_keeps_in_step(on_ranks, short, tmp_path, command, stage):
    """One problem a step, some with no thought at all, and one problem to evaluate."""
    changes = {"train.batch_size": 1, "train.steps": 8, "rl.updates_per_step": 1}
    changes |= {"eval.max_problems": 1, "rl.balance": False, "engine.gather_for_decoding": False}
    on_ranks(1, train, command, short(command, changes | {"run.dir": str(tmp_path / "one")}))
    on_ranks(2, train, command, short(command, changes | {"engine.zero_stage": stage}))
    for two, one in zip(metrics(tmp_path / "run"), metrics(tmp_path / "one"), strict=True):
        assert present(two) == pytest.approx(present(one), rel=2e-3, abs=1e-5)
    assert lines(tmp_path / "run/eval.jsonl") == lines(tmp_path / "one/eval.jsonl")


def shares_held(world, settings):
    with opened(world, "rl", settings) as loop:
        loop.train()
        parts = loop.learner.reasoner.policy, loop.learner.reasoner.explainer
        return [
            sum(w.numel() + w.ds_tensor.numel() for w in part.parameters())
            / sum(w.ds_numel for w in part.parameters())
            for part in parts
        ]


def test_stage_3_partitions_the_policy_and_the_frozen_explainer(on_ranks, recipe):
    for shares in on_ranks(2, shares_held, recipe("rl", "run", {"engine.zero_stage": 3})):
        assert shares == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("stage", range(4))
def test_bf16_keeps_fp32_master_weights(on_ranks, recipe, models, tmp_path, stage):
    changes = {"engine.zero_stage": stage, "engine.precision": "bf16", "train.lr": 1e-6}
    on_ranks(2, train, "rl", recipe("rl", "run", changes))
    before, after = weights(models["llama"]), weights(tmp_path / "run/model")
    name = "policy/model.safetensors:model.norm.weight"
    # These weights are 1, where bf16 cannot hold a step smaller than 0.004.
    assert 0 < (after[name] - before[name]).abs().max() < 1e-5
    assert all(torch.equal(after[key], before[key]) for key in before if key.startswith("expl"))


@pytest.mark.parametrize(
    ("estimator", "stage"), [("pathwise", 3), ("score", 2), ("none", 1), ("mixed", 0)]
)
def test_bf16_rounding_moves_no_ratio(on_ranks, recipe, bases, tmp_path, estimator, stage):
    sharp = tmp_path / "sharp"
    tiny.make_reasoner(bases["gpt2"], **{"model.initial_log_variance": -9}).save_pretrained(sharp)
    changes = {"model.path": str(sharp), "engine.precision": "bf16", "train.lr": 0}
    changes |= {"rl.latent_gradient": estimator, "rl.updates_per_step": 2, "rl.epochs": 2}
    changes |= {"engine.zero_stage": stage, "engine.token_budget": 30, "train.steps": 1}
    on_ranks(
        2, train, "rl", recipe("rl", "run", changes | {"rl.clip": 1e-6, "train.batch_size": 10})
    )
    (line,) = metrics(tmp_path / "run")
    assert (line["updates"], line["clipped_tokens"], line["kl_tokens"]) == (4, 0, 0)
    assert not line["clipped_latents"]
    assert line["grad_norm"] > 0


def misaligned(world, settings):
    with opened(world, "sft", settings) as trainer:
        weights = trainer.run.learner.engine.module.named_parameters()
        return [name for name, weight in weights if weight.dim() > 1 and weight.data_ptr() % 16]


@pytest.mark.parametrize("stage", [1, 2])
def test_every_matrix_starts_on_16_bytes(on_ranks, recipe, stage):
    settings = recipe("sft", changes={"engine.zero_stage": stage, "engine.precision": "bf16"})
    assert on_ranks(2, misaligned, settings) == [[], []]
