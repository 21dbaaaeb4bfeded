"""What the commands say before any weights load."""

import shutil

from support import tiny
from support.runs import (
    REWARDS,
    flags,
)
from transformers import ByT5Tokenizer

from ds_latent.cli import main
from ds_latent.common.errors import EXIT_REFUSED


def test_a_dry_run_shows_an_example_without_weights(bases, tmp_path, capsys):
    base = shutil.copytree(
        bases["llama"], tmp_path / "base", ignore=lambda *_: ["model.safetensors"]
    )
    (data := tmp_path / "a.csv").write_text("start,rest,steps,answer\n2,+1+1,<<2+1=3>> <<3+1=4>>,4")
    settings = {"model.path": base, "data.train": data, "run.dir": tmp_path / "run"}
    settings |= {"data.columns.question": "{start}{rest}", "prompt.max_answer_tokens": 9}
    words = [*flags(settings | {"train.steps": 4, "train.batch_size": 2}), "--dry-run"]
    assert main(["sft", *words]) == 0
    assert "Method: packed-tokens\n" in capsys.readouterr().out
    assert main(["sft", *words, "--method", "atp-latent"]) == 0
    output = capsys.readouterr().out
    for part in (
        "(0.5 steps an epoch)",
        "stage 1 from step 1, stage 2 from step 3",
        r"'2+1+1\n<|start-latent|>'",
        r"'<|end-latent|><<3+1=4>>\n### 4<|end|>'",
        "'<|end-latent|>### 4<|end|>'",
    ):
        assert part in output
    assert main(["rl", *words, "--reward.functions", f"{REWARDS}:constant"]) == 0
    assert "reward    3.2 (accuracy 1.0" in capsys.readouterr().out
    assert main(["rl", *words, "--reward.functions", f"{REWARDS}:not_a_number"]) == EXIT_REFUSED
    assert not (tmp_path / "run").exists()


def test_a_tokenizer_written_in_python_can_measure_the_data(recipe, tmp_path, capsys):
    base = tiny.write_lm(tmp_path / "base", "llama", ByT5Tokenizer())
    settings = recipe("sft", "run", {"model.path": base, "prompt.max_answer_tokens": 9})
    assert main(["sft", *flags(settings), "--dry-run"]) == 0
    assert "The longest problem takes" in capsys.readouterr().out


def test_a_misspelt_flag_gets_a_suggestion(capsys):
    assert main(["--local_rank=0", "rl", "--train.step", "5"]) == EXIT_REFUSED
    assert "Did you mean train.steps?" in capsys.readouterr().err
