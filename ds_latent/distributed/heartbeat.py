"""End this rank when another is gone, whatever this one is waiting for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ds_latent.common.errors import EXIT_FAILED, complain, exit_now

BEAT_SECONDS = 1
SILENCE_SECONDS = 120
_BEATS_TO_FOLLOW = 5
_FAILED, _WORKING, _FINISHED = -1, 0, 1


class Heartbeat:
    """A dead process closes its connections and is missed at the next beat. A dead host only
    falls silent."""

    def __init__(self, rank: int, new_group: Callable[[timedelta], dist.ProcessGroup]) -> None:
        self._rank = rank
        self._group = new_group(timedelta(seconds=SILENCE_SECONDS))
        self._state, self._done = _WORKING, threading.Event()
        self.another_failed = False
        """Before this rank did."""
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def finish(self, failed: bool) -> None:
        """Returns when every rank has finished, or has been told that one failed."""
        self._state = _FAILED if failed else _FINISHED
        self._done.set()
        self._thread.join()

    def _beat(self) -> None:
        worst = torch.tensor(_WORKING)
        while worst == _WORKING:
            self._done.wait(BEAT_SECONDS)
            worst.fill_(own := self._state)
            try:
                dist.all_reduce(worst, dist.ReduceOp.MIN, self._group)
            except RuntimeError:
                _give_up(self._rank)
        self.another_failed = bool(worst == _FAILED) and own != _FAILED
        # A collective that waits for the failed rank should raise. One on a GPU never does.
        if self.another_failed and not self._done.wait(_BEATS_TO_FOLLOW * BEAT_SECONDS):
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


def lost_contact(rank: int) -> str:
    return (
        f"rank {rank} lost contact with another rank and ends. "
        "The same command resumes from the last checkpoint."
    )


def _give_up(rank: int) -> None:
    complain(lost_contact(rank))
    exit_now(EXIT_FAILED)
