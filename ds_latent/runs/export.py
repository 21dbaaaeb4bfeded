"""Turn a checkpoint of any ZeRO stage into a model folder, without a GPU or any part's code."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.common.progress import working
from ds_latent.config.loading import load_config
from ds_latent.data.seen import read_seen, write_seen
from ds_latent.distributed.shards import Shards
from ds_latent.model.io.card import model_card
from ds_latent.model.io.folder import write_weights, writing_model_folder
from ds_latent.model.io.names import EXPLAINER, METHOD_WEIGHTS, POLICY
from ds_latent.model.io.saving import Weights, save_weights
from ds_latent.model.io.weights import LM_PREFIX, blank_lm, distinct_weights, heads_of
from ds_latent.model.lora import remove_adapters
from ds_latent.model.settings import ModelSettings, recorded_matcher
from ds_latent.model.spec import read_lm_spec
from ds_latent.runs.checkpoints import FROZEN, MANIFEST, Checkpoint, Checkpoints
from ds_latent.runs.restore import METHOD, fill_from_checkpoint
from ds_latent.runs.run_folder import RunFolder, best_step, read_lines


def find_checkpoint(source: Path, best: bool, warn: Callable[[str], None]) -> Checkpoint:
    """`source` itself, or that run's newest or best checkpoint, verified."""
    if (source / MANIFEST).is_file() and not best:
        return Checkpoint.read(source).verify()
    checkpoints = Checkpoints(source)
    if not checkpoints.steps():
        kind = "a run folder with a checkpoint"
        raise UserError(f"{source} is not {kind}" + ("" if best else ", nor a checkpoint"))
    if best:
        return _best(source, checkpoints).verify(checkpoints.spare)
    newest = checkpoints.newest(warn)
    assert newest
    return newest


def export_checkpoint(
    checkpoint: Checkpoint, out: Path, explainer: bool = True, card: bool = False
) -> None:
    frozen, shards = checkpoint.folder / FROZEN, Shards(checkpoint.folder)
    names = [POLICY, EXPLAINER] if explainer and (frozen / EXPLAINER).is_dir() else [POLICY]
    with working(f"Writing {out}"), writing_model_folder(out, _settings(checkpoint)) as draft:
        for name in names:
            shutil.copytree(frozen / name, draft / name)
            if name in shards.parts():
                write_weights(draft / name, _whole_weights(checkpoint, shards, name))
        if weights := shards.weights(METHOD):
            save_weights(weights, draft / METHOD_WEIGHTS)
        write_seen(draft, read_seen(checkpoint.folder))
        if card:
            files.write_text(draft / "README.md", _card(checkpoint, out, EXPLAINER in names))


def _best(run: Path, checkpoints: Checkpoints) -> Checkpoint:
    lines, steps = (
        {e["step"]: e for e in read_lines(RunFolder(run).evaluations)},
        checkpoints.steps(),
    )
    if (step := best_step([lines[step] for step in steps if step in lines])) is None:
        raise UserError(f"{run} has no best checkpoint, since none has a validation result")
    checkpoint = Checkpoint.read(checkpoints.folder(step))
    # In this order, the checkpoint wins a tie.
    if 0 in lines and best_step([lines[step], lines[0]]) == 0:
        raise UserError(
            f"the best model of {run} is the one that it started from, "
            f"{checkpoint.state['config']['model.path']}: {lines[0]['accuracy']:.1%} at step 0, "
            f"against {lines[step]['accuracy']:.1%} at step {step}. Use that model, or export "
            f"{checkpoint.folder} by name."
        )
    return checkpoint


def _settings(checkpoint: Checkpoint) -> ModelSettings:
    # Formats 1 and 2 name the matcher in the config alone.
    matcher = recorded_matcher(checkpoint.state["config"].get("reward.matcher"))
    return ModelSettings(**checkpoint.state["settings"] | {"matcher": matcher})


def _card(checkpoint: Checkpoint, out: Path, explains: bool) -> str:
    # Either checkpoints/ or the name that the user gave may be a link.
    places = checkpoint.folder.absolute(), checkpoint.folder.resolve()
    lines = (e for place in places for e in read_lines(RunFolder(place.parent.parent).evaluations))
    scores = next((line for line in lines if line["step"] == checkpoint.step), None)
    name, state = out.resolve().name, checkpoint.state
    return model_card(name, checkpoint.step, state, _settings(checkpoint), scores, explains)


def _whole_weights(checkpoint: Checkpoint, shards: Shards, name: str) -> Weights:
    state, frozen = checkpoint.state, checkpoint.folder / FROZEN
    model = load_config(state["command"], state["config"]).model
    if not model.lora_rank:
        return shards.weights(name)
    network = nn.ModuleDict({"lm": (lm := blank_lm(read_lm_spec(frozen / name)))})
    fill_from_checkpoint(network, name, frozen, shards, model, torch.float32)
    merged = {LM_PREFIX + key: weight for key, weight in remove_adapters(lm).items()}
    return {**distinct_weights(network), **merged, **heads_of(shards.weights(name))}
