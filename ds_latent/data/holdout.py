"""Keep training and validation apart: cut one data set into parts, and count what two share."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from ds_latent.common.errors import UserError
from ds_latent.config.schema import DataConfig
from ds_latent.data.problems import Problem


class Parts(NamedTuple):
    sft: list[Problem]
    rl: list[Problem]
    val: list[Problem]


def hold_out(problems: list[Problem], data: DataConfig) -> Parts:
    """All copies of a question go to one part. Without data.rl_share, SFT and RL share theirs."""
    if not (data.val_share or data.rl_share):
        return Parts(problems, problems, [])
    shuffled = sorted(
        {_gist(problem) for problem in problems},
        key=lambda gist: hashlib.sha256(f"{data.split_seed},{gist}".encode()).digest(),
    )
    n_val, n_rl = (
        max(1, round(share * len(shuffled))) if share else 0
        for share in (data.val_share, data.rl_share)
    )
    if n_val + n_rl >= len(shuffled):
        raise UserError(f"{data.train} has too few questions ({len(shuffled)}) for these shares")
    sft, rl, val = (
        [problem for problem in problems if _gist(problem) in gists]
        for gists in map(set, (shuffled[n_val + n_rl :], shuffled[n_val:][:n_rl], shuffled[:n_val]))
    )
    return Parts(sft, rl or sft, val)


def overlap(train: Sequence[Problem], val: Sequence[Problem]) -> list[Problem]:
    """The validation problems whose question is also trained on."""
    trained = {_gist(problem) for problem in train} if val else set()
    return [problem for problem in val if _gist(problem) in trained]


def _gist(problem: Problem) -> str:
    return " ".join(problem.question.casefold().split())
