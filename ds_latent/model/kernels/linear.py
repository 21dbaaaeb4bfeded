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

from ds_latent.model.kernels.product import product, summed_outer


@dataclass
class Pool:
    """What the calls of some layers have found of their gradients."""

    calls: dict[Any, list[tuple[Tensor, Tensor]]]
    """By layer: each call's inputs, and the gradient of its outputs."""
    gradients: dict[Any, Tensor] = field(default_factory=dict)
    """By layer: of its weight, from calls that have added theirs up already."""


Opened = tuple[Tensor, Pool]
_pools: ContextVar[dict[tuple[nn.Module, ...], Opened] | None] = ContextVar("pools", default=None)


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


def open_pool(*layers: Any) -> Opened | None:
    """These layers' pool, if they get one, behind a tensor that stands in for their weights.

    The sooner it is opened, the later its backward runs.
    """
    pools = _pools.get()
    if pools is None or not torch.is_grad_enabled():
        return None
    if layers not in pools:
        weights = [layer._parameters.get(name) for layer in layers for name in ("weight", "bias")]
        if not all(weight is not None and weight.requires_grad for weight in weights[::2]):
            return None
        pool = Pool({layer: [] for layer in layers})
        pools[layers] = _Pool.apply(pool, *weights), pool
    return pools[layers]


def tuned_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return product(inputs, _matrix(layer), layer.bias)
    if pool := open_pool(layer):
        return _Call.apply(inputs, *pool, layer)
    return type(layer).forward(layer, inputs)


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class _Pool(torch.autograd.Function):
    """Every call of its layers depends on this node, so its backward comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, pool: Pool, *weights: Tensor) -> Tensor:
        ctx.pool, ctx.biases = pool, [bias is not None for bias in weights[1::2]]
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None]
        for (layer, calls), has_bias in zip(ctx.pool.calls.items(), ctx.biases, strict=True):
            weight, bias = ctx.pool.gradients.pop(layer, None), None
            if calls:
                inputs, gradients = map(_joined, zip(*calls, strict=True))
                calls.clear()
                pair = (inputs, gradients) if type(layer) is Conv1D else (gradients, inputs)
                weight = summed_outer(*pair, weight)
                bias = gradients.sum(0) if has_bias else None
            found += weight, bias
        return tuple(found)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, pool: Pool, layer: Any) -> Tensor:
        ctx.layer, ctx.pool = layer, pool
        ctx.save_for_backward(inputs)
        # Autograd forbids changing a view that is made in here, and some architectures do.
        return tuned_forward(layer, inputs).data

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.pool.calls[ctx.layer].append((_rows(ctx.saved_tensors[0]), _rows(gradients[0])))
        return product(gradients[0], _matrix(ctx.layer).T), None, None, None
