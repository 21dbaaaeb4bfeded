"""End this rank when another is gone, whatever this one is waiting for."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ds_latent.common.errors import EXIT_FAILED, complain

BEAT_SECONDS = 1
SILENCE_SECONDS = 120


class Heartbeat:
    """A dead process closes its connections and is missed at the next beat. A dead host only
    falls silent."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Returns when every rank has finished."""
        self._done.set()
        self._thread.join()

    def _beat(self) -> None:
        all_done = torch.zeros(())
        while not all_done:
            all_done.fill_(self._done.wait(BEAT_SECONDS))
            try:
                dist.all_reduce(all_done, dist.ReduceOp.MIN, self._group)
            except RuntimeError:
                _give_up(self._rank)


@contextmanager
def deadline(rank: int, seconds: float) -> Iterator[None]:
    """Stands in for the heartbeat while the ranks connect."""
    timer = threading.Timer(seconds, _give_up, [rank])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _give_up(rank: int) -> None:
    complain(
        f"rank {rank} lost contact with another rank and ends. "
        "The same command resumes from the last checkpoint."
    )
    os._exit(EXIT_FAILED)
