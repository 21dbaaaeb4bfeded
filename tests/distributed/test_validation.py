"""Evaluation during a run, against `ds-latent eval`."""

import json

import pytest
from support import tiny
from support.runs import (
    lines,
    train,
)

from ds_latent import LatentReasoner


def test_batch_size_and_ranks_change_no_result(cli, on_ranks, recipe, models, data, val, tmp_path):
    words = "eval", models["llama"], "--data", val, "--json"
    report = json.loads(cli(*words))
    assert json.loads(cli(*words, "--token-budget", 1)) == report
    changes = {"data.val": [str(data), str(val)], "eval.max_problems": None}
    on_ranks(2, train, "rl", recipe("rl", "run", changes | {"engine.zero_stage": 3}), 1)
    (line,), summary = lines(tmp_path / "run/eval.jsonl"), report["sets"]["val"]
    assert summary.pop("seen_unknown") == 0
    assert {key: line[key] for key in summary} == summary | {"seen": 50}
    assert "50 of 70 validation" in (tmp_path / "run/train.log").read_text()


def test_a_hold_out_can_be_evaluated_and_a_wider_one_leaves_out_what_was_trained_on(
    cli, on_ranks, recipe, tmp_path
):
    cut = {"data.val_share": 0.1, "train.steps": 1, "eval.max_problems": None}
    on_ranks(1, train, "sft", recipe("sft", "sft", cut | {"train.batch_size": 50}))
    model, held_out = tmp_path / "sft/model", tmp_path / "sft/held-out.jsonl"
    report = json.loads(cli("eval", model, "--data", held_out, "--json"))
    last, count = lines(tmp_path / "sft/eval.jsonl")[-1], len(lines(held_out))
    assert (report["count"], report["seen"], report["n_tokens"]) == (count, 0, last["n_tokens"])
    for share in (0.1, 0.4):
        changes = cut | {"model.path": str(model), "data.val_share": share}
        on_ranks(1, train, "rl", recipe("rl", str(share), changes))
        first, *_ = lines(tmp_path / f"{share}/eval.jsonl")
        more = len(lines(tmp_path / f"{share}/held-out.jsonl")) - count
        assert (first["count"], first["seen"], more > 0) == (count, more, share == 0.4)


def test_evaluation_runs_free_and_meets_each_problem_once(on_ranks, recipe, tmp_path):
    rows = tiny.unseen(263)
    val = tiny.write_rows(tmp_path / "val.jsonl", rows)
    changes = {"data.val": str(val), "eval.max_problems": None, "sft.last_stage": 2}
    on_ranks(2, train, "sft", recipe("sft", "run", changes | {"engine.zero_stage": 3}))
    free = LatentReasoner.from_pretrained(tmp_path / "run/model").generate(
        [r["question"] for r in rows]
    )
    last = lines(tmp_path / "run/eval.jsonl")[-1]
    assert (last["count"], last["stage"]) == (263, 2)
    assert last["n_tokens"] == pytest.approx(sum(len(g.tokens) for g in free) / 263)
    assert last["n_thoughts"] == pytest.approx(sum(g.n_thoughts for g in free) / 263)
