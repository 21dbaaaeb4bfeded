"""A YAML file and command-line overrides become a Config, or one message that names the key."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ds_latent.common.errors import UserError
from ds_latent.config.schema import (
    COLUMN_SETTINGS,
    SETTINGS,
    TRAIN_DEFAULTS,
    Command,
    Config,
    EvalSet,
    Section,
)

_STRUCTURED = ("reward.functions", "run.trackers", "data.columns", "data.val_columns")


class _NoRepeats(yaml.SafeLoader):
    """PyYAML lets a second `train:` section drop the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(command: Command, file: Path | None, overrides: Mapping[str, Any]) -> Config:
    values = {f"train.{key}": value for key, value in TRAIN_DEFAULTS[command].items()}
    values |= _read(file) if file else {}
    if "train.epochs" in overrides:
        # A target typed on the command line must not lose to the file's.
        values.pop("train.steps", None)
    values |= overrides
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


class _EvalSets(Section):
    sets: dict[str, EvalSet]


def load_eval_sets(file: Path) -> dict[str, EvalSet]:
    try:
        return _EvalSets.model_validate(_read_yaml(file)).sets
    except ValidationError as error:
        raise UserError(f"{file}: {_describe(error.errors()[0])}") from None


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def parse_override(key: str, text: str) -> Any:
    """Text stays text, for the setting's own type to convert; only null, [] and {} are YAML."""
    if text == "null":
        return None
    if key in _STRUCTURED and text.startswith(("[", "{")):
        return _parse_yaml(text, f"--{key}")
    return text


def unknown_setting(key: str) -> UserError:
    same_name: Iterable[str] = (s for s in SETTINGS if s.split(".")[1] == key.split(".")[-1])
    guesses = [*same_name, *difflib.get_close_matches(key, [*SETTINGS, *COLUMN_SETTINGS], n=1)]
    hint = f"Did you mean {guesses[0]}?" if guesses else "--help lists them."
    return UserError(f"{key} is not a setting. {hint}")


def _parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _NoRepeats)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not YAML text ({error})") from None


def _read_yaml(file: Path) -> dict[Any, Any]:
    try:
        content = _parse_yaml(file.read_bytes(), file) or {}
    except OSError as error:
        raise UserError(f"cannot read the config {file}: {error.strerror}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file}: expected sections such as `model:` and `train:`")
    return content


def _read(file: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in _read_yaml(file).items():
        if name in Config.model_fields and not isinstance(value, dict | None):
            raise UserError(f"{file}: {name} is a section and holds keys, not {value!r}")
        if name in Config.model_fields or isinstance(value, dict):
            found = {f"{name}.{key}": item for key, item in (value or {}).items()}
        else:
            found = {str(name): value}
        if repeated := found.keys() & values.keys():
            raise UserError(f"{file}: {min(repeated)} is set twice")
        values |= found
    return values


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting"
    if error["type"] == "model_type" and key.endswith("columns"):
        return f"{key} should hold question, answer or steps, as in --{key}.question NAME"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "string_pattern_mismatch":
        reason = "should be `file.py:name` or `module:name`"
    return reason if len(error["loc"]) < 2 else f"{key}: {reason} (got {error['input']!r})"
