"""What each rank's process does from start to exit, and who reports what goes wrong."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from ds_latent.common.errors import (
    EXIT_FAILED,
    EXIT_REFUSED,
    SharedError,
    UserError,
    complain,
    describe_os_error,
)
from ds_latent.config.schema import Command, Config
from ds_latent.distributed.heartbeat import BEAT_SECONDS
from ds_latent.distributed.launchers import find_placement
from ds_latent.distributed.signals import StopRequest
from ds_latent.distributed.world import World
from ds_latent.runs.console import Console
from ds_latent.trainer.inputs import Inputs, read_inputs

Work = Callable[[World, Inputs, Console, StopRequest], int]


def train(world: World, inputs: Inputs, console: Console, stop: StopRequest) -> int:
    # Imported here, so that bad data is refused without waiting for transformers.
    from ds_latent.trainer.loop import Loop
    from ds_latent.trainer.run import Run

    return Loop(Run(world, inputs, console), stop).train()


def rehearse(world: World, inputs: Inputs, console: Console, stop: StopRequest) -> int:
    from ds_latent.trainer.preflight import Preflight

    return Preflight(world, inputs, console, stop).play()


def run_job(work: Work, command: Command, config: Config, stop: StopRequest) -> int:
    world = World(find_placement(), config.engine.start_seconds)
    console, outcome = Console(speaks=world.is_first), [EXIT_FAILED]
    # Registered before users' code loads, so that their exit handlers run first.
    atexit.register(lambda: _exit_now(outcome[0]))
    try:
        status = work(world, world.each(lambda: read_inputs(command, config)), console, stop)
    except SharedError as error:
        status = EXIT_REFUSED
        if world.is_first:
            console.record(f"error: {error}")
            complain(error)
    except Exception as error:
        _fail_alone(world, console, error)
    world.leave()
    outcome[0] = status
    return status


def _exit_now(status: int) -> None:
    """Skip the interpreter's teardown, in which a thread of torch's can abort the process."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _fail_alone(world: World, console: Console, error: Exception) -> None:
    """The other ranks are waiting for this one somewhere. They end when they miss it."""
    if isinstance(error, UserError):
        message = str(error)
    elif isinstance(error, OSError):
        message = describe_os_error(error)
    else:
        if world.size > 1:
            # If the cause is another rank's death, the heartbeat says so and ends this process.
            time.sleep(3 * BEAT_SECONDS)
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {error}"
    console.record(f"error: {message}")
    complain(f"rank {world.rank}: {message}" if world.rank else message)
    os._exit(EXIT_FAILED)
