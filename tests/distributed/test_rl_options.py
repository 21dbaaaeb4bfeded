"""GRPO's options and warnings in real runs."""

from statistics import mean

import pytest
from support import tiny
from support.runs import REWARDS, assert_same_run, metrics, rollouts, train


def using(name):
    return {"reward.functions": [f"{REWARDS}:{name}"]}


def warnings(run):
    return [line for line in (run / "train.log").read_text().splitlines() if "Warning" in line]


def test_averaging_by_token_weighs_each_rollout_by_its_actions(on_ranks, recipe, tmp_path):
    changes = using("shorter") | {"rl.loss_average": "token", "rl.scale_advantages": False}
    changes |= {"train.steps": 1, "reward.format": 0, "reward.coherence": 0}
    on_ranks(2, train, "rl", recipe("rl", "run", changes))
    found = rollouts(tmp_path / "run")[1]
    for group in (found[i : i + 4] for i in range(0, 16, 4)):
        centre = mean(line["score"] for line in group)
        assert [r["advantage"] for r in group] == pytest.approx(
            [r["score"] - centre for r in group]
        )
    actions = [-line["reward/shorter"] + min(line["n_latents"] // 2 + 1, 3) for line in found]
    # Every ratio is 1 in the first update.
    loss = -sum(n * line["advantage"] for n, line in zip(actions, found, strict=True)) / sum(
        actions
    )
    assert loss > 0.1
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, rel=1e-4)


def test_epochs_reuse_the_rollouts_and_each_side_has_its_own_clip(on_ranks, recipe, tmp_path):
    changes = using("shorter") | {"train.steps": 1, "rl.epochs": 3, "rl.updates_per_step": 2}
    for name, more in {"even": {}, "higher": {"rl.clip_high": 100}}.items():
        on_ranks(1, train, "rl", recipe("rl", name, changes | more))
    (even,), (higher,) = metrics(tmp_path / "even"), metrics(tmp_path / "higher")
    assert even["updates"] == 6
    assert even["kl_tokens"] > 0.001
    assert 0 < higher["clipped_tokens"] < even["clipped_tokens"]


def test_a_kl_penalty_holds_the_policy_near_its_start(on_ranks, recipe, tmp_path):
    drift = {}
    for weight in (1e-9, 10):
        changes = using("shorter") | {"train.steps": 12, "rl.kl_weight": weight}
        on_ranks(1, train, "rl", recipe("rl", str(weight), changes))
        first, *_, last = metrics(tmp_path / str(weight))
        keys = "kl_to_start_tokens", "kl_to_start_latents"
        assert [first[key] for key in keys] == pytest.approx([0, 0], abs=1e-6)
        drift[weight] = [last[key] for key in keys]
    assert all(0 < held < free / 2 for held, free in zip(drift[10], drift[1e-9], strict=True))


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_tied_group_has_a_gradient_only_under_a_kl_penalty(on_ranks, recipe, tmp_path, weight):
    changes = {"reward.accuracy": 0, "reward.format": 0, "reward.coherence": 0, "train.steps": 2}
    settings = recipe("rl", "run", changes | {"reward.functions": [], "rl.kl_weight": weight})
    on_ranks(2, train_until_tied, settings)
    moved, tied = metrics(tmp_path / "run")
    assert (moved["tied_groups"], tied["tied_groups"]) == (0, 1)
    found = {line["update_rank"] for line in rollouts(tmp_path / "run")[2]}
    assert found == ({0, 1} if weight else {None})
    assert ((tied["grad_norm"] or 0) > 1e-3) == bool(weight)


def train_until_tied(world, settings):
    """The first step moves the policy, and every group of the second is tied."""
    spreads = iter([1, 0])

    def reward(completions):
        return [0, next(spreads)] * (len(completions) // 2)

    return train(world, "rl", settings, rewards=[reward])


OPTIONS = {
    "rl.kl_weight": 0.5,
    "rl.latent_gradient": "mixed",
    "rl.loss_average": "token",
    "rl.epochs": 2,
    "reward.functions": [f"{REWARDS}:varied", f"{REWARDS}:longer_thoughts"],
    "train.steps": 2,
    "train.lr": 1e-5,
}


@pytest.mark.parametrize("stage", [2, 3])
def test_the_options_hold_across_layouts_and_a_resume(on_ranks, recipe, tmp_path, stage):
    layout = {"engine.zero_stage": stage, "engine.token_budget": 30}
    on_ranks(1, train, "rl", recipe("rl", "one", OPTIONS))
    on_ranks(2, train, "rl", recipe("rl", "two", OPTIONS | layout))
    for two, one in zip(metrics(tmp_path / "two"), metrics(tmp_path / "one"), strict=True):
        for key in ("loss", "grad_norm", "kl_latents", "kl_to_start_tokens", "latent_noise"):
            assert two[key] == pytest.approx(one[key], rel=0.02, abs=1e-6)
    on_ranks(2, train, "rl", recipe("rl", "resumed", OPTIONS | layout), 1)
    on_ranks(2, train, "rl", recipe("rl", "resumed", OPTIONS | layout))
    assert_same_run(tmp_path / "resumed", tmp_path / "two")
    assert {f.name for f in (tmp_path / "two/model").iterdir()} == {
        "ds_latent.json",
        "policy",
        "seen.safetensors",
        "explainer",
    }


def test_each_cause_of_not_learning_is_named_once(on_ranks, recipe, tmp_path):
    hopeless = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "7+5", "answer": "1=2=3=+-"}])
    functions = [f"{REWARDS}:varied", f"{REWARDS}:constant"]
    changes = {
        "reward.functions": functions,
        "reward.coherence": 0,
        "train.steps": 13,
        "data.train": str(hopeless),
    }
    changes |= {"prompt.max_answer_tokens": 2, "rl.updates_per_step": 2, "rl.clip": 1e-6}
    on_ranks(
        1,
        train,
        "rl",
        recipe(
            "rl",
            "run",
            changes | {"rl.latent_gradient": "score", "rl.epochs": 2},
        ),
    )
    found = "\n".join(warnings(tmp_path / "run"))
    assert "reward/varied" not in found
    for cause in ("accuracy was the same", "reward/constant was the same", "ratio of the latents"):
        assert found.count(cause) == 1


def test_a_model_that_never_answers_is_named(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl", "run", {"prompt.max_answer_tokens": 1}))
    assert sum("no output was a well-formed" in line for line in warnings(tmp_path / "run")) == 1
