"""tools/compare.py on a very short study."""

import json
import sys
from pathlib import Path
from statistics import mean, stdev

import pytest
import yaml
from support.runs import REPOSITORY, execute, metrics, started, wait_until

TOOL = sys.executable, REPOSITORY / "tools/compare.py"


def test_a_study_stops_continues_and_reports_its_own_runs(tmp_path):
    ideas = {"idea.latent_temperature": 3, "idea.antithetic": True}
    study = {"tasks": ["demo"], "command": "sft", "seeds": [0, 1], "lrs": [1e-9, 3e-3]}
    study["settings"] = {"train.steps": 30, "train.warmup_steps": 0, "latent.max_thoughts": 1}
    study["settings"]["train.batch_size"] = 16
    study["settings"] |= {"prompt.max_answer_tokens": 3, "prompt.max_explanation_tokens": 2}
    study["variants"] = {"ideas": ideas}
    (tmp_path / "studies.yaml").write_text(yaml.safe_dump({"short": study}))
    command = *TOOL, "--studies", tmp_path / "studies.yaml", "--out", tmp_path, "--jobs", 1
    with started(*command) as job:
        wait_until(lambda: list(tmp_path.glob("demo/*/result.json")))
        job.terminate()
        assert job.wait() == 75
    (finished,) = tmp_path.glob("demo/*/result.json")
    written = finished.stat().st_mtime

    (line,) = json.loads(execute(*command, "--json").splitlines()[-1])["short"]
    assert finished.stat().st_mtime == written
    assert line["lr"] == 3e-3
    runs = [Path(run) for run in line["runs"]]
    assert metrics(runs[0]) != metrics(runs[1])
    found = [json.loads((run / "result.json").read_text())["test"]["accuracy"] for run in runs]
    assert line["accuracy"] == pytest.approx({"mean": mean(found), "sd": stdev(found)})
    assert f"{100 * mean(found):.1f} ± " in (tmp_path / "short.md").read_text()
    assert (tmp_path / "short.png").read_bytes().startswith(b"\x89PNG")
