"""A signal only asks for a stop; the loop grants it between steps."""

import os
import signal
import time
from contextlib import suppress
from types import FrameType

from ds_latent.distributed.launchers import rank_hint

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    def __init__(self, max_minutes: float | None) -> None:
        self._signal: str | None = None
        self._max_minutes, self._started = max_minutes, time.monotonic()

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    @property
    def reason(self) -> str | None:
        if self._max_minutes and time.monotonic() - self._started > 60 * self._max_minutes:
            return self._signal or f"the time limit (run.max_minutes: {self._max_minutes:g})"
        return self._signal

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._signal = self._signal or signal.Signals(number).name
        if number == signal.SIGINT:
            # A second Ctrl-C ends the process at once.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if rank_hint() == 0:
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Ctrl-C again quits without saving.\n")
