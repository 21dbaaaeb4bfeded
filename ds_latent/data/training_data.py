"""The problems of a run, read and checked before any model loads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ds_latent.common.environment import without_collections
from ds_latent.common.progress import working
from ds_latent.config.schema import Command, Config
from ds_latent.data.holdout import Cut, hold_out, seen_by_old_model
from ds_latent.data.problems import Problem, fingerprint, problems_from_rows, read_problems
from ds_latent.data.seen import are_seen, hashes, union

Rows = Iterable[dict[str, Any]]
"""A list of dicts, or a `datasets.Dataset`."""

_EVALUATED_WITHOUT_VAL = 64


class Validation(NamedTuple):
    """What a run evaluates on."""

    problems: list[Problem]
    split: str
    """"val", or "train" if the run has no unseen problems."""
    seen: int
    """Validation problems left out, because the run or its starting model trains on them."""


@dataclass(frozen=True)
class TrainingData:
    whole: Sequence[Problem]
    """data.train before the hold-out."""
    train: Sequence[Problem]
    val: list[Problem]
    cut: Cut

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        val = fingerprint(self.val) if self.val else None
        return {"data.train": fingerprint(self.train), "data.val": val}

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of the training problems, in their order."""
        return hashes(self.train)

    def seen_by(
        self, recorded: np.ndarray | None, hold_outs: Mapping[str, str]
    ) -> np.ndarray | None:
        """What a starting model with these records is known to have trained on."""
        return union(recorded, *(seen_by_old_model(hold_outs, p) for p in (self.whole, self.val)))

    def validation(self, seen_before: np.ndarray | None, most: int | None) -> Validation:
        seen = union(self.hashes, seen_before) if self.val else None
        old = [] if seen is None else are_seen(self.val, seen)
        unseen = [problem for problem, is_old in zip(self.val, old, strict=True) if not is_old]
        if unseen:
            return Validation(unseen[:most], "val", len(self.val) - len(unseen))
        return Validation(
            list(self.train[: most or _EVALUATED_WITHOUT_VAL]), "train", len(self.val)
        )


def read_training_data(
    command: Command,
    config: Config,
    rows: Rows | None = None,
    val_rows: Rows | None = None,
    by_rank: bool = False,
) -> TrainingData:
    """`sft` takes worked problems and `rl` questions, each from its own part of the hold-out.

    Rows in memory stand in for the config's sources.
    """
    data, is_worked = config.data, command == "sft"
    need_answer = is_worked or config.reward.accuracy != 0
    need_steps = is_worked and config.latent.max_thoughts != 0
    with working("Reading the data"), without_collections():
        if rows is None:
            whole = read_problems(data.train, need_steps, need_answer, data.columns, "train")
        else:
            whole = problems_from_rows(rows, need_steps, need_answer, data.columns)
        cut = Cut(data.val_share, data.rl_share, data.split_seed, by_rank)
        splits = hold_out(whole, cut)
        val, columns = splits.val, data.val_columns or data.columns
        if val_rows is not None:
            val = problems_from_rows(
                val_rows, False, need_answer, columns, "val", "data.val_columns"
            )
        elif data.val:
            val = read_problems(data.val, False, need_answer, columns, setting="--data.val_columns")
    return TrainingData(whole, splits.sft if is_worked else splits.rl, val, cut)
