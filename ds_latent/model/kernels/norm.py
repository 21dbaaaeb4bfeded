"""RMSNorm in few operators, and its backward pass."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def tune_norm(norm: Any) -> None:
    floor = math.sqrt(len(norm.weight) * norm.variance_epsilon)
    norm.forward = partial(_forward, norm, torch.tensor(floor), torch.tensor(0.0))


def norm_backward(norm: Any, inputs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `inputs`, [rows, width], and of the weight."""
    weight, width = norm.weight.float(), inputs.shape[1]
    length = torch.linalg.vector_norm(inputs, dim=1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(width).add_(norm.variance_epsilon).rsqrt_()
    unit = inputs * scale
    of_weight = gradient * unit
    along = (of_weight @ weight).unsqueeze(1)
    of_inputs = (gradient * weight).addcmul_(unit, along, value=-1 / width).mul_(scale)
    return of_inputs.to(inputs.dtype), of_weight.sum(0)


def _forward(norm: Any, floor: Tensor, zero: Tensor, inputs: Tensor) -> Tensor:
    weight = norm.weight
    if not (inputs.is_cpu and inputs.dtype == torch.float32):
        return nn.functional.rms_norm(inputs, weight.shape, weight, norm.variance_epsilon)
    # That is one kernel on a GPU, but six on a processor.
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).hypot(floor)
    return zero.addcmul(inputs / length, weight, value=math.sqrt(inputs.shape[-1]))
