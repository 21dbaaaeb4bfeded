"""What fits on a device: the positions of a micro-batch, and the weights that stay gathered."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ds_latent.config.schema import EngineConfig

PROCESSOR_BUDGET = 4096
"""More positions make a processor no faster."""
_STEP, _MOST_POSITIONS = 1024, 65536
_USABLE, _GATHERED = 0.8, 0.25
_RESERVED = 2**31
"""Bytes for the head's blocks of logits, and for ZeRO's buckets."""


def size_of(weight: Tensor) -> int:
    """Whole, even if ZeRO has sharded it."""
    return getattr(weight, "ds_numel", weight.numel())


def most_gathered(memory: int, dtype: torch.dtype) -> int:
    """In parameters, on a device of `memory` bytes."""
    return int(_GATHERED * memory / dtype.itemsize)


def position_bytes(lm: Any) -> int:
    """A bound on what the backward pass keeps of one position: each weight's input and output,
    and their gradients. Of a mixture of experts, as if all were used."""
    tables = {id(lm.get_input_embeddings().weight), id(lm.get_output_embeddings().weight)}
    shapes = (getattr(w, "ds_shape", w.shape) for w in lm.parameters() if id(w) not in tables)
    features = sum(sum(shape[-2:]) * torch.Size(shape[:-2]).numel() for shape in shapes)
    return 2 * features * lm.dtype.itemsize


def token_budget(
    memory: int,
    ranks: int,
    engine: EngineConfig,
    networks: Sequence[nn.Module],
    lm: nn.Module,
    passes: int = 1,
) -> int:
    """For a GPU of `memory` bytes that holds `networks`, and trains `lm` in so many `passes`.

    It goes by sizes and not by what is free, so that all ranks and every resume agree.
    """
    weights = [weight for network in networks for weight in network.parameters()]
    every, size = sum(map(size_of, weights)), weights[0].dtype.itemsize
    trained = sum(size_of(weight) for weight in weights if weight.requires_grad)
    held: float = size * (every + trained)
    if engine.zero_stage == 3:
        held = held / ranks + size * min(every, most_gathered(memory, weights[0].dtype))
    if not engine.offload_optimizer:
        # Master weights, two moments, and ZeRO's gradient in fp32.
        held += 16 * trained / ranks if engine.zero_stage and ranks > 1 else 12 * trained
    positions = (_USABLE * memory - _RESERVED - held) / (passes * position_bytes(lm))
    least = PROCESSOR_BUDGET if engine.gradient_checkpointing else _STEP
    return min(max(int(positions // _STEP) * _STEP, least), _MOST_POSITIONS)
