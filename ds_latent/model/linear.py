"""Linear layers for a loop that makes many calls of few rows: the same function, for less work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 192
_CACHED_WEIGHTS = 2**16

Calls = list[tuple[Tensor, Tensor]]
"""Each call's inputs, and the gradient of its outputs."""

_pools: ContextVar[dict[nn.Module, tuple[Tensor, Calls]] | None] = ContextVar("pools", default=None)


def tune_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


@contextmanager
def pooled_gradients() -> Iterator[None]:
    """A layer called in here gets its weight's gradient from one product over all its calls.

    Autograd would write a whole weight's worth for each call, and add them up.
    """
    token = _pools.set({})
    try:
        yield
    finally:
        _pools.reset(token)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _product(inputs, _matrix(layer), layer.bias)
    if (pools := _pools.get()) is None or not layer.weight.requires_grad:
        return type(layer).forward(layer, inputs)
    if layer not in pools:
        calls: Calls = []
        pools[layer] = _Pool.apply(layer.weight, layer.bias, layer, calls), calls
    return _Call.apply(inputs, *pools[layer], layer)


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A processor's BLAS repacks a whole weight for each product, which few rows do not repay.
    In blocks that stay in a core's cache, that costs far less."""
    outputs, width = matrix.shape
    rows = inputs.numel() // width
    size = _BLOCK if outputs >= 4 * _BLOCK else _BLOCK // 2
    count, rest = divmod(outputs, size)
    is_large = matrix.is_cpu and matrix.dtype == torch.float32 and outputs * width > _CACHED_WEIGHTS
    if not is_large or not 0 < 4 * rows <= outputs or count < torch.get_num_threads():
        return nn.functional.linear(inputs, matrix, bias)
    across, along = matrix.stride()
    weights = matrix.as_strided((count, width, size), (size * across, along, across))
    blocks = torch.bmm(inputs.reshape(rows, width).expand(count, -1, -1), weights).transpose(0, 1)
    if rest:
        result = inputs.new_empty(*inputs.shape[:-1], outputs)
        result[..., :-rest].view_as(blocks).copy_(blocks)
        result[..., -rest:] = inputs @ matrix[-rest:].T
    else:
        result = blocks.reshape(*inputs.shape[:-1], outputs)
    return result if bias is None else result.add_(bias)


class _Pool(torch.autograd.Function):
    """Every call of a layer depends on this node, so its backward comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, _: Tensor | None, layer: Any, calls: Calls) -> Tensor:
        ctx.layer, ctx.calls = layer, calls
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs, slopes = (
            torch.cat(parts) if len(parts) > 1 else parts[0]
            for parts in zip(*ctx.calls, strict=True)
        )
        ctx.calls.clear()
        weight = inputs.T @ slopes if isinstance(ctx.layer, Conv1D) else slopes.T @ inputs
        return weight, None if ctx.layer.bias is None else slopes.sum(0), None, None


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, calls: Calls, layer: Any) -> Tensor:
        ctx.layer, ctx.calls = layer, calls
        ctx.save_for_backward(inputs)
        return _product(inputs, _matrix(layer), layer.bias)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        ctx.calls.append((_rows(ctx.saved_tensors[0]), _rows(slopes[0])))
        return _product(slopes[0], _matrix(ctx.layer).T, None), None, None, None
