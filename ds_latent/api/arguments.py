"""Fold the arguments of `train` into one config, with the objects in the places of their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ds_latent.api.defaults import starting_defaults
from ds_latent.common.errors import UserError
from ds_latent.config.loading import LISTS, Layer, flat_settings, load_config
from ds_latent.config.presets import PRESETS
from ds_latent.config.schema import TRAIN_DEFAULTS, Command, Config, PartsConfig, as_list
from ds_latent.data.training_data import Rows

Data = Rows | str | PathLike[str] | Sequence[str | PathLike[str]]
"""Rows in memory, or sources as `data.train` takes them."""

IN_MEMORY = "<rows in memory>"


@dataclass(frozen=True)
class Job:
    command: Command
    config: Config
    rows: Rows | None = None
    val_rows: Rows | None = None


def is_source(data: Any) -> bool:
    return isinstance(next(iter(as_list(data)), None), str | PathLike)


def make_job(
    method: Any,
    settings: Layer | Sequence[Layer],
    data: Data | None = None,
    val: Data | None = None,
    rewards: Iterable[Any] = (),
    matcher: Any = None,
    callbacks: Iterable[Any] = (),
    parts: Iterable[Any] = (),
) -> Job:
    command = method if isinstance(method, str) else getattr(method, "command", None)
    own: dict[str, Any] = {}
    if command in PRESETS:
        command, own = "sft", {"sft.method": command}
    if command not in TRAIN_DEFAULTS:
        raise UserError(
            f'the method should be "sft", "rl", a Method or a preset ({", ".join(PRESETS)}), '
            f"not {method!r:.60}"
        )
    layers = as_list(settings)
    if not all(isinstance(layer, Mapping | str | PathLike | None) for layer in layers):
        raise UserError("the settings should be a dict, a YAML file, or a list of those")
    layers = [flat_settings(layer) for layer in layers]
    given = [("reward.functions", reward) for reward in as_list(rewards)]
    if given and command != "rl":
        raise UserError(f"{command} uses no rewards; `rl` does")
    given += [("parts.callbacks", callback) for callback in as_list(callbacks)]
    given += [(_key_of(part), part) for part in as_list(parts)]
    given += [("parts.method", method)] * (not isinstance(method, str))
    given += [("reward.matcher", matcher)] * (matcher is not None)
    for key, value in given:
        if key in LISTS:
            before = next((layer[key] for layer in reversed([*layers, own]) if key in layer), None)
            value = [*as_list(before), value]
        elif key in own:
            raise UserError(f"{key} is given twice")
        own[key] = value
    in_memory: list[Any] = []
    for key, rows in (("data.train", data), ("data.val", val)):
        in_memory.append(None if is_source(rows) else rows)
        if rows is not None:
            own[key] = rows if is_source(rows) else IN_MEMORY
    config = load_config(command, *layers, own)
    if defaults := starting_defaults(command, config):
        # A stored config.yaml says `method: null`.
        preset = {key: defaults[key] for key in defaults.keys() & {"sft.method"}}
        config = load_config(command, defaults, *layers, own, preset)
    for sources, rows in zip((config.data.train, config.data.val), in_memory, strict=True):
        if rows is None and IN_MEMORY in map(str, sources or ()):
            raise UserError("these settings are of a run whose data was in memory; give it again")
    return Job(command, config, *in_memory)


def _key_of(part: Any) -> str:
    if (kind := getattr(part, "kind", None)) not in PartsConfig.model_fields:
        raise UserError(
            f"parts takes objects of the classes in ds_latent.parts, not {part!r:.60}. A name goes "
            "in the settings, under its kind: parts.latent, parts.losses and so on."
        )
    return f"parts.{kind}"
