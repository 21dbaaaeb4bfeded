"""`--out` replaces nothing but an earlier file of its own kind."""

import shutil
from pathlib import Path

import pytest
from support.runs import lines

from ds_latent.cli import main
from ds_latent.evaluation.estimates import majority

STORED = Path(__file__).parents[1] / "stored/format-2"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "home"))
    shutil.copy("data.jsonl", "train.jsonl")
    Path("link").symlink_to("rl-lora-kl/eval.jsonl")
    return Path.cwd()


COMMANDS = {
    "eval": ["eval", "rl-lora-kl/model", "--data", "data.jsonl", "--out"],
    "report": ["report", "rl-lora-kl", "--out"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_other_files_are_refused_before_any_work(home, capsys, command):
    before = {file: file.read_bytes() for file in home.rglob("*") if file.is_file()}
    # With no weights to load, only a refusal that comes first can name --out.
    (weights := home / "rl-lora-kl/model/explainer/model.safetensors").unlink()
    del before[weights]
    for target in (
        "rl-lora-kl/eval.jsonl",
        "rl-lora-kl/held-out.jsonl",
        "rl-lora-kl/rollouts/9.jsonl",
        "sft-coconut/model/policy/model.safetensors",
        "train.jsonl",
        "data.jsonl",
        "link",
        "sft-coconut",
        "data.jsonl/rows.jsonl",
    ):
        assert main([*COMMANDS[command], target]) == 2, target
        assert f"--out {target}" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in home.rglob("*") if file.is_file()} == before


def test_nothing_new_is_put_where_a_run_or_a_model_would_read_it(home, capsys):
    assert main(["export", "rl-lora-kl", "rl-lora-kl/checkpoints/step-9"]) == 2
    assert "belongs to the run" in capsys.readouterr().err
    shutil.move("sft-coconut/model", "alone")
    assert main([*COMMANDS["eval"], "alone/policy/adapter_config.json"]) == 2
    assert "belongs to the model" in capsys.readouterr().err
    assert main(["export", "sft-coconut", "sft-coconut/model"]) == 0


def test_its_own_earlier_file_is_replaced(home):
    for samples in (1, 2):
        assert (
            main([*COMMANDS["eval"], "rl-lora-kl/new/rows.jsonl", "--samples", str(samples)]) == 0
        )
        assert len(lines("rl-lora-kl/new/rows.jsonl")) == samples * len(lines("data.jsonl"))
        assert main([*COMMANDS["report"], "pages/run.html"]) == 0
    assert not Path("rl-lora-kl/report.html").exists()
    assert main([*COMMANDS["report"], "rl-lora-kl/new/rows.jsonl"]) == 2


def test_the_majority_vote_makes_a_bounded_number_of_comparisons_for_each_answer():
    calls = []

    def same(first, second):
        calls.append(1)
        return float(first) == float(second)

    answers = [*map(str, range(3000)), "2000.0", "2000.0", "7", None]
    assert majority(answers, same) == 2000
    assert len(calls) <= 64 * len(answers)
