"""Turn a checkpoint of any ZeRO stage into a model folder, in one process without a GPU."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_config
from ds_latent.distributed.shards import Shards
from ds_latent.model.io.card import model_card
from ds_latent.model.io.folder import write_weights, writing_model_folder
from ds_latent.model.io.weights import distinct_weights
from ds_latent.model.lora import merge_adapters
from ds_latent.model.settings import ModelSettings
from ds_latent.model.spec import EXPLAINER, POLICY, ModelSpec
from ds_latent.runs.checkpoints import FROZEN, MANIFEST, Checkpoint, Checkpoints
from ds_latent.runs.run_folder import RunFolder, best_step, read_lines
from ds_latent.trainer.build import blank_reasoner, fill_from_checkpoint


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
            raise UserError(f"{source} has no best checkpoint, since none has a validation result")
        return Checkpoint.read(checkpoints.folder(step)).verify(checkpoints.spare)
    newest = checkpoints.newest(warn)
    assert newest
    return newest


def export_checkpoint(checkpoint: Checkpoint, out: Path, explainer: bool = True) -> None:
    frozen, settings = checkpoint.folder / FROZEN, ModelSettings(**checkpoint.state["settings"])
    shards = Shards(checkpoint.folder)
    parts = [POLICY, EXPLAINER] if explainer and (frozen / EXPLAINER).is_dir() else [POLICY]
    with writing_model_folder(out, settings) as draft:
        for part in parts:
            shutil.copytree(frozen / part, draft / part)
            if part in shards.parts():
                write_weights(draft / part, _whole_weights(checkpoint, shards, part))


def write_card(checkpoint: Checkpoint, out: Path) -> None:
    run = RunFolder(checkpoint.folder.resolve().parent.parent)
    scores = next((e for e in read_lines(run.evaluations) if e["step"] == checkpoint.step), None)
    name, explains = out.resolve().name, (out / EXPLAINER).exists()
    card = model_card(name, checkpoint.step, checkpoint.state, scores, explains)
    files.write_text(out / "README.md", card)


def _whole_weights(checkpoint: Checkpoint, shards: Shards, name: str) -> dict[str, Tensor]:
    state, frozen = checkpoint.state, checkpoint.folder / FROZEN
    model = load_config(state["command"], None, state["config"]).model
    if not model.lora_rank:
        return shards.weights(name)
    spec = ModelSpec.read(frozen, ModelSettings(**state["settings"]))
    part = getattr(blank_reasoner(spec, torch.float32), name)
    fill_from_checkpoint(part, name, frozen, shards, model)
    merge_adapters(part.lm)
    return distinct_weights(part)
