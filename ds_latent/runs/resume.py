"""Which settings make an experiment what it is, so that no resume and no rank changes them."""

from collections.abc import Mapping
from typing import Any

from ds_latent.config.schema import Command, Config

_FREE_SECTIONS = ("checkpoint", "engine", "data")
_FREE_KEYS = (
    "run.dir",
    "run.max_minutes",
    "run.trackers",
    "train.steps",
    "train.epochs",
    "rl.balance",
    "eval.every",
)
_UNUSED_SECTIONS: dict[Command, tuple[str, ...]] = {"sft": ("rl", "reward"), "rl": ("sft",)}


def experiment(
    command: Command, config: Config, fingerprints: Mapping[str, str | None]
) -> dict[str, Any]:
    """Data counts by its content, not by its path."""
    ignored = _FREE_SECTIONS + _UNUSED_SECTIONS[command]
    settings = {
        key: value
        for key, value in config.flat().items()
        if key.partition(".")[0] not in ignored and key not in _FREE_KEYS
    }
    # SFT's evaluations use it too.
    settings["reward.matcher"] = config.reward.matcher
    return {**settings, "engine.precision": config.engine.precision, **fingerprints}


def differences(before: Mapping[str, Any], now: Mapping[str, Any], wording: str) -> str:
    """`wording` has a place for the key and for each value."""
    changed = (key for key in now if before.get(key) != now[key])
    return "; ".join(wording.format(key, before.get(key), now[key]) for key in changed)
