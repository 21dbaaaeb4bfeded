"""Lengths, row numbers and the like stay on the host, so that using them never waits for a GPU."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor


def integers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.long)


def pack(sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The sequences end to end, and their lengths."""
    return integers(chain(*sequences)), integers(map(len, sequences))


def spans(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths laid end to end: each element's run, and its offset in it."""
    owner = torch.repeat_interleave(lengths)
    return owner, torch.arange(len(owner)) - (lengths.cumsum(0) - lengths)[owner]


def run_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """[runs]: the sum of each run of these lengths in `values`."""
    owner = send(torch.repeat_interleave(lengths), values.device)
    return values.new_zeros(len(lengths)).index_add(0, owner, values)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=True)


def send_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """In one copy."""
    joined = send(torch.from_numpy(np.concatenate(arrays, axis=None)), device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, by number or by mask. Plain indexing adds up gradients in no fixed order."""
    numbers = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    return tensor.index_select(0, send(numbers, tensor.device))
