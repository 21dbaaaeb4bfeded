"""Cut work into even parts, for ranks and for micro-batches."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Load(NamedTuple):
    """One row's positions. Rows of a group that stay together pay for their prompt once."""

    group: int
    prompt: int
    own: int


def total(loads: Sequence[Load]) -> int:
    return sum({load.group: load.prompt for load in loads}.values()) + sum(x.own for x in loads)


def cut(loads: Sequence[Load], capacity: int) -> list[range]:
    """The fewest runs within `capacity`. A row that exceeds it alone is a run of its own."""
    starts, used = [], 0
    for row, load in enumerate(loads):
        shares_prompt = row > 0 and loads[row - 1].group == load.group
        used += load.own + (0 if shares_prompt else load.prompt)
        if row == 0 or used > capacity:
            starts.append(row)
            used = load.own + load.prompt
    return [range(start, end) for start, end in pairwise([*starts, len(loads)])]


def split(loads: Sequence[Load], parts: int) -> list[range]:
    """Exactly `parts` runs, the last ones perhaps empty, with the largest as small as can be."""
    capacity = bisect_left(range(total(loads) + 1), True, key=lambda c: len(cut(loads, c)) <= parts)
    runs = cut(loads, capacity)
    return runs + [range(0)] * (parts - len(runs))


def rank_loads(loads: Sequence[Load], ranks: Sequence[int], world_size: int) -> list[int]:
    held: list[list[Load]] = [[] for _ in range(world_size)]
    for load, rank in zip(loads, ranks, strict=True):
        held[rank].append(load)
    return [total(own) for own in held]


def imbalance(loads: Sequence[Load], ranks: Sequence[int], world_size: int) -> float | None:
    """The busiest rank's load over the mean."""
    totals = rank_loads(loads, ranks, world_size)
    return round(max(totals) * world_size / sum(totals), 4) if loads else None


def balance(loads: Sequence[Load], homes: Sequence[int], world_size: int) -> list[int]:
    """A rank for each row. Rows stay at home unless moving them relieves the busiest rank."""
    moved = [rank for rank, run in enumerate(split(loads, world_size)) for _ in run]
    return min(list(homes), moved, key=lambda ranks: max(rank_loads(loads, ranks, world_size)))
