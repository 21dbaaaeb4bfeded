"""What a run says: a progress bar on a terminal, plain lines elsewhere, and RUN/train.log."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ds_latent.common.progress import end_silence

_SECONDS_BETWEEN_LINES = 10
_STEPS_IN_SPEED = 50


class Console:
    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        # Kept, since a library's noise may be redirected while another thread has news.
        self._out = sys.stdout
        self.log: Path | None = None
        self._bar: Progress | None = None
        self._target, self._last_line = 0, -float("inf")
        self._seconds: deque[float] = deque(maxlen=_STEPS_IN_SPEED)

    def say(self, message: str) -> None:
        self.record(message)
        end_silence()
        try:
            if self._bar:
                self._bar.console.out(message, highlight=False)
            elif self.speaks:
                print(message, file=self._out, flush=True)
        except OSError:
            # Ctrl-C also ends a `tee`, and a terminal can close. The run must still save.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._out.fileno())

    def record(self, message: str) -> None:
        """Into the log file only."""
        if self.speaks and self.log:
            # A full disk must not hide the message that reports it.
            with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}\n")

    @contextmanager
    def progress(self, step: int, target: int) -> Iterator[None]:
        self._target = target
        if not (self.speaks and self._out.isatty()):
            yield
            return
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        with Progress(*columns, refresh_per_second=4) as self._bar:
            self._bar.add_task("", completed=step, total=target)
            try:
                yield
            finally:
                self._bar = None

    def advance(self, step: int, headline: str, seconds: float) -> None:
        self._seconds.append(seconds)
        pace = sum(self._seconds) / len(self._seconds)
        left = timedelta(seconds=round(pace * (self._target - step)))
        status = f"{headline}  {pace:.3g} s/step  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=status)
        if step == self._target or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            end_silence()
            (self.record if self._bar else self.say)(f"step {step}/{self._target}  {status}")
