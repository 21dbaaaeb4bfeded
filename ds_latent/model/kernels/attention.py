"""Attention over trees, plugged into transformers' attention interface.

The LM sees one flat run of positions. Here alone they are regrouped by tree, which is why no code
names an architecture.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ds_latent.model.architecture import window_of

ATTENTION = "ds_latent_trees"
TRUNK = -1
PADDING = -2
# Arguments by which an architecture changes its attention in ways that trees do not follow.
_UNSUPPORTED = ("position_bias", "sinks", "indices", "block_indices")

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""For each attention layer, keys and values of shape [trees, heads, columns, head width].
Spare columns may follow each head's in memory."""


class Grid(NamedTuple):
    """What lies in each cell of [trees, cells]."""

    branch: Tensor
    position: Tensor


class _Plan(NamedTuple):
    """How one kind of layer regroups. A row is one head of one position."""

    query_rows: Tensor
    output_rows: Tensor
    mask: Tensor


@dataclass
class TreeCall:
    """One forward call. It writes only its own cells, so a checkpointed layer can run it again."""

    tree: Tensor
    slot: Tensor
    """Each input's cell in `queries`."""
    column: Tensor
    """Each input's cell in `keys`, and in the cache."""
    queries: Grid
    keys: Grid
    room: int
    """The columns, spare ones included, of a cache that this call outgrows."""
    past: Cache
    present: Cache = field(default_factory=dict)
    plans: dict[tuple[int, int, int | None], _Plan] = field(default_factory=dict)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        if given := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise NotImplementedError(f"its attention takes {given[0]}")
        pairs = zip(self.past.get(layer, (None, None)), (key, value), strict=True)
        keys, values = (_Write.apply(cache, states, self) for cache, states in pairs)
        self.present[layer] = keys, values
        trees, (_, heads, count, width) = len(keys), query.shape
        kind = heads, key.shape[1], _window(layer, options)
        if kind not in self.plans:
            self.plans[kind] = self._plan(*kind, query.dtype)
        plan = self.plans[kind]
        # Heads that share keys become further queries of one head, so no key is repeated.
        queries = _select(query, plan.query_rows).view(trees, key.shape[1], -1, width)
        mixed = _mix(queries, keys, values, plan.mask, options)
        return _select(mixed, plan.output_rows).view(1, count, heads, -1)

    def _plan(self, heads: int, shared: int, window: int | None, dtype: torch.dtype) -> _Plan:
        (trees, slots), repeats = self.queries.branch.shape, heads // shared
        head = torch.arange(heads, device=self.tree.device)
        tree, slot = self.tree[:, None], self.slot[:, None]
        targets = ((tree * heads + head) * slots + slot).flatten()
        sources = torch.arange(len(targets), device=head.device)
        query_rows = sources.new_zeros(trees * heads * slots).index_copy_(0, targets, sources)
        # The kernels store their output with the shared heads innermost.
        output_rows = ((tree * repeats + head % repeats) * slots + slot) * shared + head // repeats
        mask = self._mask(window, dtype).repeat(1, repeats, 1)[:, None]
        return _Plan(query_rows, output_rows.flatten(), mask)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        seen, then = (cells[:, None, :] for cells in self.keys)
        seer, now = (cells[:, :, None] for cells in self.queries)
        visible = ((seen == TRUNK) | (seen == seer)) & (then <= now) & (seer != PADDING)
        if window:
            visible &= then > now - window
        # No row may be empty, and none may see a cell that a later call fills.
        visible[:, :, 0] |= self.queries.branch == PADDING
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _window(layer: Any, options: dict[str, Any]) -> int | None:
    """Some architectures put it in their mask alone."""
    if "sliding_window" in options or not hasattr(layer, "config"):
        return options.get("sliding_window")
    return window_of(layer.config, getattr(layer, "layer_idx", 0))


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    """Softmax attention on [trees, shared heads, rows, head width]."""
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    cap, sinks = options.get("softcap"), options.get("s_aux")
    if cap is None and sinks is None:
        # A processor takes longer in bf16, and up to five times as long for the backward pass.
        dtype = torch.float32 if queries.is_cpu else queries.dtype
        query, key, value, bias = (tensor.to(dtype) for tensor in (queries, keys, values, mask))
        with _without_cudnn():
            mixed = nn.functional.scaled_dot_product_attention(
                query, key, value, bias, dropout, scale=scale
            )
        return mixed.to(queries.dtype)
    # No fused kernel caps its scores or has sinks.
    scores = (queries @ keys.mT).float() * (scale or queries.shape[3] ** -0.5)
    scores = ((scores / cap).tanh() * cap if cap else scores) + mask
    if sinks is not None:
        # A head's sink is one more score, whose share of the attention goes nowhere.
        trees, shared, rows, _ = scores.shape
        column = sinks.float().repeat_interleave(shared * rows // len(sinks))
        scores = torch.cat([scores, column.view(shared, rows, 1).expand(trees, -1, -1, -1)], 3)
    shares = scores.softmax(3)[..., : keys.shape[2]].to(values.dtype)
    return nn.functional.dropout(shares, dropout) @ values


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN plans for 25 ms at each new shape, and most of ours are new. With a mask it can also
    give NaN gradients (pytorch issue 196678). The user's choice among the other kernels stays."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _select(states: Tensor, rows: Tensor) -> Tensor:
    return states.transpose(1, 2).reshape(-1, states.shape[3]).index_select(0, rows)


class _Write(torch.autograd.Function):
    """Fill empty cells in place, so that a loop keeps one cache and not a copy for each call.

    Earlier calls mask these cells, so their backward passes are right in spite of the change,
    which `.data` hides from autograd.
    """

    @staticmethod
    def forward(ctx: Any, cache: Tensor | None, states: Tensor, call: TreeCall) -> Tensor:
        (trees, end), (_, heads, _, width) = call.keys.branch.shape, states.shape
        ctx.cells = call.tree, slice(None), call.column
        ctx.columns = 0 if cache is None else cache.shape[2]
        if cache is None or cache.stride(1) < end * width:
            old, cache = cache, states.new_zeros(trees, heads, call.room, width)
            if old is not None:
                cache[:, :, : ctx.columns] = old
        # Autograd never sees the spare columns, and so fills no gradient for them.
        cache = cache.data.as_strided((trees, heads, end, width), cache.stride())
        cache[ctx.cells] = states[0].transpose(0, 1)
        return cache.data

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        earlier = gradients[0][:, :, : ctx.columns] if ctx.columns else None
        return earlier, gradients[0][ctx.cells].transpose(0, 1)[None], None


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_call: TreeCall | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_call is None:
        return AttentionInterface()["sdpa"](layer, query, key, value, attention_mask, **options)
    # The cache's mask is a placeholder of one cell.
    if attention_mask is not None and attention_mask.numel() > 1:
        raise NotImplementedError("its layers compute attention masks of their own")
    return tree_call.attend(layer, query, key, value, **options), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
