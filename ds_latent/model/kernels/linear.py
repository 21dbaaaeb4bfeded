"""Linear layers for a loop that makes many calls of few rows: the same function, for less work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_latent.model.kernels.product import product

Calls = list[tuple[Tensor, Tensor]]
"""Each call's inputs, and the gradient of its outputs."""
Pool = tuple[Tensor, Calls]

_pools: ContextVar[dict[nn.Module, Pool] | None] = ContextVar("pools", default=None)


def tune_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


def keep_logits_in_fp32(head: nn.Module) -> None:
    """GPT-2's logits lie near -100, where bf16 has steps of 0.5: a factor of 1.6 in probability."""
    head.forward = partial(_fp32_forward, head)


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


def open_pool(layer: Any) -> Pool | None:
    """The layer's pool, if it gets one. The sooner it is opened, the later its backward runs."""
    pools = _pools.get()
    if pools is None or not torch.is_grad_enabled() or not layer.weight.requires_grad:
        return None
    if layer not in pools:
        calls: Calls = []
        pools[layer] = _Pool.apply(layer.weight, layer.bias, layer, calls), calls
    return pools[layer]


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return product(inputs, _matrix(layer), layer.bias)
    if pool := open_pool(layer):
        return _Call.apply(inputs, *pool, layer)
    return type(layer).forward(layer, inputs)


def _fp32_forward(layer: Any, inputs: Tensor) -> Tensor:
    rounded = _forward(layer, inputs)
    if rounded.dtype == torch.float32:
        return rounded
    with torch.no_grad():
        # addmm subtracts in fp32 before it rounds, so this is what the first product lost.
        # It costs less than a copy of the weight in fp32.
        lost = torch.addmm(_rows(rounded), _rows(inputs), _matrix(layer).T, beta=-1)
        if layer.bias is not None:
            lost += layer.bias
    return rounded.float().add_(lost.view_as(rounded))


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Pool(torch.autograd.Function):
    """Every call of a layer depends on this node, so its backward comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, _: Tensor | None, layer: Any, calls: Calls) -> Tensor:
        ctx.layer, ctx.calls = layer, calls
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gradients = (
            torch.cat(parts) if len(parts) > 1 else parts[0]
            for parts in zip(*ctx.calls, strict=True)
        )
        ctx.calls.clear()
        weight = inputs.T @ gradients if isinstance(ctx.layer, Conv1D) else gradients.T @ inputs
        return weight, None if ctx.layer.bias is None else gradients.sum(0), None, None


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, calls: Calls, layer: Any) -> Tensor:
        ctx.layer, ctx.calls = layer, calls
        ctx.save_for_backward(inputs)
        return product(inputs, _matrix(layer), layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.calls.append((_rows(ctx.saved_tensors[0]), _rows(gradients[0])))
        return product(gradients[0], _matrix(ctx.layer).T, None), None, None, None
