"""Faults, injected into real runs."""

import json
import os
import random
import re
import shutil
import signal
import socket
import sys
import time
import zlib

import psutil
import pytest
import torch
from support import tiny
from support.runs import (
    assert_same_run,
    execute,
    flags,
    lines,
    metrics,
    opened,
    optimizer_state,
    started,
    steps_done,
    train,
    wait_until,
    weights,
)
from torch.testing import assert_close

from ds_latent.common.errors import EXIT_FAILED, EXIT_INTERRUPTED, SharedError, UserError
from ds_latent.trainer.loop import EVALUATION_ROUND

KILLS = int(os.environ.get("KILLS", 3))
LONG = {"train.steps": 10**6}
# What docs/clusters.md promises once a rank has died.
SECONDS_TO_END = 15


def rl(settings, *more):
    return "ds-latent", "rl", *flags(settings), *more


def ranks_of(job):
    return sorted(psutil.Process(job.pid).children(), key=lambda p: p.environ()["RANK"])


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_signals_to_any_process_stop_all_ranks_and_lose_nothing(on_ranks, recipe, tmp_path):
    run, settings = tmp_path / "run", recipe("rl", "run", LONG)
    for number, target in (
        (signal.SIGTERM, "job"),
        (signal.SIGUSR1, "rank"),
        (signal.SIGINT, "all"),
    ):
        done = steps_done(run)
        with started(*rl(settings, "--nproc", 2), start_new_session=True) as job:
            wait_until(lambda: steps_done(run) > done)  # noqa: B023
            if target == "all":  # As a terminal sends Ctrl-C.
                os.killpg(job.pid, number)
            else:
                (job if target == "job" else ranks_of(job)[1]).send_signal(number)
            output, _ = job.communicate(timeout=60)
        assert job.returncode == EXIT_INTERRUPTED, output
        step = steps_done(run)
        assert re.search(
            rf"Saved step {step} in [\d.]+ s\nStopped at step {step} .* by SIG", output
        )
    end = {"train.steps": steps_done(run) + 1}
    for name in ("run", "whole"):
        on_ranks(2, train, "rl", recipe("rl", name, end))
    assert_same_run(run, tmp_path / "whole")


