"""The time inside a step's heavy kernels, without the time that watching them costs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_latent.common.stopwatch import Stopwatch

FEW_ROWS = 32
ONEDNN = "_linear_pointwise"
PRODUCTS = ("mm", "bmm", "addmm", "addmm_", ONEDNN)


class KernelTimes(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.watch = Stopwatch(device)
        self.flops: dict[str, int] = defaultdict(int)

    def __torch_dispatch__(
        self, operation: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = operation.__name__.partition(".")[0]
        if name in PRODUCTS:
            left, right = (args[0], args[1].T) if name == ONEDNN else args[-2:]
            kind = "products_of_few_rows" if left.shape[-2] <= FEW_ROWS else "other_products"
            self.flops[kind] += 2 * left.numel() * right.shape[-1]
        elif "scaled_dot_product" in name:
            kind = "attention"
        elif "adamw" in name:
            kind = "adamw"
        else:
            return operation(*args, **kwargs or {})
        with self.watch.phase(kind):
            return operation(*args, **kwargs or {})

    def report(self) -> dict[str, float]:
        seconds = self.watch.phases
        return {f"{kind}_seconds": spent for kind, spent in seconds.items()} | {
            f"{kind}_gflop_per_second": flops / seconds[kind] / 1e9
            for kind, flops in self.flops.items()
        }
