"""Settings that a config may leave to the model, the machine or the run's first start."""

from collections.abc import Mapping
from typing import Any

from ds_latent.config.loading import load_config
from ds_latent.config.schema import Command, Config

OF_THE_MODEL = (
    "latent.per_thought",
    "latent.max_thoughts",
    "latent.heads",
    "prompt.template",
    "prompt.max_answer_tokens",
    "prompt.max_explanation_tokens",
)
"""A model folder stores each under the name after the dot."""
_INHERITED = (*OF_THE_MODEL, "sft.first_stage", "rl.head_lr_factor", "engine.precision")


def filled_in(command: Command, config: Config, known: Mapping[str, Any]) -> Config:
    """The config as plain data, with what it leaves open taken from `known`."""
    values = config.flat()
    values |= {key: known.get(key) for key in _INHERITED if values[key] in (None, "auto")}
    if config.prompt.template is None:
        values["prompt.system"] = known.get("prompt.system")
    return load_config(command, values)
