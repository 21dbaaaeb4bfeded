"""Means for records, where a value that does not exist is null."""

from collections.abc import Iterable
from statistics import fmean


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def share(parts: Iterable[int], wholes: Iterable[int]) -> float | None:
    return sum(parts) / whole if (whole := sum(wholes)) else None
