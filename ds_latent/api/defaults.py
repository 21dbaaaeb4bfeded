"""Defaults that depend on what a run starts from: a checkpoint, a model folder or a plain LM."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.loading import flat_settings
from ds_latent.config.presets import DEFAULT_PRESET, PRESETS
from ds_latent.config.schema import Command, Config
from ds_latent.model.io.names import EXPLAINER, FORMAT, MANIFEST, POLICY
from ds_latent.runs.checkpoints import FROZEN, Checkpoints

# Whoever sets one of these is putting a method together, and a preset would mix into it.
_OWN_METHOD = (
    "parts.method",
    "parts.latent",
    "parts.loop",
    "latent.heads",
    "sft.forced_share",
    "sft.first_stage",
    "sft.last_stage",
    "sft.steps_per_stage",
    "sft.epochs_per_stage",
    "sft.stage_mixing",
)


def starting_defaults(command: Command, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings to go under the `given` ones, which made `config`."""
    if command == "sft":
        # The run's start names whatever is wrong with a manifest, once for all ranks.
        with suppress(UserError, ValueError, KeyError, TypeError):
            return {} if config.sft.method else _unnamed_method(config, given)
        return {}
    reader = "reward.coherence" if config.rl.objective == "grpo" else "rl.anchor_weight"
    return {reader: 0} if _lacks_explainer(config) else {}


def _unnamed_method(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    if saved := Checkpoints(config.run.dir).newest_state():
        began = saved["config"]
        preset = flat_settings(PRESETS.get(began.get("sft.method")))
        return {key: began.get(key) for key in ("sft.method", *preset)}
    folder = Path(config.model.path)
    default: dict[str, Any] = {"sft.method": DEFAULT_PRESET}
    if config.model.explainer or config.model.explainer_layers or (folder / EXPLAINER).is_dir():
        default |= {"sft.explainer_weight": 1}
    if (folder / MANIFEST).is_file():
        settings = files.read_manifest(folder / MANIFEST, FORMAT)["settings"]
        # The folder's own latent may have other options than the preset's.
        own = {"parts.latent": None, "latent.heads": None}
        return default | own if settings.get("method") == DEFAULT_PRESET else {}
    return {} if any(given.get(key) is not None for key in _OWN_METHOD) else default


def _lacks_explainer(config: Config) -> bool:
    """A run that has saved no longer needs its starting model, and has its own copy."""
    saved = Checkpoints(config.run.dir)
    copies = [saved.folder(step) / FROZEN for step in saved.steps()]
    model = copies[-1] if copies else Path(config.model.path)
    return (model / POLICY).is_dir() and not (model / EXPLAINER).is_dir()
