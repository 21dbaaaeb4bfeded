"""Long work says what it is and how far it has come, in plain lines that also suit a log.

Code marks its work with `working`. Nothing is said unless a caller has asked, with `reporting`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

FIRST_LINE_SECONDS = 3.0
LONGEST_SILENCE_SECONDS = 12.0


@dataclass(eq=False)
class Task:
    label: str
    total: int | None
    is_announced: bool
    done: int = 0
    detail: str = ""
    started: float = field(default_factory=time.monotonic)


_tasks: list[Task] = []
_listeners: list[Callable[[str], None]] = []
_last_line = time.monotonic()


@contextmanager
def working(label: str, total: int | None = None, routine: bool = False) -> Iterator[Task]:
    """Routine work, such as a step, is mentioned only to break a long silence."""
    _tasks.append(task := Task(label, total, is_announced=routine))
    try:
        yield task
    finally:
        _tasks.remove(task)


def detail(text: str) -> None:
    """What the innermost task is at, between two changes of its count."""
    for task in _tasks[-1:]:
        task.detail = text


def end_silence() -> None:
    """Something else has just shown that the work goes on."""
    global _last_line
    _last_line = time.monotonic()


@contextmanager
def reporting(say: Callable[[str], None]) -> Iterator[None]:
    """The innermost caller gets the lines."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(FIRST_LINE_SECONDS / 10):
            if _listeners[-1] is say and (line := _due_line()):
                end_silence()
                # A closed pipe is for the work itself to find.
                with suppress(OSError):
                    say(line)

    _listeners.append(say)
    end_silence()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _listeners.pop()


def _due_line() -> str | None:
    now = time.monotonic()
    for task in _tasks[-1:]:
        is_news = not task.is_announced and now - task.started > FIRST_LINE_SECONDS
        if is_news or now - _last_line > LONGEST_SILENCE_SECONDS:
            task.is_announced = True
            count = f"{task.done}/{task.total}" if task.total else ""
            facts = filter(None, (count, task.detail, f"{now - task.started:.0f} s"))
            return f"{task.label} ({', '.join(facts)})"
    return None