def test_a_rank_that_dies_while_connecting_does_not_hang_the_other(recipe):
    only_meets = (
        "from ds_latent.distributed.launchers import find_placement;"
        "from ds_latent.distributed.rendezvous import meet;"
        "import os; store = meet(find_placement(), 60); os._exit(0)"
    )
    place = {"WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
    with started(sys.executable, "-c", only_meets, env=place | {"RANK": "1"}):
        command = rl(recipe("rl", "run", {"engine.start_seconds": 8}))
        assert "lost contact" in execute(*command, env=place | {"RANK": "0"}, status=EXIT_FAILED)


def test_a_time_limit_stops_the_run(recipe):
    output = execute(
        *rl(recipe("rl", "run", LONG | {"run.max_minutes": 0.01})), status=EXIT_INTERRUPTED
    )
    assert "by the time limit (run.max_minutes: 0.01)" in output


def stop_inside_the_last_evaluation(world, settings):
    with opened(world, "sft", settings) as loop:
        rounds, roll_out = [], loop.run.roll_out

        def counted(*arguments):
            rounds.append(loop.step)
            loop.stop.step = loop.step if loop.step == loop.target else None
            return roll_out(*arguments)

        loop.run.roll_out = counted
        return loop.train(), rounds


def test_a_stop_leaves_an_evaluation_and_the_resume_does_it(on_ranks, recipe, tmp_path):
    val = tiny.write_rows(tmp_path / "val.jsonl", tiny.arithmetic(2 * EVALUATION_ROUND + 1))
    settings = recipe("sft", "run", {"data.val": str(val), "eval.max_problems": None})
    assert (
        on_ranks(2, stop_inside_the_last_evaluation, settings)
        == [(EXIT_INTERRUPTED, [0, 0, 4])] * 2
    )
    assert on_ranks(2, train, "sft", settings) == [0, 0]
    assert [line["step"] for line in lines(tmp_path / "run/eval.jsonl")] == [0, 4]


@pytest.mark.timeout(120 + 40 * KILLS)
def test_killed_ranks_lose_nothing(on_ranks, recipe, tmp_path):
    """Set KILLS for more. Ranks are started by hand, so that no launcher ends the survivor."""
    rng, run = random.Random(0), tmp_path / "run"
    changes = {"train.steps": 6 * KILLS + 20, "checkpoint.every": 2, "eval.every": 3}
    command, waits, in_saves = rl(recipe("rl", "run", changes)), [], 0
    for kill in range(KILLS):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        place |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        done = steps_done(run)
        with (
            started(*command, env=place | {"RANK": "0"}) as first,
            started(*command, env=place | {"RANK": "1"}) as second,
        ):
            wait_until(lambda: steps_done(run) > done)  # noqa: B023
            victim, survivor = (first, second) if kill % 2 else (second, first)
            if kill % 3 == 0:
                wait_until(lambda: any(run.glob("checkpoints/.step-*[0-9].partial/zero/*.pt")))
            else:
                time.sleep(rng.uniform(0, 0.2))
            victim.kill()
            killed_at = time.monotonic()
            output, _ = survivor.communicate(timeout=SECONDS_TO_END)
            waits.append(time.monotonic() - killed_at)
        in_saves += any(run.glob("checkpoints/.*.partial"))
        assert survivor.returncode == EXIT_FAILED, output
        assert "lost contact with another rank" in output
        assert "Traceback" not in output
    print(f"{KILLS} kills, {in_saves} inside a save; the survivor ended within {max(waits):.1f} s")
    for name in ("run", "whole"):
        assert on_ranks(2, train, "rl", recipe("rl", name, changes)) == [0, 0]
    assert_same_run(run, tmp_path / "whole")
    assert not [*run.rglob("*.partial")]


@pytest.mark.parametrize("victim", ["rank", "spawner"])
def test_a_live_job_is_alone_and_on_loopback_and_a_killed_one_leaves_nothing(
    on_ranks, recipe, tmp_path, victim
):
    settings = recipe("rl", "run", LONG)
    with started(*rl(settings, "--nproc", 2)) as job:
        wait_until(lambda: steps_done(tmp_path / "run") > 0)
        ranks = ranks_of(job)
        listening = {c.laddr.ip for r in ranks for c in r.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        with pytest.raises(SharedError, match=rf"in use by another job \(process {ranks[0].pid} "):
            on_ranks(1, train, "rl", settings)
        (ranks[1] if victim == "rank" else job).kill()
        wait_until(lambda: all(map(is_gone, ranks)), SECONDS_TO_END)
        output, _ = job.communicate(timeout=SECONDS_TO_END)
    if victim == "rank":
        assert (job.returncode, "rank 1 was killed by SIGKILL" in output) == (EXIT_FAILED, True)
    assert on_ranks(1, train, "rl", recipe("rl")) == [0]


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "missing", "no manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(on_ranks, recipe, tmp_path, damage):
    changes = {"checkpoint.every": 2, "train.steps": 5}
    on_ranks(2, train, "rl", recipe("rl", "whole", changes))
    on_ranks(2, train, "rl", recipe("rl", "run", changes), 3)
    newest = tmp_path / "run/checkpoints/step-3"
    (shard,) = newest.glob("zero/*rank_1*optim_states.pt")
    if damage == "truncated":
        os.truncate(shard, 1000)
    elif damage == "zeroed":
        content = shard.read_bytes()
        shard.write_bytes(content[:9000] + bytes(100) + content[9100:])
    else:
        (shard := shard if damage == "missing" else newest / "checkpoint.json").unlink()
    on_ranks(2, train, "rl", recipe("rl", "run", changes))
    log = (tmp_path / "run/train.log").read_text()
    assert re.search(rf"step-3 is damaged: .*{shard.name}.*Falling back to step 2", log)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def train_and_lose(world, settings, pattern):
    with opened(world, "rl", settings) as loop:
        save = loop.save

        def save_and_lose():
            save()
            if loop.step == 3:
                for file in loop.run.folder.path.glob(pattern):
                    file.unlink()

        loop.save = save_and_lose
        return loop.train()


def test_the_frozen_file_that_all_checkpoints_share_has_a_spare(on_ranks, recipe, models, tmp_path):
    settings, run = recipe("rl", "run", {"checkpoint.every": 1}), tmp_path / "run"
    shared = "checkpoints/step-*/frozen/explainer/model.safetensors"
    on_ranks(1, train, "rl", settings, 2)
    os.truncate(next(run.glob(shared)), 1000)
    assert on_ranks(1, train_and_lose, settings, shared) == [0]
    assert_close(weights(run / "model/explainer"), weights(models["llama"] / "explainer"))


def test_the_spare_is_not_written_through_a_link(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl"), 2)
    (mine := tmp_path / "mine.txt").write_text("mine")
    file = tmp_path / "run/checkpoints/step-2/frozen/policy/config.json"
    file.unlink()
    file.symlink_to(mine)
    with pytest.raises(SharedError, match="no whole checkpoint is left"):
        on_ranks(1, train, "rl", recipe("rl"))
    assert mine.read_text() == "mine"


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output(recipe, tmp_path):
    with started(*rl(recipe("rl", "run", LONG))) as job:
        wait_until(lambda: steps_done(tmp_path / "run") > 0)
        job.stdout.close()
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == EXIT_INTERRUPTED
    assert (tmp_path / f"run/checkpoints/step-{steps_done(tmp_path / 'run')}").is_dir()


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl"), 2)
    shutil.rmtree(tmp_path / "run/checkpoints/step-2/zero")
    with pytest.raises(SharedError, match="no whole checkpoint is left"):
        on_ranks(1, train, "rl", recipe("rl"))
    assert steps_done(tmp_path / "run") == 2


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(on_ranks, recipe, tmp_path):
    on_ranks(2, train, "rl", recipe("rl"), 2)
    checkpoint = tmp_path / "run/checkpoints/step-2"
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    for file in checkpoint.rglob("*.pt"):
        original = file.read_bytes()
        torch.save(Payload(tmp_path / "ran"), file)
        checksum = {f"zero/{file.name}": [file.stat().st_size, zlib.crc32(file.read_bytes())]}
        forged = manifest | {"files": manifest["files"] | checksum}
        (checkpoint / "checkpoint.json").write_text(json.dumps(forged))
        with pytest.raises(UserError, match=f"{file.name} holds more than tensors"):
            on_ranks(2, train, "rl", recipe("rl"))
        file.write_bytes(original)
    assert not (tmp_path / "ran").exists()


def train_with_nan(world, settings, broken_steps):
    with opened(world, "sft", settings) as loop:

        def spoil(_, __, logits):
            if logits.requires_grad and loop.step in broken_steps and world.rank == world.size - 1:
                logits.register_hook(lambda gradient: gradient * torch.nan)

        loop.run.reasoner.policy.stop_head.register_forward_hook(spoil)
        return loop.train()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("stage", "offload"), [*((n, False) for n in range(4)), (2, True), (3, True)]
)
def test_a_nan_gradient_skips_its_update(on_ranks, recipe, tmp_path, stage, offload, precision):
    changes = {"engine.zero_stage": stage, "engine.precision": precision, "train.steps": 3}
    changes |= {"engine.offload_optimizer": offload, "checkpoint.every": 1, "checkpoint.keep": 3}
    assert on_ranks(2, train_with_nan, recipe("sft", "run", changes), [2]) == [0, 0]
    run = tmp_path / "run"
    found = [(line["skipped_updates"], line["grad_norm"] is None) for line in metrics(run)]
    assert found == [(0, False), (1, True), (0, False)]
    assert_close(*(optimizer_state(run / f"checkpoints/step-{n}") for n in (1, 2)), rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in weights(run / "model").values())


def test_several_nan_gradients_in_a_row_stop_the_run(on_ranks, recipe):
    with pytest.raises(SharedError, match="stopped at step 10: 5 gradients in a row"):
        on_ranks(1, train_with_nan, recipe("sft", "run", LONG), [1, 2, 3, 4, 6, 7, 8, 9, 10])
