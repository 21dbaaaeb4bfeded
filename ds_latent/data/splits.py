"""Which of a data set's splits and files to read, so that test data is never trained on unasked."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ds_latent.common.errors import UserError, first_line
from ds_latent.data.tables import Table

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TEST = re.compile(r"test(s|ing|set|data|mini)?|h[eo]ldout")
_VALIDATION = re.compile(r"val|valid|validation|dev|eval|evaluation")


def is_held_out(name: str) -> bool:
    """Whether a split's or a file's name says that it is for testing or validation."""
    words = [word.lower() for word in _WORD.findall(name.replace("held-out", "heldout"))]
    is_validation = any(map(_VALIDATION.fullmatch, words)) and "train" not in words
    return is_validation or any(map(_TEST.fullmatch, words))


def listing(names: Iterable[str | Path]) -> str:
    found = list(map(str, names))
    return ", ".join(found[:8]) + (f" and {len(found) - 8} more" if len(found) > 8 else "")


def choose_split(name: str, splits: Collection[str], usual_split: str | None) -> str:
    """The split to read where the user named none."""
    if usual_split is not None and usual_split in splits:
        return usual_split
    if len(splits) > 1:
        raise UserError(f"{name} has the splits {listing(splits)}: name one, as {name}:SPLIT")
    (only,) = splits
    if usual_split == "train" and is_held_out(only):
        raise UserError(f"{name} has only the split {only}. To train on it, name it: {name}:{only}")
    return only


def take(
    name: str, spec: str, splits: Collection[str], read: Callable[[str], list[Table]]
) -> list[Table]:
    """`spec` is a split, or splits in the notation of `datasets`: `train[:10%]+test`."""
    if spec in splits:
        return read(spec)
    import datasets

    words = re.findall(r"[\w.]+", spec)
    tables = {split: read(split) if split in words else [] for split in splits}
    if spec == "all":
        return [table for split in splits for table in read(split)]
    sizes = {split: sum(len(table.rows) for table in found) for split, found in tables.items()}
    try:
        parts = datasets.ReadInstruction.from_spec(spec).to_absolute(sizes)
    except ValueError as error:
        raise UserError(f"cannot load {name}:{spec} as a data set: {first_line(error)}") from None
    taken = []
    for part in parts:
        start, stop = part.from_, part.to
        for table in tables[part.splitname]:
            taken.append(replace(table, rows=table.rows[max(start, 0) : max(stop, 0)]))
            start, stop = start - len(table.rows), stop - len(table.rows)
    return taken
