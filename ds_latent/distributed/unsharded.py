"""The optimizer step at ZeRO stage 0, in place of DeepSpeed's.

That one takes several operators for each weight. In bf16 it also waits for the device at each, and
holds all gradients in fp32 at once: 20 bytes a parameter in all, where this holds 16.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_COPIED_AT_ONCE = 2**26


class UnshardedStep:
    def __init__(self, weights: Sequence[Tensor], adam: Any, max_norm: float) -> None:
        """`adam` updates `weights` themselves, or their fp32 copies."""
        self._weights, self._adam, self._max_norm = weights, adam, max_norm
        self.norm = math.nan
        """Of the last gradient. If it is not finite, nothing was changed."""
        self._parts: list[list[tuple[Tensor, Tensor]]] = [[]]
        copied = 0
        for weight, master in zip(weights, adam.param_groups[0]["params"], strict=True):
            if master is not weight:
                if copied and copied + weight.numel() > _COPIED_AT_ONCE:
                    self._parts.append([])
                    copied = 0
                copied += weight.numel()
                self._parts[-1].append((weight, master))

    @torch.no_grad()
    def __call__(self) -> None:
        gradients: Any = [weight.grad for weight in self._weights]
        norm = torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).norm()
        self.norm = float(norm)
        if not math.isfinite(self.norm):
            return
        # Fused AdamW divides the gradients by it as it reads them.
        self._adam.grad_scale = ((norm + 1e-6) / self._max_norm).clamp(min=1)
        for part in self._parts:
            for weight, master in part:
                master.grad = weight.grad.float()  # type: ignore[union-attr]
            # It passes over those without a gradient.
            type(self._adam).step(self._adam)
            for weight, master in part:
                weight.copy_(master)
                master.grad = None
