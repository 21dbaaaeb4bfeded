"""What a generated task is, and how its problems are dealt into splits."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_latent.common.errors import UserError

Row = dict[str, Any]
Splits = dict[str, list[Row]]

_MOST_REPEATS = 10_000


class Shape(NamedTuple):
    """Of a tiny model."""

    family: str
    layers: int
    heads: int
    width: int


@dataclass(frozen=True)
class Task:
    splits: Splits
    """`sft`, `rl`, `val` and `test`. No question is in two of them."""
    words: list[str]
    """The tiny model's vocabulary, beside the marks that every task has."""
    shape: Shape


def draw_distinct(draw: Callable[[], Row], count: int, taken: set[str]) -> list[Row]:
    """`count` problems whose questions are not yet `taken`, and are afterwards."""
    rows: list[Row] = []
    repeats = 0
    while len(rows) < count:
        if (row := draw())["question"] not in taken:
            taken.add(row["question"])
            rows.append(row)
            repeats = 0
        elif (repeats := repeats + 1) == _MOST_REPEATS:
            raise UserError(
                "the task has too few different problems to fill its splits; "
                "raise --length or --worked-length, or lower --worked"
            )
    return rows


def deal(draw: Callable[[random.Random, str], Row], sizes: Mapping[str, int], seed: int) -> Splits:
    """`draw` is told the split. Where problems are few, earlier splits get most of them."""
    rng, taken = random.Random(seed), set[str]()
    return {
        name: draw_distinct(lambda name=name: draw(rng, name), size, taken)  # type: ignore[misc]
        for name, size in sizes.items()
    }


def numbers(values: Iterable[int]) -> list[str]:
    return [str(value) for value in values]
