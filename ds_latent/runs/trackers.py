"""Copy a run's metrics to TensorBoard or Weights & Biases. Only rank 0 does."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

from ds_latent.common import files
from ds_latent.common.errors import UserError, first_line
from ds_latent.config.schema import Config, TrackerName


class Log(Protocol):
    def __call__(self, step: int, prefix: str, numbers: Mapping[str, float], /) -> None: ...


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
            tracker = _tensorboard if name == "tensorboard" else _wandb
            self._logs.append(self._open.enter_context(tracker(config, next_step)))

    def log(self, line: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {prefix + k: v for k, v in line.items() if isinstance(v, int | float)}
        del numbers[f"{prefix}step"]
        for log in self._logs:
            log(line["step"], prefix, numbers)

    def close(self) -> None:
        self._open.close()


@contextmanager
def _tensorboard(config: Config, next_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, _prefix: str, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    folder = str(config.run.dir / "tensorboard")
    with SummaryWriter(folder, purge_step=next_step, flush_secs=10) as writer:
        yield log


@contextmanager
def _wandb(config: Config, next_step: int) -> Iterator[Log]:
    """W&B cannot take a step back, so a step that is taken again is not sent again."""
    import wandb

    folder = config.run.dir.resolve()
    id_file, sent_file = folder / "wandb-id", folder / "wandb-sent.json"
    # A run that starts over may be another experiment.
    if next_step == 0 or not id_file.exists():
        sent_file.unlink(missing_ok=True)
        files.write_text(id_file, secrets.token_hex(8))
    last_sent: dict[str, int] = json.loads(sent_file.read_text()) if sent_file.exists() else {}

    def log(step: int, prefix: str, numbers: Mapping[str, float]) -> None:
        if step > last_sent.get(prefix, -1):
            run.log({"step": step, **numbers})
            last_sent[prefix] = step
            files.write_text(sent_file, json.dumps(last_sent))

    try:
        run = wandb.init(id=id_file.read_text(), resume="allow", name=folder.name, dir=folder)
    except wandb.Error as error:
        raise UserError(
            f"run.trackers: wandb cannot start: {first_line(error)} "
            "(WANDB_MODE=offline needs no account or network)"
        ) from None
    run.config.update(config.flat(), allow_val_change=True)
    # Its own step counts rows, and an evaluation is a second row of one step.
    run.define_metric("*", step_metric="step")
    with run:
        yield log
