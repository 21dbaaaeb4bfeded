"""Cut one data set into parts for SFT, RL and validation."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem, fingerprint
from ds_latent.data.seen import hashes, union


class Cut(NamedTuple):
    val_share: float
    rl_share: float
    seed: int
    by_rank: bool = False
    """As runs in formats 1 and 2 were cut: exact shares, whose members change as the data grows."""


class Splits(NamedTuple):
    sft: list[Problem]
    rl: list[Problem]
    val: list[Problem]


def hold_out(problems: list[Problem], cut: Cut) -> Splits:
    """A hash of each question decides its part, so other rows have no say in it.

    Without an RL share, SFT and RL have the same part. No part that is asked for stays empty.
    """
    if not (cut.val_share or cut.rl_share):
        return Splits(problems, problems, [])
    places = [_place(problem, cut.seed) for problem in problems]
    line = sorted(set(places))
    if cut.by_rank:
        n_val, n_rl = round(cut.val_share * len(line)), round(cut.rl_share * len(line))
    else:
        n_val = sum(place < cut.val_share * 2**256 for place in line)
        n_rl = sum(place < (cut.val_share + cut.rl_share) * 2**256 for place in line) - n_val
    n_val, n_rl = max(n_val, cut.val_share > 0), max(n_rl, cut.rl_share > 0)
    if n_val + n_rl >= len(line):
        raise UserError(f"data.train has too few questions ({len(line)}) for these shares")
    sft, rl, val = (
        [problem for problem, place in zip(problems, places, strict=True) if place in members]
        for members in map(set, (line[n_val + n_rl :], line[n_val:][:n_rl], line[:n_val]))
    )
    return Splits(sft, rl or sft, val)


def seen_by_old_model(
    hold_outs: Mapping[str, str], problems: Sequence[Problem]
) -> np.ndarray | None:
    """Format 2 recorded only each data set's fingerprint and cut.

    That helps if one of the files among `problems` is such a set, or begins with one.
    """
    files = [problem.origin.rpartition(",")[0] for problem in problems] if hold_outs else []
    starts = [row for row, file in enumerate(files) if row == 0 or file != files[row - 1]]
    seen = []
    for (recorded, words), start in product(hold_outs.items(), starts):
        rows = list(problems[start : start + int(recorded.split()[0])])
        if fingerprint(rows) == recorded:
            val_share, rl_share, seed = re.findall(r" (\d[^,]*)", words)
            splits = hold_out(rows, Cut(float(val_share), float(rl_share), int(seed), True))
            seen.append(hashes(splits.sft + splits.rl))
    return union(*seen)


def _place(problem: Problem, seed: int) -> int:
    """Evenly spread below 2**256. Stored runs depend on it, so it must never change."""
    gist = " ".join(problem.question.casefold().split())
    return int.from_bytes(hashlib.sha256(f"{seed},{gist}".encode()).digest())
