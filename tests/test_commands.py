"""The command line, as a user runs it."""

import json
import os
import pty
import re
import shutil
import sys
from contextlib import suppress

import pytest
import yaml
from support import tiny
from support.runs import (
    REPOSITORY,
    REWARDS,
    assert_same_run,
    execute,
    flags,
    lines,
    metrics,
    started,
    train,
    weights,
)
from torch.testing import assert_close
from transformers import ByT5Tokenizer

from ds_latent import LatentReasoner
from ds_latent.cli import main
from ds_latent.cli.demo import set_up
from ds_latent.common.errors import EXIT_REFUSED, SharedError
from ds_latent.config.schema import SETTINGS


def test_help_explains_every_setting_without_importing_torch():
    output = execute(sys.executable, "-X", "importtime", "-m", "ds_latent", "rl", "--help")
    assert all(f"--{key} " in output and SETTINGS[key].description for key in SETTINGS)
    assert not re.search(r"\| +torch$", output, re.MULTILINE)


def test_from_a_pretrained_folder_through_sft_and_rl_to_an_answer(tmp_path, capsys):
    """The demo's own configs, cut short."""
    set_up(tmp_path)
    data = tmp_path / "data/val.jsonl"
    short = {"sft": ["--train.steps", 40, "--sft.steps_per_stage", 5], "rl": ["--train.steps", 2]}
    for command in ("sft", "rl"):
        config = tmp_path / f"{command}.yaml"
        output = execute("ds-latent", command, "--config", config, "--nproc", 2, *short[command])
        # Only rank 0 talks, and no library does.
        logged = (tmp_path / command / "train.log").read_text().splitlines()
        assert output.splitlines() == [line.split(" ", 2)[2] for line in logged]
        assert re.search(r"step \d+/\d+  (loss|reward) [\d.]+  [\d.]+ s/step  [\d:]+ left", output)
    losses = metrics(tmp_path / "sft")
    assert all(losses[-1][key] < losses[0][key] / 2 for key in ("text_loss", "explainer_loss"))

    model, rows = tmp_path / "rl/model", tmp_path / "new/rows.jsonl"
    result = json.loads(
        execute("ds-latent", "eval", model, "--data", data, "--json", "--out", rows)
    )
    assert result["count"] == len(lines(rows)) == 250
    assert result["accuracy"] == sum(row["accuracy"] for row in lines(rows)) / 250
    assert result["accuracy"] == lines(tmp_path / "rl/eval.jsonl")[-1]["accuracy"]

    assert main(["generate", str(model), "7+5-3"]) == 0
    (expected,) = LatentReasoner.from_pretrained(model).generate("7+5-3")
    thoughts = "".join(f"thought {n}: {text}\n" for n, text in enumerate(expected.thoughts, 1))
    assert thoughts
    assert (
        capsys.readouterr().out
        == f"{thoughts}output: {expected.output}\nanswer: {expected.answer}\n"
    )

    execute(
        sys.executable,
        REPOSITORY / "tools/convert_checkpoint.py",
        tmp_path / "rl",
        tmp_path / "out",
    )
    assert_close(weights(tmp_path / "out"), weights(model), rtol=0, atol=0)
    assert main(["export", str(tmp_path / "sft"), str(tmp_path / "out")]) == EXIT_REFUSED


@pytest.mark.parametrize(
    "launcher",
    [
        ["deepspeed", "--num_gpus", 2, "--module", "ds_latent"],
        [
            "torchrun",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            2,
            "-m",
            "ds_latent",
        ],
    ],
    ids=lambda words: words[0],
)
def test_launchers_run_the_same_experiment_and_compile_nothing(
    on_ranks, recipe, tmp_path, launcher
):
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "compiled")}
    output = execute(*launcher, "rl", *flags(recipe("rl")), env=env)
    assert output.count(f"2 ranks ({launcher[0]})") == 1
    assert not (tmp_path / "compiled").exists()
    on_ranks(2, train, "rl", recipe("rl", "expected"))
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_open_mpis_local_rank_and_bf16_bring_no_word_from_deepspeed(recipe, tmp_path):
    env = {"OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    output = execute(
        "ds-latent", "rl", *flags(recipe("rl", "run", {"engine.precision": "bf16"})), env=env
    )
    assert output.count("\n") == (tmp_path / "run/train.log").read_text().count("\n")


