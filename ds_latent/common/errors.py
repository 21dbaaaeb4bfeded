"""The ways a command ends short of its goal."""

import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

EXIT_FAILED = 1
EXIT_REFUSED = 2
# EX_TEMPFAIL: the run saved and stopped on request, and the same command continues it.
EXIT_INTERRUPTED = 75


class UserError(Exception):
    """A fault that the user can mend. The command line shows the message without a traceback."""


class SharedError(UserError):
    """Raised on all ranks at once, so rank 0 alone reports it."""


class RankError(UserError):
    """Struck one rank in the middle of a run, such as a full disk or the loss of another rank."""


class Interrupted(Exception):
    """A signal asked a run to stop. It has saved, and the same call resumes it."""


def exit_now(status: int) -> NoReturn:
    """End the process without Python's teardown, but with all that was written to open files."""
    streams = [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
    # A compressed file is whole only once it is closed, and before the file beneath it is.
    wrappers = [stream for stream in streams if type(stream).__module__ != "_io"]
    for finish, chosen in (("flush", streams), ("close", wrappers), ("flush", streams)):
        for stream in chosen:
            with suppress(Exception):
                if stream.writable():
                    getattr(stream, finish)()
    os._exit(status)


def complain(message: object) -> None:
    # The terminal may be gone.
    with suppress(OSError):
        print(f"ds-latent: error: {message}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError):
        reason = error.strerror or first_line(error)
        return f"{error.filename}: {reason}" if error.filename else reason
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
