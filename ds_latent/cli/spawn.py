"""`--nproc N`: start N ranks on this machine, and leave none behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType

from ds_latent.common.errors import EXIT_FAILED, complain, exit_now
from ds_latent.distributed.signals import stop_signals

_LIFELINE = "DS_LATENT_LIFELINE"
_GRACE_SECONDS = 10


def spawn(arguments: Sequence[str], count: int) -> int:
    """Run `python -m ds_latent ARGUMENTS` as `count` ranks, and return the job's exit status."""
    lifeline, _held_open = os.pipe()
    shared = {"WORLD_SIZE": str(count), "LOCAL_SIZE": str(count), _LIFELINE: str(lifeline)}
    # Blocked signals wait, here and in the ranks, until there is a handler for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "ds_latent", *arguments],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            pass_fds=[lifeline],
        )
        for rank in range(count)
    ]
    forward_signals(ranks)
    return _wait(ranks)


def forward_signals(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """From now on, a request to stop goes to these processes."""

    def forward(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            # A terminal sends Ctrl-C to the children too, and they must not count it twice.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            number = signal.SIGTERM
        for child in children:
            child.send_signal(number)

    for number in stop_signals():
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())


def follow_spawner() -> bool:
    """Whether `spawn` started this process. If so, it ends when that one does, however."""
    if lifeline := os.environ.pop(_LIFELINE, None):

        def watch() -> None:
            os.read(int(lifeline), 1)
            exit_now(EXIT_FAILED)

        threading.Thread(target=watch, daemon=True).start()
    return bool(lifeline)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.05)
    first, status = min(((n, s) for n, s in enumerate(statuses) if s), key=lambda found: found[1])
    if status < 0:
        complain(f"rank {first} was killed by {signal.Signals(-status).name}")
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()
    return status if status > 0 else EXIT_FAILED
