"""Defaults that depend on what a run starts from: a checkpoint, a model folder or a plain LM."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.loading import flat_settings
from ds_latent.config.presets import DEFAULT_PRESET, PRESETS
from ds_latent.config.schema import SETTINGS, Command, Config, PartConfig
from ds_latent.model.io.names import EXPLAINER, FORMAT, MANIFEST, POLICY
from ds_latent.runs.checkpoints import FROZEN, Checkpoints

# Whoever sets one of these is putting a method together, and a preset would mix into it.
_OWN_METHOD = (
    "parts.method",
    "parts.latent",
    "parts.loop",
    "latent.heads",
    "sft.first_stage",
    "sft.last_stage",
    "sft.steps_per_stage",
    "sft.epochs_per_stage",
    "sft.stage_mixing",
)


def starting_defaults(command: Command, config: Config) -> dict[str, Any]:
    """Settings to go under those that made `config`."""
    if command == "sft":
        return _method_defaults(config)
    reader = "reward.coherence" if config.rl.objective == "grpo" else "rl.anchor_weight"
    return {reader: 0} if _lacks_explainer(config) else {}


def _method_defaults(config: Config) -> dict[str, Any]:
    """The same whether the method is named, or is the one that would be taken anyway."""
    named, folder = config.sft.method, Path(config.model.path)
    began, trained_by = _stored(config)
    if began:
        if named not in (None, method := began.get("sft.method")):
            return {}
        preset = flat_settings(PRESETS.get(str(method)))
        return {key: began.get(key) for key in ("sft.method", *preset)}
    usual = trained_by if (folder / MANIFEST).is_file() else _for_plain_lm(config)
    if (named or usual) != DEFAULT_PRESET:
        return {}
    defaults: dict[str, Any] = {"sft.method": DEFAULT_PRESET}
    if trained_by == DEFAULT_PRESET:
        # The folder's own latent may have other options than the preset's.
        defaults |= {"parts.latent": None, "latent.heads": None}
    if config.model.explainer or config.model.explainer_layers or (folder / EXPLAINER).is_dir():
        defaults |= {"sft.explainer_weight": 1}
    return defaults


def _stored(config: Config) -> tuple[dict[str, Any] | None, str | None]:
    """The settings that the run began with if it has saved, or else its model folder's method."""
    # The run's start names whatever is wrong with a manifest, once for all ranks.
    with suppress(UserError, OSError, ValueError, KeyError, TypeError):
        if state := Checkpoints(config.run.dir).newest_state():
            return state["config"], None
        manifest = files.read_manifest(Path(config.model.path, MANIFEST), FORMAT)
        return None, manifest["settings"]["method"]
    return None, None


def _for_plain_lm(config: Config) -> str | None:
    given = config.flat()
    preset = PartConfig.model_validate(PRESETS[DEFAULT_PRESET]["parts"]["latent"])
    if config.parts.latent and config.parts.latent.name == preset.name:
        given["parts.latent"] = None
    is_own = any(given[key] != SETTINGS[key].default for key in _OWN_METHOD)
    return None if is_own else DEFAULT_PRESET


def _lacks_explainer(config: Config) -> bool:
    """A run that has saved no longer needs its starting model, and has its own copy."""
    saved = Checkpoints(config.run.dir)
    copies = [saved.folder(step) / FROZEN for step in saved.steps()]
    model = copies[-1] if copies else Path(config.model.path)
    return (model / POLICY).is_dir() and not (model / EXPLAINER).is_dir()
