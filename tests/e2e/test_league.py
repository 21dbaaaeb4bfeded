"""tools/league.py and tools/published.py, cut short."""

import json
import sys
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from support.runs import REPOSITORY, execute

import ds_latent


def test_the_league_gives_equal_time_and_ranks_by_validation(tmp_path):
    command = sys.executable, REPOSITORY / "tools/league.py", "arithmetic", "--out", tmp_path
    options = "--methods", "no-cot", "pause", "--seconds", 1, "--lrs", 1e-9, 4e-3, "--leaders", 1
    lines = json.loads(execute(*command, *options, "--jobs", 1, "--json").splitlines()[-1])
    assert [(len(line["runs"]), line["lr"]) for line in lines] == [(3, 4e-3), (1, 4e-3)]

    def read(run):
        config = yaml.safe_load((Path(run) / "config.yaml").read_text())
        return config, json.loads((Path(run) / "result.json").read_text())

    costs = {
        config["sft"]["method"]: fmean(result["step_seconds"][3:])
        for config, result in map(read, tmp_path.glob("arithmetic/sft-*"))
        if "val" not in result
    }
    (first, won), (second, lost) = (read(line["runs"][0]) for line in lines)
    assert won["val"]["accuracy"] >= lost["val"]["accuracy"]
    for config in (first, second):
        assert config["train"]["steps"] == max(1, round(1 / costs[config["sft"]["method"]]))
    test = ds_latent.evaluate(
        f"{lines[1]['runs'][0]}/model", tmp_path / "arithmetic/data/test.jsonl"
    )
    assert lines[1]["accuracy"]["mean"] == pytest.approx(test["accuracy"])
    assert f"| {lines[1]['variant']}" in (tmp_path / "league.md").read_text()
    assert (tmp_path / "league.png").read_bytes().startswith(b"\x89PNG")


def test_a_curve_is_set_beside_the_published_one(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    from published import beside_curves

    # In their terms, the student falls from 1.5 to 0.3 at step 1,001, and the teacher stays at 1.
    lines = [{"text_loss": 1 if n < 1000 else 0.2, "teacher_loss": 0.6} for n in range(5000)]
    rows = {(row["loss"], row["step"]): row for row in beside_curves(lines)}
    assert (rows["student", 500]["ours"], rows["student", 1500]["ours"]) == (1.5, 0.3)
    assert rows["student", 1500]["ours reaches it at"] == 1044
    assert (rows["teacher", 500]["factor"], rows["teacher", 1000]["factor"]) == (0.1, None)


def test_a_step_of_all_paths_has_every_partial_sum(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    from published import with_all_paths

    assert with_all_paths({"question": "3 1 9"})["steps"] == ["3 -3", "4 2 -2 -4"]
