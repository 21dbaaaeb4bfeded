"""The command line, as a user runs it."""

import os
import pty
import re
import sys
from contextlib import suppress

import pytest
from support import tiny
from support.runs import (
    after_slow_loading,
    assert_same_run,
    execute,
    flags,
    started,
    train,
)

from ds_latent.common.errors import EXIT_REFUSED
from ds_latent.config.schema import SETTINGS


def test_help_explains_every_setting_without_importing_torch():
    output = execute(sys.executable, "-X", "importtime", "-m", "ds_latent", "rl", "--help")
    assert all(f"--{key} " in output and SETTINGS[key].description for key in SETTINGS)
    assert not re.search(r"\| +torch$", output, re.MULTILINE)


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
    logged = (tmp_path / "run/train.log").read_text().splitlines()
    assert len(after_slow_loading(output.splitlines())) == len(logged)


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
    (message,) = after_slow_loading(output.splitlines())
    assert message.startswith(f"ds-latent: error: {data}, line 3: no `answer` (it has `question`)")
    assert not (tmp_path / "run").exists()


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
