"""Start a run, or try one out. Each function returns or raises, and cleans up after itself.

torch and transformers are imported late, so that bad settings and data are refused at once.
"""

import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from ds_latent.api.arguments import Data, Job, make_job
from ds_latent.common import progress
from ds_latent.common.environment import library_defaults, variables, without_collections
from ds_latent.common.errors import (
    Interrupted,
    RankError,
    SharedError,
    UserError,
    describe_error,
)
from ds_latent.common.user_code import temporary_imports
from ds_latent.config.loading import Layer
from ds_latent.data.training_data import TrainingData, read_training_data
from ds_latent.distributed.launchers import rank_hint
from ds_latent.distributed.signals import StopRequest
from ds_latent.distributed.zero_config import read_user_json
from ds_latent.runs.checkpoints import Checkpoints
from ds_latent.runs.console import Console
from ds_latent.runs.trackers import require_installed
from ds_latent.trainer.result import Result

if TYPE_CHECKING:
    from ds_latent.distributed.world import World
    from ds_latent.trainer.inputs import Inputs
    from ds_latent.trainer.method import Method

T = TypeVar("T")
Settings = Layer | Sequence[Layer]

_LOADING = "Loading torch and transformers"


def train(
    method: "str | Method",
    settings: Settings = None,
    data: Data | None = None,
    val: Data | None = None,
    rewards: Iterable[Any] = (),
    matcher: Callable[[str, str], Any] | str | None = None,
    callbacks: Iterable[Any] = (),
    parts: Iterable[Any] = (),
) -> Result:
    """Train to the target, or resume the run in `run.dir`. Under a launcher, every rank calls it.

    method     "sft", "rl", a preset such as "codi", or a `Method`.
    settings   A dict with dotted or nested keys, a YAML file, or a list of those; later ones win.
    data, val  Lists of dicts or `datasets.Dataset`s, in place of `data.train` and `data.val`.
    rewards    Functions to add to `reward.functions`, or {"name": function, "weight": 0.5}.
    matcher    (gold, answer) -> bool, in place of `reward.matcher`.
    callbacks  `Callback`s.
    parts      A latent, a stop rule, a loop, or loss terms.

    Bad input raises `UserError`. After a signal the run saves, and then raises `KeyboardInterrupt`
    for Ctrl-C and `Interrupted` for any other.
    """

    def work(world: "World", inputs: "Inputs", console: Console, stop: StopRequest) -> Result:
        from ds_latent.trainer.loop import Trainer
        from ds_latent.trainer.run import Run

        with closing(Run(world, inputs, console)) as run:
            return Trainer(run, stop).train()

    job = make_job(method, settings, data, val, rewards, matcher, callbacks, parts)
    result = _on_ranks(job, work)
    if not result.model and result.stopped_by in signal.Signals.__members__:
        kind = KeyboardInterrupt if result.stopped_by == signal.SIGINT.name else Interrupted
        raise kind(f"stopped at step {result.step} by {result.stopped_by}, and saved")
    return result


def check(method: "str | Method", settings: Settings) -> bool:
    """Rehearse a run, and project its time and size. False if it was stopped before its end."""

    def work(world: "World", inputs: "Inputs", console: Console, stop: StopRequest) -> bool:
        from ds_latent.trainer.preflight import Preflight

        return Preflight(world, inputs, console, stop).play()

    return _on_ranks(make_job(method, settings), work)


def dry_run(method: "str | Method", settings: Settings) -> None:
    """Check the settings, data and rewards without weights, and show an example."""
    with _borrowed_process() as console:
        inputs = _inputs(job := make_job(method, settings), _read_data(job))
        from ds_latent.trainer.dry_run import dry_run as lines

        with progress.working(f"Checking {job.config.model.path} against the data"):
            for line in lines(inputs):
                console.say(line)


def prepare(method: "str | Method", settings: Settings) -> None:
    """Fetch the model and measure the data, so that a run needs no network."""
    with _borrowed_process() as console:
        inputs = _inputs(job := make_job(method, settings), _read_data(job))
        from ds_latent.model.io.hub_cache import pin, unpin
        from ds_latent.trainer.build import starting_reasoner
        from ds_latent.trainer.start import fresh_start

        model = job.config.model
        for source in filter(None, (model.path, model.explainer)):
            unpin(source)
        with progress.working(f"Fetching {model.path}"):
            start, spec = fresh_start(inputs, "bf16")
            starting_reasoner(spec, start.config, start.replaced)
        pin(model.path)
        if model.explainer and spec.explainer:
            pin(model.explainer)
        console.say(
            f"Ready for {job.command} without a network: {model.path} is on disk, "
            f"and all {len(inputs.data.train)} problems fit it."
        )


def _on_ranks(job: Job, work: Callable[["World", "Inputs", Console, StopRequest], T]) -> T:
    stop = StopRequest(job.config.run.max_minutes)
    with stop.listening(), _borrowed_process() as console:
        with progress.working(_LOADING), without_collections():
            import torch

            from ds_latent.distributed.shared_data import read_once_a_host
            from ds_latent.distributed.world import joined

        # For the waits between the tasks that have names of their own.
        running = progress.working("Running", routine=True)
        with running, torch.enable_grad(), joined(job.config.engine.start_seconds) as world:
            console.speaks = world.is_first
            try:
                # Rows in memory are each rank's own.
                is_own = job.rows is not None or job.val_rows is not None
                request = world.rank if is_own else (job.command, job.config.flat())
                data = read_once_a_host(world, request, lambda: _read_data(job))
                return work(world, world.each(lambda: _inputs(job, data)), console, stop)
            except Exception as error:
                console.record(f"error: {describe_error(error)}")
                is_shared = isinstance(error, SharedError) or error is world.shared_error
                if is_shared or not isinstance(error, UserError | OSError):
                    raise
                rank = f"rank {world.rank}: " if world.rank else ""
                raise RankError(rank + describe_error(error)) from error


@contextmanager
def _borrowed_process() -> Iterator[Console]:
    """Afterwards the environment, the import path and the warning filters are as they were."""
    console = Console(speaks=rank_hint() == 0)
    with (
        variables(library_defaults()),
        temporary_imports(),
        warnings.catch_warnings(),
        progress.reporting(console.say),
    ):
        yield console


def _read_data(job: Job) -> TrainingData:
    read_user_json(job.config.engine)
    require_installed(job.config.run.trackers)
    by_rank = Checkpoints(job.config.run.dir).is_cut_by_rank()
    return read_training_data(job.command, job.config, job.rows, job.val_rows, by_rank)


def _inputs(job: Job, data: TrainingData) -> "Inputs":
    with progress.working(_LOADING), without_collections():
        from ds_latent.methods.grpo.method import Grpo
        from ds_latent.methods.likelihood.method import Likelihood
        from ds_latent.methods.self_training import SelfTraining
        from ds_latent.methods.sft.method import Sft
        from ds_latent.trainer.inputs import make_inputs

    objectives = {"grpo": Grpo, "likelihood": Likelihood, "self-training": SelfTraining}
    usual = Sft if job.command == "sft" else objectives[job.config.rl.objective]
    return make_inputs(job.command, job.config, data, usual())
