"""What makes an experiment what it is, so that no resume and no rank changes it."""

from collections.abc import Mapping
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.common.user_code import own_name
from ds_latent.config.inheritance import filled_in
from ds_latent.config.loading import load_config
from ds_latent.config.schema import UNUSED_SECTIONS, Command, Config
from ds_latent.runs.checkpoints import Checkpoint

_FREE_SECTIONS = ("checkpoint", "engine", "data", "parts")
_FREE_KEYS = (
    "run.dir",
    "run.max_minutes",
    "run.trackers",
    "run.accept_edited_code",
    "train.steps",
    "train.epochs",
    "sft.method",
    "rl.balance",
    "eval.every",
)
# What a checkpoint in format 1 was trained with, and does not say.
_FORMAT_1 = {"latent.heads": True, "rl.head_lr_factor": 1.0}


def resumed_config(
    command: Command,
    config: Config,
    facts: Mapping[str, Any],
    checkpoint: Checkpoint,
) -> Config:
    """The config with the first start's defaults filled in. Refuses another experiment.

    `facts` has this start's `data` fingerprints, `parts` records and `code` digests.
    """
    state = checkpoint.state
    before = load_config(command, _FORMAT_1 | state["config"])
    config = filled_in(command, config, before.flat())
    # Where the code itself is compared, its file may move.
    has_code = "code" in state
    then, now = (
        _experiment(command, c, has_code) | f["data"] | {"parts": f.get("parts", {})}
        for c, f in ((before, state), (config, facts))
    )
    if changes := differences(then, now, "{} was {!r} and is now {!r}"):
        raise UserError(
            f"{config.run.dir} holds another experiment: {changes}. Undo that to resume. To start "
            f"a new run from its weights: `ds-latent export {config.run.dir} OUT`, then train "
            "with `--model.path OUT` and a new `--run.dir`."
        )
    edited = has_code and differences(state["code"], facts["code"], "{}")
    if edited and not config.run.accept_edited_code:
        raise UserError(
            f"{config.run.dir} was trained with other code: {edited} has been edited since "
            f"step {checkpoint.step}. Undo that, or resume with `run.accept_edited_code: true`."
        )
    return config


def differences(before: Mapping[str, Any], now: Mapping[str, Any], wording: str) -> str:
    """`wording` has a place for the key and for each value."""
    changed = (key for key in now if before.get(key) != now[key])
    return "; ".join(wording.format(key, before.get(key), now[key]) for key in changed)


def _experiment(command: Command, config: Config, by_own_name: bool) -> dict[str, Any]:
    """Data counts by its content and parts by their records, so neither is here."""
    ignored = _FREE_SECTIONS + UNUSED_SECTIONS[command]
    settings = {
        key: value
        for key, value in config.flat().items()
        if key.partition(".")[0] not in ignored and key not in _FREE_KEYS
    }
    shown = own_name if by_own_name else str
    if "reward.functions" in settings:
        settings["reward.functions"] = [(shown(f.name), f.weight) for f in config.reward.functions]
    # Every command's evaluations use the matcher.
    settings["reward.matcher"] = config.reward.matcher and shown(config.reward.matcher)
    return settings | {"engine.precision": config.engine.precision}
