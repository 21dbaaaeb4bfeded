"""A linear layer's products, outside autograd. On a processor, large ones go to oneDNN.

torch gives fp32 to MKL, which is half as fast on AMD's Zen 5. oneDNN costs 15 microseconds more
a call and half a millisecond for each new shape, which small products do not repay.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_SMALL_WEIGHT, _SMALL_PRODUCT, _FEW_ROWS = 2**16, 2**19, 64


def product(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, with a matrix of [outputs, inputs] in either layout."""
    is_large = matrix.numel() > _SMALL_WEIGHT and inputs.numel() * matrix.shape[0] > _SMALL_PRODUCT
    if is_large and _suits_onednn(matrix):
        return _onednn(inputs.reshape(-1, inputs.shape[-1]), matrix, bias).view(
            *inputs.shape[:-1], len(matrix)
        )
    return nn.functional.linear(inputs, matrix, bias)


def products_for(weight: Tensor) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """`linear` and `mm` for rows and weights of this kind, with no choice left for each call."""
    if weight.numel() > _SMALL_WEIGHT and _suits_onednn(weight):
        return product, lambda rows, matrix: product(rows, matrix.T)
    return nn.functional.linear, torch.mm


def summed_outer(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left.T @ right`, which is a weight's gradient; added to `onto` in place, if it is given."""
    is_large = left.shape[0] > _FEW_ROWS and left.shape[1] * right.shape[1] > _SMALL_WEIGHT
    if is_large and _suits_onednn(left):
        found = _onednn(left.T, right.contiguous().T, None)
        return found if onto is None else onto.add_(found)
    return left.T @ right if onto is None else onto.addmm_(left.T, right)


def _suits_onednn(tensor: Tensor) -> bool:
    return _HAS_ONEDNN and tensor.is_cpu and tensor.dtype == torch.float32


def _onednn(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, matrix, bias, "none", [], "")
