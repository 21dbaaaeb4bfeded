"""tools/compare.py on a very short study."""

import json
import sys
from pathlib import Path
from statistics import mean, stdev

import pytest
import yaml
from support.runs import REPOSITORY, execute, lines, started, wait_until

import ds_latent

TOOL = sys.executable, REPOSITORY / "tools/compare.py"
STUDY = {
    "tasks": ["demo"],
    "command": "sft",
    "seeds": [0, 1],
    # Only the one in the middle can learn.
    "lrs": [1e-9, 3e-3, 1e-8],
    "settings": {
        "train.steps": 30,
        "train.warmup_steps": 0,
        "train.batch_size": 16,
        "latent.max_thoughts": 1,
        "prompt.max_answer_tokens": 3,
        "prompt.max_explanation_tokens": 2,
    },
    "variants": {"wide": {"latent.per_thought": 3}},
}


def test_a_study_stops_continues_and_reports_its_own_runs(tmp_path):
    (tmp_path / "studies.yaml").write_text(yaml.safe_dump({"short": STUDY}))
    command = *TOOL, "--studies", tmp_path / "studies.yaml", "--out", tmp_path, "--jobs", 1
    with started(*command) as job:
        wait_until(lambda: list(tmp_path.glob("demo/*/result.json")))
        job.terminate()
        assert job.wait() == 75
    logs = (file.with_name("train.log") for file in tmp_path.glob("demo/*/result.json"))
    written = {file: file.stat().st_mtime for file in logs}
    assert len(written) < 4

    (line,) = json.loads(execute(*command, "--json").splitlines()[-1])["short"]
    assert {file: file.stat().st_mtime for file in written} == written
    assert (line["variant"], line["lr"]) == ("wide", 3e-3)
    runs = [Path(run) for run in line["runs"]]
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    found = [(c["run"]["seed"], c["train"]["lr"], c["latent"]["per_thought"]) for c in configs]
    assert found == [(0, 3e-3, 3), (1, 3e-3, 3)]

    test = tmp_path / "demo/data/test.jsonl"
    scores = [ds_latent.evaluate(run / "model", test)["accuracy"] for run in runs]
    on_val = [lines(run / "eval.jsonl")[-1]["accuracy"] for run in runs]
    # Otherwise the wrong seed or split could give the right figures.
    assert scores[0] != scores[1] and mean(scores) != pytest.approx(mean(on_val))
    assert line["accuracy"] == pytest.approx({"mean": mean(scores), "sd": stdev(scores)})
    assert [curve[-1] for curve in line["curves"]] == [[30, accuracy] for accuracy in on_val]
    assert (
        f"{100 * mean(scores):.1f} ± {100 * stdev(scores):.1f}"
        in (tmp_path / "short.md").read_text()
    )
    assert (tmp_path / "short.png").read_bytes().startswith(b"\x89PNG")