def test_a_terminal_gets_a_progress_bar(recipe):
    ours, theirs = pty.openpty()
    env, shown = {"TERM": "xterm", "COLUMNS": "120"}, b""
    with started("ds-latent", "sft", *flags(recipe("sft")), stdout=theirs, env=env) as job:
        os.close(theirs)
        with suppress(OSError):  # How Linux ends a terminal's output.
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert job.wait() == 0
    assert re.search(r"━.*4/4.*loss [\d.]+  [\d.]+ s/step  0:00:00 left", shown.decode())


def test_a_bad_row_gets_one_message_before_any_model_loads(recipe, tmp_path):
    data = tiny.write_rows(tmp_path / "bad.jsonl", [*tiny.arithmetic(2), {"question": "1+1"}])
    settings = recipe("sft", "run", {"data.train": str(data), "model.path": str(tmp_path / "none")})
    output = execute("ds-latent", "sft", *flags(settings), "--nproc", 2, status=EXIT_REFUSED)
    assert output.startswith(f"ds-latent: error: {data}, line 3: no `answer` (it has `question`)")
    assert output.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_dry_run_shows_an_example_without_weights(bases, tmp_path, capsys):
    base = shutil.copytree(
        bases["llama"], tmp_path / "base", ignore=lambda *_: ["model.safetensors"]
    )
    (data := tmp_path / "a.csv").write_text("start,rest,steps,answer\n2,+1+1,<<2+1=3>> <<3+1=4>>,4")
    settings = {"model.path": base, "data.train": data, "run.dir": tmp_path / "run"}
    settings |= {"data.columns.question": "{start}{rest}", "prompt.max_answer_tokens": 9}
    words = [*flags(settings | {"train.steps": 4, "train.batch_size": 2}), "--dry-run"]
    assert main(["sft", *words]) == 0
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


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_problems_too_long_for_the_model_are_counted_before_training(
    on_ranks, recipe, tmp_path, command
):
    long = {"question": "1+" * 60 + "1", "steps": [], "answer": "61"}
    data = tiny.write_rows(tmp_path / "long.jsonl", [*tiny.arithmetic(4), long, long])
    for _ in ("measured", "cached"):
        with pytest.raises(SharedError, match=r"line 5: needs 13\d positions.* So do 1 more"):
            on_ranks(1, train, command, recipe(command, "run", {"data.train": str(data)}))


def test_rl_starts_from_a_plain_language_model_too(on_ranks, recipe, bases, tmp_path):
    changes = {"model.path": str(bases["qwen3"]), "prompt.max_answer_tokens": 4}
    assert on_ranks(2, train, "rl", recipe("rl", "run", changes)) == [0, 0]
    assert LatentReasoner.from_pretrained(tmp_path / "run/model").spec.settings.stage == 10


def train_apart(world, settings, changes):
    return train(world, "rl", settings | (changes if world.rank else {}))


def test_ranks_with_other_settings_or_data_are_refused(on_ranks, recipe, tmp_path):
    with pytest.raises(SharedError, match=r"rank 1 .* train\.lr is 0\.001 there and 0\.5 here"):
        on_ranks(2, train_apart, recipe("rl"), {"train.lr": 0.5})
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.arithmetic(49))
    with pytest.raises(SharedError, match=r"data\.train is '50 rows, .* there and '49 rows"):
        on_ranks(2, train_apart, recipe("rl"), {"data.train": str(other)})


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (
            {"RANK": "0", "WORLD_SIZE": "3", "LOCAL_SIZE": "3"},
            "promised 3 ranks, but rank 1, 2 did",
        ),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "set a rank but not MASTER_ADDR"),
    ],
)
def test_a_world_smaller_than_promised_is_refused(recipe, env, complaint):
    settings = flags(recipe("rl", "run", {"engine.start_seconds": 0.5}))
    assert complaint in execute("ds-latent", "rl", *settings, env=env, status=EXIT_REFUSED)


@pytest.mark.parametrize(("command", "stage"), [("sft", 2), ("rl", 3)])
def test_check_rehearses_and_leaves_the_run_alone(on_ranks, recipe, tmp_path, command, stage):
    settings = recipe(command, "run", {"engine.zero_stage": stage})
    on_ranks(2, train, command, settings, 1)
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(settings))
    before = {file: file.stat().st_mtime for file in (tmp_path / "run").rglob("*")}
    output = execute("ds-latent", "check", command, "--config", config, "--nproc", 2)
    for part in ("Collectives: ok", "The worst step", "A save", "A resume", "The check passed"):
        assert part in output
    assert re.search(r"Projected for 3 steps: [\d.]+ hours .* GiB of memory .* GiB of disk", output)
    assert {file: file.stat().st_mtime for file in (tmp_path / "run").rglob("*")} == before
