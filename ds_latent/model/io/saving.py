"""Write a safetensors file one weight at a time. The library wants all of them in memory."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_latent.common import files

_TYPES = {
    torch.float64: "F64",
    torch.int64: "I64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Deferred(NamedTuple):
    """A weight in fp32 that takes memory only once it is read."""

    shape: Sequence[int]
    read: Callable[[], Tensor]


Weights = Mapping[str, Tensor | Deferred]


def realised(weights: Weights, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """With the deferred ones read, each into `dtype` before the next."""
    return {k: w.read().to(dtype) if isinstance(w, Deferred) else w for k, w in weights.items()}


def save_weights(weights: Weights, file: Path) -> None:
    """Narrower floats are stored as fp32."""
    types = {name: _stored_type(weight) for name, weight in weights.items()}
    # The widest first, so that each starts aligned.
    names = sorted(weights, key=lambda name: (-types[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, dtype = list(weights[name].shape), types[name]
        span = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": _TYPES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with files.writing(file), file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            (tensor,) = realised({name: weights[name]}).values()
            out.write(tensor.detach().to("cpu", types[name]).contiguous().view(-1).numpy().data)


def _stored_type(weight: Tensor | Deferred) -> torch.dtype:
    is_narrow = isinstance(weight, Deferred) or weight.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_narrow else weight.dtype  # type: ignore[union-attr]
