"""Copy a run's metrics to TensorBoard or Weights & Biases. Only rank 0 does."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from ds_latent.common import files
from ds_latent.common.errors import UserError, first_line
from ds_latent.config.schema import Config, TrackerName


class Log(Protocol):
    def __call__(self, step: int, numbers: Mapping[str, float]) -> None: ...


def require_installed(names: Sequence[TrackerName]) -> None:
    for name in names:
        # A folder of that name in the working directory is a spec without an origin.
        if not ((spec := find_spec(name)) and spec.origin):
            raise UserError(f"run.trackers: {name} is not installed. Run `pip install {name}`.")


class Trackers:
    def __init__(self) -> None:
        self._logs: list[Log] = []
        self._open = ExitStack()

    def open(self, config: Config, next_step: int) -> None:
        """What an interrupted job logged from `next_step` on is about to be logged again."""
        for name in dict.fromkeys(config.run.trackers):
            tracker = _tensorboard(config, next_step) if name == "tensorboard" else _wandb(config)
            self._logs.append(self._open.enter_context(tracker))

    def log(self, line: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {prefix + k: v for k, v in line.items() if isinstance(v, int | float)}
        del numbers[f"{prefix}step"]
        for log in self._logs:
            log(line["step"], numbers)

    def close(self) -> None:
        self._open.close()


@contextmanager
def _tensorboard(config: Config, next_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    folder = str(config.run.dir / "tensorboard")
    with SummaryWriter(folder, purge_step=next_step, flush_secs=10) as writer:
        yield log


@contextmanager
def _wandb(config: Config) -> Iterator[Log]:
    import wandb

    folder = config.run.dir.resolve()
    try:
        run = wandb.init(
            id=_run_id(folder / "wandb-id"), resume="allow", name=folder.name, dir=folder
        )
    except wandb.Error as error:
        raise UserError(
            f"run.trackers: wandb cannot start: {first_line(error)} "
            "(WANDB_MODE=offline needs no account or network)"
        ) from None
    run.config.update(config.flat(), allow_val_change=True)
    # Its own step may only rise, and ours goes back to the checkpoint after a crash.
    run.define_metric("*", step_metric="step")
    with run:
        yield lambda step, numbers: run.log({"step": step, **numbers})


def _run_id(file: Path) -> str:
    if not file.exists():
        files.write_text(file, secrets.token_hex(8))
    return file.read_text()
