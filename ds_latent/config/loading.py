"""YAML files, dicts and command-line flags become a Config, or one message that names the key."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ds_latent.common.errors import UserError
from ds_latent.config.presets import PRESETS
from ds_latent.config.schema import (
    COLUMN_SETTINGS,
    SETTINGS,
    TRAIN_DEFAULTS,
    Command,
    Config,
    EvalSet,
    PartConfig,
    Section,
    as_list,
)
from ds_latent.config.yaml_files import parse_yaml, read_yaml

Layer = Mapping[str, Any] | str | PathLike[str] | None
"""Settings under dotted keys or in sections, or a YAML file of them."""

SOURCES = ("data.train", "data.val")
LISTS = (*SOURCES, "reward.functions", "run.trackers", "parts.losses", "parts.callbacks")
_STRUCTURED = (*LISTS, "data.columns", "data.val_columns")


def load_config(command: Command, *layers: Layer) -> Config:
    """Each layer overrides those before it, and all override the preset that they name."""
    values = {f"train.{key}": value for key, value in TRAIN_DEFAULTS[command].items()}
    for layer in map(flat_settings, layers):
        if layer.get("train.epochs"):
            # A target typed on the command line must not lose to the file's.
            values.pop("train.steps", None)
        values |= layer
    if command == "sft":
        values = _over_preset(values)
    for key in values.keys() & COLUMN_SETTINGS:
        parent, _, role = key.rpartition(".")
        others = values.get(parent)
        values[parent] = (others if isinstance(others, dict) else {}) | {role: values.pop(key)}
    sections: dict[str, dict[str, Any]] = {name: {} for name in Config.model_fields}
    for key, value in values.items():
        if key not in SETTINGS:
            raise unknown_setting(key)
        section, name = key.split(".")
        sections[section][name] = value
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        raise UserError("; ".join(map(_describe, error.errors()))) from None


def _over_preset(values: dict[str, Any]) -> dict[str, Any]:
    """A part that is named again keeps those of the preset's options that are not given."""
    preset = flat_settings(PRESETS.get(str(values.get("sft.method"))))
    for key in preset.keys() & values.keys():
        if key.startswith("parts.") and isinstance(values[key], str | dict):
            with suppress(ValidationError):  # The whole config's check will name the fault.
                ours, theirs = (PartConfig.model_validate(v[key]) for v in (preset, values))
                if ours.name == theirs.name:
                    values[key] = {"name": ours.name, "options": ours.options | theirs.options}
    return preset | values


def beyond_preset(config: Config) -> dict[str, Any]:
    """Those of an SFT's settings that any preset decides, where they are not what its own says."""
    keys = {key for preset in PRESETS.values() for key in flat_settings(preset)}
    given = config.flat()
    own = load_config("sft", {key: value for key, value in given.items() if key not in keys}).flat()
    # Without a value of the preset's, a start fills these in.
    left_open = {key for key in keys if own[key] is None and not key.startswith("parts.")}
    left_open |= {key for key in keys if given[key] is None}
    return {key: given[key] for key in sorted(keys - left_open) if given[key] != own[key]}


class _EvalSets(Section):
    sets: dict[str, EvalSet]


def load_eval_sets(file: Path) -> dict[str, EvalSet]:
    try:
        return _EvalSets.model_validate(read_yaml(file)).sets
    except ValidationError as error:
        raise UserError(f"{file}: {_describe(error.errors()[0])}") from None


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def parse_override(key: str, texts: Sequence[str]) -> Any:
    """The value of a command-line flag that was given once or more: a list gets them all."""
    values = [_parse_word(key, text) for text in texts]
    if key in LISTS and values[-1] is not None:
        return [item for value in values for item in as_list(value)]
    return values[-1]


def _parse_word(key: str, text: str) -> Any:
    """Text stays text, for the setting's own type to convert; only null, [] and {} are YAML."""
    if text == "null":
        return None
    is_glob = key in SOURCES and not (text.startswith("[") and text.endswith("]"))
    if (key in _STRUCTURED or key.startswith("parts.")) and text[:1] in ("[", "{") and not is_glob:
        return parse_yaml(text, f"--{key}")
    return text


def unknown_setting(key: str) -> UserError:
    same_name: Iterable[str] = (s for s in SETTINGS if s.split(".")[1] == key.split(".")[-1])
    guesses = [*same_name, *difflib.get_close_matches(key, [*SETTINGS, *COLUMN_SETTINGS], n=1)]
    hint = f"Did you mean {guesses[0]}?" if guesses else "--help lists them."
    return UserError(f"{key} is not a setting. {hint}")


def flat_settings(layer: Layer) -> dict[str, Any]:
    """A layer's settings under their dotted keys."""
    if layer is None or isinstance(layer, Mapping):
        source, content = "the settings", layer or {}
    else:
        source, content = str(layer), read_yaml(Path(layer).expanduser())
    values: dict[str, Any] = {}
    for name, value in content.items():
        if name in Config.model_fields and not isinstance(value, Mapping | None):
            raise UserError(f"{source}: {name} is a section and holds keys, not {value!r:.60}")
        if name in Config.model_fields or (isinstance(value, dict) and name not in SETTINGS):
            found = {f"{name}.{key}": item for key, item in (value or {}).items()}
        else:
            found = {str(name): value}
        if repeated := found.keys() & values.keys():
            raise UserError(f"{source}: {min(repeated)} is set twice")
        values |= found
    return values


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    key = next((source for source in SOURCES if key.startswith(f"{source}.")), key)
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting"
    if error["type"] == "model_type" and key.endswith("columns"):
        return f"{key} should hold question, answer or steps, as in --{key}.question NAME"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return reason if len(error["loc"]) < 2 else f"{key}: {reason} (got {error['input']!r:.100})"
