"""RL runs on real ranks: rollout files, balancing, ties, and faulty rewards."""

from statistics import mean

import pytest
from support import rewards, tiny
from support.runs import REWARDS, lines, metrics, rollouts, train, weights
from torch.testing import assert_close

from ds_latent.common.errors import SharedError
from ds_latent.data.schedule import Schedule
from ds_latent.methods.grpo.objective import advantages


def using(name):
    return {"reward.functions": [f"{REWARDS}:{name}"]}


def test_every_line_agrees_with_itself_after_rows_move(on_ranks, recipe, data, tmp_path):
    changes = using("fingerprint") | {"train.batch_size": 5, "rl.updates_per_step": 2}
    on_ranks(2, train, "rl", recipe("rl", "moved", changes))
    on_ranks(2, train, "rl", recipe("rl", "stayed", changes | {"rl.balance": False}))
    problems, moved = lines(data), rollouts(tmp_path / "moved")
    assert sorted(file.name for file in (tmp_path / "moved/rollouts").iterdir()) == [
        f"{step}.jsonl" for step in range(1, 5)
    ]
    for step, found in moved.items():
        assert len({len(line["output"]) + line["n_latents"] for line in found}) > 3
        batch = Schedule(0, len(problems), 5).batch(step)
        assert [(line["uid"], line["index"], line["sample"], line["step"]) for line in found] == [
            (f"{step}-{place}_{sample}_0", index, sample, step)
            for place, index in enumerate(batch)
            for sample in range(4)
        ]
        for line in found:
            question, output, row = line["input"], line["output"], problems[line["index"]]
            assert (question, line["gts"]) == (row["question"], row["answer"])
            own = question, output, line["thoughts"], line["gts"], row["steps"]
            assert line["fingerprint"] == rewards.checksum(*own)
            assert line["lengths"] == [len(question), len(output)]
            assert line["nested"] == {"is_long": len(output) > 3, "missing": None}
            built_in = line["accuracy"] * (1 + 0.1 * line["coherence"]) + 0.5 * line["format"]
            assert line["score"] == pytest.approx(
                built_in + rewards.checksum(question, output) % 8 / 8
            )
            assert line["n_latents"] == 2 * len(line["thoughts"])
        for group in (found[i : i + 4] for i in range(0, 20, 4)):
            assert [r["advantage"] for r in group] == advantages([r["score"] for r in group])

    def moves(run):
        found = (line for step in rollouts(run).values() for line in step)
        return {(line["rollout_rank"], line["update_rank"]) for line in found if line["advantage"]}

    def imbalance(run):
        return mean(line["perf/imbalance"] for line in lines(run / "metrics.jsonl"))

    assert moves(tmp_path / "moved") == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert moves(tmp_path / "stayed") == {(0, 0), (1, 1)}
    assert imbalance(tmp_path / "moved") < imbalance(tmp_path / "stayed")


def test_tied_groups_cost_no_update(on_ranks, recipe, models, tmp_path):
    changes = using("constant") | {"reward.accuracy": 0, "reward.format": 0, "reward.coherence": 0}
    on_ranks(2, train, "rl", recipe("rl", "run", changes | {"train.weight_decay": 0.5}))
    run = tmp_path / "run"
    assert {(m["updates"], m["tied_groups"], m["loss"]) for m in metrics(run)} == {(0, 1, 0)}
    assert "Warning: for 4 steps, every group was tied" in (run / "train.log").read_text()
    # Nothing reads thoughts, so none is decoded; the explainer still reaches the model folder.
    assert {(r["advantage"], r["update_rank"], r["thoughts"]) for r in rollouts(run)[4]} == {
        (0, None, None)
    }
    assert_close(weights(run / "model"), weights(models["llama"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("one_short_on_rank_1", "7 results for 8 rollouts"), ("not_a_number", "NaN")],
)
def test_a_faulty_reward_stops_every_rank_and_is_named(on_ranks, recipe, tmp_path, name, complaint):
    with pytest.raises(SharedError, match=f"rewards.py:{name} returned {complaint}"):
        on_ranks(2, train, "rl", recipe("rl", "run", using(name)))
    assert metrics(tmp_path / "run") == []


def test_data_smaller_than_a_batch_and_without_steps_or_answers(on_ranks, recipe, tmp_path):
    data = tiny.write_rows(tmp_path / "two.jsonl", [{"question": "3+4"}, {"question": "5-2"}])
    changes = {"data.train": str(data), "train.batch_size": 5, "reward.accuracy": 0}
    assert on_ranks(2, train, "rl", recipe("rl", "run", changes)) == [0, 0]
    found = rollouts(tmp_path / "run")[1]
    assert len({line["uid"] for line in found}) == 20
    groups = {tuple(line["output"] for line in found[i : i + 4]) for i in range(0, 20, 4)}
    assert len(groups) == 5
    assert [line["epoch"] for line in metrics(tmp_path / "run")] == [0, 2, 5, 7]


@pytest.mark.parametrize("estimator", ["pathwise", "score", "none"])
def test_reward_rises(on_ranks, recipe, tmp_path, estimator):
    changes = using("shorter") | {"rl.latent_gradient": estimator, "train.steps": 30}
    on_ranks(1, train, "rl", recipe("rl", "run", changes | {"rl.group_size": 8, "train.lr": 3e-3}))
    found = [line["reward"] for line in metrics(tmp_path / "run")]
    assert mean(found[-5:]) > mean(found[:5]) + 0.5
