"""Linear layers for a loop that makes many calls of few rows: the same function, for less work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_latent.model.kernels.product import product


@dataclass
class Pool:
    """What a layer's calls have found of its gradient."""

    calls: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each call's inputs, and the gradient of its outputs."""
    gradient: Tensor | None = None
    """Of the weight, from calls that have added theirs up already."""


_pools: ContextVar[dict[nn.Module, tuple[Tensor, Pool]] | None] = ContextVar("pools", default=None)


def tune_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(tuned_forward, layer)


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


def open_pool(layer: Any) -> tuple[Tensor, Pool] | None:
    """The layer's pool, if it gets one, behind a tensor that stands in for its weight.

    The sooner it is opened, the later its backward runs.
    """
    pools = _pools.get()
    if pools is None or not torch.is_grad_enabled() or not layer.weight.requires_grad:
        return None
    if layer not in pools:
        pool = Pool()
        pools[layer] = _Pool.apply(layer.weight, layer.bias, layer, pool), pool
    return pools[layer]


def tuned_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return product(inputs, _matrix(layer), layer.bias)
    if pool := open_pool(layer):
        return _Call.apply(inputs, *pool, layer)
    return type(layer).forward(layer, inputs)


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Pool(torch.autograd.Function):
    """Every call of a layer depends on this node, so its backward comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, _: Tensor | None, layer: Any, pool: Pool) -> Tensor:
        ctx.layer, ctx.pool = layer, pool
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        calls, weight, bias = ctx.pool.calls, ctx.pool.gradient, None
        ctx.pool.calls, ctx.pool.gradient = [], None
        if calls:
            inputs, gradients = (
                torch.cat(parts) if len(parts) > 1 else parts[0]
                for parts in zip(*calls, strict=True)
            )
            pair = (inputs.T, gradients) if isinstance(ctx.layer, Conv1D) else (gradients.T, inputs)
            weight = torch.mm(*pair) if weight is None else weight.addmm_(*pair)
            bias = None if ctx.layer.bias is None else gradients.sum(0)
        return weight, bias, None, None


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, pool: Pool, layer: Any) -> Tensor:
        ctx.layer, ctx.pool = layer, pool
        ctx.save_for_backward(inputs)
        return product(inputs, _matrix(layer), layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.pool.calls.append((_rows(ctx.saved_tensors[0]), _rows(gradients[0])))
        return product(gradients[0], _matrix(ctx.layer).T, None), None, None, None
