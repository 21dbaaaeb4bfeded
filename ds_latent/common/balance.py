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
    starts, used, last = [], 0, None
    for row, (group, prompt, own) in enumerate(loads):
        used += own if group == last else own + prompt
        if row == 0 or used > capacity:
            starts.append(row)
            used = own + prompt
        last = group
    return [range(start, end) for start, end in pairwise([*starts, len(loads)])]


def split(loads: Sequence[Load], parts: int) -> list[range]:
    """Exactly `parts` runs, the last ones perhaps empty, with the largest as small as can be."""
    if parts == 1:
        return [range(len(loads))]
    capacity = bisect_left(range(total(loads) + 1), True, key=lambda c: len(cut(loads, c)) <= parts)
    runs = cut(loads, capacity)
    return runs + [range(0)] * (parts - len(runs))


def rows_by_rank(ranks: Sequence[int], world_size: int) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(world_size)]
    for row, rank in enumerate(ranks):
        shares[rank].append(row)
    return shares


def rank_loads(loads: Sequence[Load], ranks: Sequence[int], world_size: int) -> list[int]:
    return [total([loads[row] for row in share]) for share in rows_by_rank(ranks, world_size)]


def imbalance(loads: Sequence[Load], ranks: Sequence[int], world_size: int) -> float | None:
    """The busiest rank's load over the mean."""
    totals = rank_loads(loads, ranks, world_size)
    return round(max(totals) * world_size / sum(totals), 4) if loads else None


def balance(loads: Sequence[Load], homes: Sequence[int], world_size: int) -> list[int]:
    """A rank for each row. Rows stay at home unless moving them relieves the busiest rank."""
    moved = [rank for rank, run in enumerate(split(loads, world_size)) for _ in run]
    return min(list(homes), moved, key=lambda ranks: max(rank_loads(loads, ranks, world_size)))
