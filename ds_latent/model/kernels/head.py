"""The output head: logits in fp32, and some tokens' scores without holding all the logits.

GPT-2's logits lie near -100, where bf16 has steps of 0.5: a factor of 1.6 in probability. addmm
adds in fp32 before it rounds, so we have it subtract a value near the logit, and add that back.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_latent.model.kernels.indices import send
from ds_latent.model.kernels.linear import open_pool, tuned_forward
from ds_latent.model.kernels.product import product, summed_outer

# Logits in a block of the vocabulary: what stays in a core's cache, and what fills a GPU.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**26
_KEPT = 2**26
"""So many logits wait for the backward pass, which computes the others again."""
_ALIGNED = 128
"""cuBLAS has only slow kernels for a product of an odd width."""


class Picks(NamedTuple):
    """Which log-probabilities are wanted. The tensors are [picks], on the host."""

    rows: Tensor
    tokens: Tensor
    temperature: float
    cap: float | None
    """The logits' soft cap."""


class Top(NamedTuple):
    """So many of each row's largest logits are wanted, and their tokens."""

    size: int
    cap: float | None


def tune_head(head: nn.Module) -> None:
    """It then takes `wanted`, too. Its own call is what gathers a sharded weight."""
    head.forward = partial(_forward, head)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def _forward(layer: Any, inputs: Tensor, wanted: Picks | Top | None = None) -> Any:
    if wanted:
        weight, pool = open_pool(layer) or (layer.weight, None)
        if isinstance(wanted, Top):
            return _Largest.apply(inputs, weight, layer.bias, layer, pool, wanted)
        kept = _KEPT if torch.is_grad_enabled() else 0
        return _Picked.apply(inputs, weight, layer.bias, layer, pool, wanted, kept)
    if torch.is_grad_enabled():
        return _unrounded(tuned_forward(layer, inputs), inputs, layer.weight, layer.bias)
    parts = []
    for start, end in pairwise(_edges(inputs, len(layer.weight), len(layer.weight))):
        weight, bias = (
            layer.weight[start:end],
            None if layer.bias is None else layer.bias[start:end],
        )
        parts.append(_unrounded(product(inputs, weight, bias), inputs, weight, bias))
    return torch.cat(parts, -1) if parts[1:] else parts[0]


