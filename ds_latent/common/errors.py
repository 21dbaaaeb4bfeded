"""The ways a command ends short of its goal."""

import sys

EXIT_FAILED = 1
EXIT_REFUSED = 2
# EX_TEMPFAIL: the run saved and stopped on request, and the same command continues it.
EXIT_INTERRUPTED = 75


class UserError(Exception):
    """A fault that the user can mend. The command line shows the message without a traceback."""


class SharedError(UserError):
    """Raised on all ranks at once, so rank 0 alone reports it."""


def complain(message: object) -> None:
    print(f"ds-latent: error: {message}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_os_error(error: OSError) -> str:
    reason = error.strerror or first_line(error)
    return f"{error.filename}: {reason}" if error.filename else reason
