"""A learning rate of their own for some weights, inside ZeRO's flat partitions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def scale_steps(adam: torch.optim.AdamW, slices: Callable[[], list[Tensor]], factor: float) -> None:
    """AdamW's step is linear in its rate, so scaling it equals a parameter group of that rate.

    A second group would be partitioned apart, and change how a checkpoint's shards lie.
    """
    before: list[Tensor] = []

    def remember(*_: Any) -> None:
        before[:] = [weights.clone() for weights in slices()]

    def scale(*_: Any) -> None:
        for weights, old in zip(slices(), before, strict=True):
            torch.lerp(old, weights, factor, out=weights)
        before.clear()

    adam.register_step_pre_hook(remember)
    adam.register_step_post_hook(scale)