def _unrounded(logits: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if logits.dtype == torch.float32:
        return logits
    with torch.no_grad():
        # What the first product lost. It costs less than a copy of the weight in fp32.
        lost = torch.addmm(logits.flatten(0, -2), inputs.flatten(0, -2), weight.T, beta=-1)
        if bias is not None:
            lost += bias
    return logits.float().add_(lost.view_as(logits))


def _edges(inputs: Tensor, vocabulary: int, width: int) -> list[int]:
    """Of blocks of the vocabulary. On a GPU, its odd end is a block of its own."""
    odd_end = vocabulary if inputs.is_cpu else vocabulary - vocabulary % _ALIGNED
    return sorted({*range(0, vocabulary, width), odd_end, vocabulary})


def _weight_gradient(ctx: Any) -> Tensor | None:
    """What a backward pass adds to: its pool's, or a new one that it must return."""
    layer, pool = ctx.layer, ctx.pool
    if not ctx.needs_input_grad[1]:
        return None
    gradients = pool.gradients if pool else {}
    if layer not in gradients:
        gradients[layer] = torch.zeros_like(layer.weight)
    return gradients[layer]


class _Largest(torch.autograd.Function):
    """[rows, count] twice, some rows at a time. The backward pass reads only those tokens."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        *_, layer, pool, top = arguments
        count = min(top.size, len(layer.weight))
        parts = inputs.split(max(_KEPT // len(layer.weight), 1))
        found = (_forward(layer, part).topk(count) for part in parts)
        scores, tokens = map(torch.cat, zip(*found, strict=True))
        scores = capped(scores, top.cap)
        ctx.layer, ctx.pool, ctx.cap = layer, pool, top.cap
        ctx.save_for_backward(inputs, scores, tokens)
        return scores, tokens

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, scores, tokens), given, layer = ctx.saved_tensors, gradients[0], ctx.layer
        if ctx.cap:
            given = given * (1 - (scores / ctx.cap).square())
        given, flat = given.to(inputs.dtype), tokens.flatten()
        of_inputs = (given[:, None] @ nn.functional.embedding(tokens, layer.weight)).squeeze(1)
        if (of_weight := _weight_gradient(ctx)) is not None:
            of_weight.index_add_(0, flat, (given[:, :, None] * inputs[:, None]).flatten(0, 1))
        of_bias = None
        if ctx.needs_input_grad[2]:
            of_bias = torch.zeros_like(layer.bias).index_add_(0, flat, given.flatten())
        return of_inputs, None if ctx.pool else of_weight, of_bias, None, None, None


class _Block(NamedTuple):
    tokens: slice
    picks: Tensor
    """The numbers of those that lie in it."""
    cells: Tensor
    """Where they lie in its flattened logits."""


def _blocks(picks: Picks, inputs: Tensor, vocabulary: int) -> Iterator[_Block]:
    room = (_CPU_BLOCK if inputs.is_cpu else _GPU_BLOCK) // max(len(inputs), 1)
    width = max(room - room % _ALIGNED, _ALIGNED)
    edges = torch.tensor(_edges(inputs, vocabulary, width))
    block = torch.bucketize(picks.tokens, edges, right=True) - 1
    cells = picks.rows * edges.diff()[block] + picks.tokens - edges[block]
    order, counts = block.argsort(stable=True), block.bincount(minlength=len(edges) - 1).tolist()
    found = send(torch.stack([order, cells[order]]), inputs.device).split(counts, 1)
    for start, end, own in zip(edges.tolist(), edges[1:].tolist(), found, strict=False):
        yield _Block(slice(start, end), *own)


def _shifts(layer: Any, inputs: Tensor, picks: Picks) -> Tensor | None:
    """[rows, 1]: a picked token's logit, near which the logits that matter lie. None in fp32."""
    if inputs.dtype == torch.float32:
        return None
    tokens = picks.tokens.new_zeros(len(inputs))
    tokens = send(tokens.scatter_reduce_(0, picks.rows, picks.tokens, "amax"), inputs.device)
    logits = torch.linalg.vecdot(inputs.float(), layer.weight.index_select(0, tokens).float())
    return logits.to(inputs.dtype)[:, None]


def _logits(layer: Any, inputs: Tensor, shifts: Tensor | None, picks: Picks, span: slice) -> Tensor:
    if shifts is None:
        logits = product(inputs, layer.weight[span])
    else:
        logits = torch.addmm(shifts, inputs, layer.weight[span].T, beta=-1).float().add_(shifts)
    if layer.bias is not None:
        logits += layer.bias[span]
    logits = capped(logits, picks.cap)
    return logits if picks.temperature == 1 else logits.div_(picks.temperature)


class _Picked(torch.autograd.Function):
    """[picks], a block of the vocabulary at a time. Each block of the weight is read once."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *arguments: Any) -> Tensor:
        *_, layer, pool, picks, room = arguments
        blocks = list(_blocks(picks, inputs, len(layer.weight)))
        shifts, rows = _shifts(layer, inputs, picks), send(picks.rows, inputs.device)
        picked, totals, kept = inputs.new_empty(len(rows), dtype=torch.float32), None, []
        for block in blocks:
            logits = _logits(layer, inputs, shifts, picks, block.tokens)
            if len(block.picks):
                picked[block.picks] = logits.take(block.cells)
            # In fp64, or each block would round a total near -100 again.
            total = logits.logsumexp(1).double()
            totals = total if totals is None else totals.logaddexp(total)
            if (room := room - logits.numel()) >= 0:
                kept.append(logits)
        assert totals is not None
        totals = totals.float()
        ctx.layer, ctx.pool, ctx.picks, ctx.blocks = layer, pool, picks, blocks
        ctx.save_for_backward(inputs, shifts, rows, totals, *kept)
        return picked - totals[rows]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, shifts, rows, totals, *kept), (given,) = ctx.saved_tensors, gradients
        layer, picks = ctx.layer, ctx.picks
        of_weight = _weight_gradient(ctx)
        of_bias = torch.empty_like(layer.bias) if ctx.needs_input_grad[2] else None
        of_inputs = torch.zeros_like(inputs, dtype=torch.float32)
        given = given / picks.temperature
        of_totals = -torch.zeros_like(totals).index_add_(0, rows, given)[:, None]
        for number, (span, own, cells) in enumerate(ctx.blocks):
            logits = (
                kept[number] if number < len(kept) else _logits(layer, inputs, shifts, picks, span)
            )
            of_logits = (logits - totals[:, None]).exp_().mul_(of_totals)
            if len(own):
                of_logits.view(-1).index_add_(0, cells, given[own])
            if picks.cap:
                of_logits *= 1 - (logits * (picks.temperature / picks.cap)).square()
            if of_bias is not None:
                of_bias[span] = of_logits.sum(0)
            of_logits = of_logits.to(inputs.dtype)
            of_inputs += product(of_logits, layer.weight[span].T)
            if of_weight is not None:
                summed_outer(of_logits, inputs, of_weight[span])
        of_weight = None if ctx.pool else of_weight
        return of_inputs.to(inputs.dtype), of_weight, of_bias, None, None, None, None
