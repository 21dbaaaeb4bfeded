"""RMSNorm in few operators, and its backward pass, outside autograd."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ds_latent.model.kernels.linear import Pool


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


class Norm:
    def __init__(self, module: Any) -> None:
        self.module, self.weight, self.epsilon = module, module.weight, module.variance_epsilon
        self.root = math.sqrt(self.weight.shape[0])
        # torch's own is one kernel on a GPU, but six on a processor.
        self.is_spelt_out = self.weight.is_cpu and self.weight.dtype == torch.float32
        self.zero = _constant(0, self.weight.device)
        self.floor = _constant(self.root * math.sqrt(self.epsilon), self.weight.device)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Of [rows, width]; and the rows' lengths, if they were found on the way."""
        if not self.is_spelt_out:
            return nn.functional.rms_norm(
                inputs, self.weight.shape, self.weight, self.epsilon
            ), None
        lengths = self._lengths(inputs)
        return self.zero.addcmul(inputs / lengths, self.weight, value=self.root), lengths

    def backward(
        self, pool: Pool, inputs: Tensor, lengths: Tensor | None, gradient: Tensor, onto: Tensor
    ) -> Tensor:
        """The gradient of `inputs`, plus `onto`."""
        lengths = self._lengths(inputs) if lengths is None else lengths
        unit, scaled = inputs / lengths, gradient * self.weight
        own = (gradient * unit).sum(0)
        known = pool.gradients.get(self.module)
        pool.gradients[self.module] = (
            own.mul_(self.root) if known is None else known.add_(own, alpha=self.root)
        )
        across = scaled.addcmul(unit, (scaled * unit).sum(1, True), value=-1)
        found = onto.addcdiv(across, lengths, value=self.root)
        return found if found.dtype == inputs.dtype else found.to(inputs.dtype)

    def _lengths(self, inputs: Tensor) -> Tensor:
        return torch.linalg.vector_norm(inputs, 2, 1, True, dtype=torch.float32).hypot_(self.floor)
