"""Run a command, and turn what goes wrong into one line and an exit status."""

import atexit
import io
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from ds_latent.cli.arguments import parse
from ds_latent.common.environment import library_defaults, variables
from ds_latent.common.errors import (
    EXIT_FAILED,
    EXIT_REFUSED,
    RankError,
    SharedError,
    UserError,
    complain,
    describe_error,
    exit_now,
)
from ds_latent.common.user_code import temporary_imports
from ds_latent.distributed.launchers import rank_hint

_SECONDS_FOR_RANK_0 = 3


def run() -> NoReturn:
    """The `ds-latent` program, which has its process to itself."""
    status = EXIT_FAILED
    # Skips Python's teardown, in which a thread of torch's can abort the process. Registered
    # before users' code loads, so that their exit handlers run first.
    atexit.register(lambda: exit_now(status))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main(owns_process=True)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(bool(request.code))
        raise
    except Exception as error:
        traceback.print_exception(error)
        complain(f"rank {rank_hint()}: " * bool(rank_hint()) + describe_error(error))
    sys.exit(status)


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Run one command and return its exit status."""
    # The deepspeed launcher puts --local_rank first; the environment says the same.
    words = [
        w for w in (sys.argv[1:] if argv is None else argv) if not w.startswith("--local_rank=")
    ]
    try:
        arguments = parse(words)
        arguments.words, arguments.owns_process = words, owns_process
        with variables(library_defaults()), temporary_imports():
            return arguments.run(arguments)
    except (RankError, OSError) as error:
        complain(describe_error(error))
        return EXIT_FAILED
    except SharedError as error:
        if rank_hint() == 0:
            complain(error)
        else:
            # A launcher ends all ranks once one has failed, and rank 0 has yet to speak.
            time.sleep(0.5)
        return EXIT_REFUSED
    except UserError as error:
        if rank_hint() > 0:
            # Rank 0 most likely has the same to say, and then the launcher ends this process.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            time.sleep(_SECONDS_FOR_RANK_0)
        complain(error)
        return EXIT_REFUSED
    except KeyboardInterrupt:
        complain("interrupted")
        return EXIT_FAILED
