"""Signals and kills, sent to real jobs."""

import os
import random
import re
import signal
import socket
import sys
import time
from functools import partial

import psutil
import pytest
from support.runs import (
    assert_same_run,
    execute,
    flags,
    started,
    steps_done,
    train,
    wait_until,
)

from ds_latent.common.errors import EXIT_FAILED, EXIT_INTERRUPTED, SharedError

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
        "import os; store = meet(find_placement(), 60, 0); os._exit(0)"
    )
    place = {"WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
    with started(sys.executable, "-c", only_meets, env=place | {"RANK": "1"}):
        command = rl(recipe("rl", "run", {"engine.start_seconds": 8}))
        assert "lost contact" in execute(*command, env=place | {"RANK": "0"}, status=EXIT_FAILED)


def is_saving(run):
    return any(run.glob("checkpoints/.step-*[0-9].partial/zero/*.pt"))


def is_frozen_in_a_save(rank, run):
    """Freezes the rank if it is saving, so that the save cannot end before the kill."""
    if not is_saving(run):
        return False
    rank.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED)
    if not (is_caught := is_saving(run)):
        rank.send_signal(signal.SIGCONT)
    return is_caught


@pytest.mark.timeout(120 + 40 * KILLS)
def test_killed_ranks_lose_nothing(on_ranks, recipe, tmp_path):
    """Set KILLS for more. Ranks are started by hand, so that no launcher ends the survivor."""
    rng, run = random.Random(0), tmp_path / "run"
    changes = {"train.steps": 6 * KILLS + 20, "checkpoint.every": 2, "eval.every": 3}
    command, in_saves = rl(recipe("rl", "run", changes)), 0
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
            victim, survivor = (second, first) if kill % 2 else (first, second)
            if kill % 3 == 0:
                wait_until(partial(is_frozen_in_a_save, victim, run))
            else:
                time.sleep(rng.uniform(0, 0.2))
            victim.kill()
            output, _ = survivor.communicate(timeout=SECONDS_TO_END)
        in_saves += is_saving(run)
        assert survivor.returncode == EXIT_FAILED, output
        assert "lost contact with another rank" in output
        assert "Traceback" not in output
    assert in_saves, "no kill left half a checkpoint"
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


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output(recipe, tmp_path):
    with started(*rl(recipe("rl", "run", LONG))) as job:
        wait_until(lambda: steps_done(tmp_path / "run") > 0)
        job.stdout.close()
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == EXIT_INTERRUPTED
    assert (tmp_path / f"run/checkpoints/step-{steps_done(tmp_path / 'run')}").is_dir()
