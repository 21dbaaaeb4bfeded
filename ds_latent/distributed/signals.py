"""A signal only asks for a stop; the loop grants it between steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ds_latent.distributed.launchers import rank_hint


def stop_signals() -> list[signal.Signals]:
    """A closed terminal is one of them, except under nohup."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1] + [signal.SIGHUP] * hangs_up


class StopRequest:
    def __init__(self, max_minutes: float | None) -> None:
        self.signal: str | None = None
        self._max_minutes, self._started = max_minutes, time.monotonic()
        self._raises_on_ctrl_c = signal.getsignal(signal.SIGINT) is signal.default_int_handler

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python gives signals to the main thread only; elsewhere this does nothing."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {n: signal.signal(n, self._receive) for n in stop_signals() if is_main}
        blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, handlers)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def reason(self) -> str | None:
        if self._max_minutes and time.monotonic() - self._started > 60 * self._max_minutes:
            return self.signal or f"the time limit (run.max_minutes: {self._max_minutes:g})"
        return self.signal

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number).name
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait.
            at_once = signal.default_int_handler if self._raises_on_ctrl_c else signal.SIG_DFL
            signal.signal(signal.SIGINT, at_once)
            if rank_hint() == 0:
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Ctrl-C again quits without saving.\n")
