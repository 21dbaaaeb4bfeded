"""Turn a checkpoint of any ZeRO stage into a model folder, in one process without a GPU."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ds_latent.engine.checkpoints import FROZEN, MANIFEST, Checkpoint, Checkpoints
from ds_latent.engine.shards import Shards
from ds_latent.errors import UserError
from ds_latent.model.folder import write_weights, writing_model_folder
from ds_latent.model.settings import ModelSettings
from ds_latent.records.run_folder import RunFolder, best_step, read_lines


def find_checkpoint(source: Path, best: bool, warn: Callable[[str], None]) -> Checkpoint:
    """`source` itself, or that run's newest or best checkpoint, verified."""
    if (source / MANIFEST).is_file() and not best:
        return Checkpoint.read(source).verify()
    checkpoints = Checkpoints(source)
    if not (steps := checkpoints.steps()):
        kind = "a run folder with a checkpoint"
        raise UserError(f"{source} is not {kind}" + ("" if best else ", nor a checkpoint"))
    if best:
        saved = [
            line for line in read_lines(RunFolder(source).evaluations) if line["step"] in steps
        ]
        if (step := best_step(saved)) is None:
            raise UserError(f"{source} has no best checkpoint, since none has a data.val result")
        return Checkpoint.read(checkpoints.folder(step)).verify(checkpoints.spare)
    newest = checkpoints.newest(warn)
    assert newest
    return newest


def export_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    folder, settings = checkpoint.folder, ModelSettings(**checkpoint.state["settings"])
    shards = Shards(folder)
    with writing_model_folder(out, settings) as draft:
        shutil.copytree(folder / FROZEN, draft, dirs_exist_ok=True)
        for part in shards.parts():
            write_weights(draft / part, shards.weights(part))
