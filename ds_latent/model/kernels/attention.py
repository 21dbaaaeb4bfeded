"""Attention over trees, plugged into transformers' attention interface.

The LM sees one flat run of positions. Here alone they are regrouped by tree, which is why any
architecture runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ds_latent.model.architecture import window_of
from ds_latent.model.kernels.head import capped
from ds_latent.model.kernels.indices import send_together

ATTENTION = "ds_latent_trees"
TRUNK = -1
PADDING = -2
# Arguments by which an architecture changes its attention in ways that trees do not follow.
_UNSUPPORTED = ("position_bias", "sinks", "indices", "block_indices")


class Cached(NamedTuple):
    """What one attention layer remembers."""

    entries: Tensor
    """[trees, room, features]: each position's keys, then its values. Autograd never sees it."""
    keys: Tensor | None = None
    """[trees, shared heads, columns, head width]: a view of it, for gradients to flow through."""
    values: Tensor | None = None


Cache = dict[nn.Module, Cached]


class Grid(NamedTuple):
    """What lies in each cell of [trees, cells]."""

    branch: Tensor
    position: Tensor


class _Plan(NamedTuple):
    """How one kind of layer regroups. Heads that share keys become further queries of one head,
    so no key is repeated."""

    sources: Tensor
    heads: Tensor
    """They broadcast to [trees, repeats * slots, shared heads]: each query's input and head."""
    repeats: int
    output_rows: Tensor
    """For each head of each input: its row of the kernel's output."""
    mask: Tensor


@dataclass
class TreeCall:
    """One forward call. It writes only its own cells, so a checkpointed layer can run it again."""

    tree: Tensor
    slot: Tensor
    """Each input's cell in `queries`."""
    column: Tensor
    """Each input's cell in `keys`, and in the cache."""
    source: Tensor
    """[trees, slots, 1]: the input in each cell of `queries`, or any where there is none."""
    queries: Grid
    keys: Grid
    """Padded, since a GPU copies a mask in every layer unless its rows are aligned."""
    columns: int
    room: int
    """The columns, spare ones included, of a cache that this call outgrows."""
    past: Cache
    present: Cache = field(default_factory=dict)
    plans: dict[tuple[int, int, int | None], _Plan] = field(default_factory=dict)
    rotation: tuple[Tensor, Tensor] | None = None
    """What `llama.py` makes of the rotary embedding, once for all layers."""

    def attend(
        self, layer: nn.Module, query: Tensor, entries: Tensor, shared: int, options: dict[str, Any]
    ) -> Tensor:
        """[inputs, heads * value width], from `query` [inputs, heads, head width] and `entries`
        [inputs, features], which hold the keys and values of the `shared` heads."""
        count, heads, _ = query.shape
        kind = heads, shared, _window(layer, options)
        if kind not in self.plans:
            self.plans[kind] = self._plan(*kind, torch.float32 if query.is_cpu else query.dtype)
        plan, past = self.plans[kind], self.past.get(layer)
        store = self._write(past, entries)
        if torch.is_grad_enabled():
            earlier = past[1:] if past else (None, None)
            queries, keys, values = _Spread.apply(query, entries, *earlier, self, store, plan)
        else:
            queries, keys, values = self.spread(query, store, plan)
        self.present[layer] = Cached(store, keys, values)
        # The kernels store their output with the shared heads innermost.
        mixed = _mix(queries, keys, values, plan.mask, options).transpose(1, 2)
        return mixed.reshape(-1, mixed.shape[3]).index_select(0, plan.output_rows).view(count, -1)

    def spread(self, query: Tensor, store: Tensor, plan: _Plan) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [trees, shared heads, rows, head width]."""
        (trees, room, features), shared, width = store.shape, plan.heads.shape[1], query.shape[2]
        shape, other = (trees, shared, self.columns), features // shared - width
        # Earlier calls mask the cells that later ones fill, so their backward passes are right in
        # spite of the change, which `.data` hides from autograd.
        view, start = store.data.as_strided, shared * width
        keys = view((*shape, width), (room * features, width, features, 1), 0)
        values = view((*shape, other), (room * features, other, features, 1), start)
        return query[plan.sources, plan.heads].transpose(1, 2), keys, values

    def _write(self, past: Cached | None, entries: Tensor) -> Tensor:
        """Fill empty cells in place, so that a loop keeps one cache and not one for each call."""
        if past and past.entries.shape[1] >= self.columns:
            store = past.entries
        else:
            store = entries.new_zeros(self.source.shape[0], self.room, entries.shape[1])
            if past:
                store[:, : past.entries.shape[1]] = past.entries
        return store.index_put_((self.tree, self.column), entries.detach())

    def _plan(self, heads: int, shared: int, window: int | None, dtype: torch.dtype) -> _Plan:
        slots, repeats = self.source.shape[1], heads // shared
        numbers = np.arange(heads)
        offsets = numbers % repeats * slots * shared + numbers // repeats
        in_rows = numbers.repeat(slots).reshape(shared, -1).T
        head, offset = send_together([in_rows, offsets], self.tree.device)
        cell = self.slot.add(self.tree, alpha=repeats * slots)
        rows = offset.add(cell[:, None], alpha=shared).flatten()
        mask = self._mask(window, repeats, dtype)
        return _Plan(self.source.repeat(1, repeats, 1), head, repeats, rows, mask)

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        seen, then = (cells[:, None, None, :] for cells in self.keys)
        seer, now = (cells[:, None, :, None] for cells in self.queries)
        visible = ((seen == TRUNK) | (seen == seer)) & (then <= now)
        if window:
            visible &= then > now - window
        trees, _, slots, width = visible.shape
        mask = visible.new_full((trees, repeats, slots, width), -torch.inf, dtype=dtype)
        return mask.masked_fill_(visible, 0).view(trees, 1, -1, width)[..., : self.columns]


class _Spread(torch.autograd.Function):
    """A call's keys and values are the previous call's, and its own entries."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, _: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        earlier, _, call, store, plan = arguments
        ctx.cells = call.tree, call.slot, call.column
        ctx.repeats, ctx.earlier = plan.repeats, 0 if earlier is None else earlier.shape[2]
        return call.spread(query, store, plan)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (queries, *cached), (tree, slot, column) = gradients, ctx.cells
        query = queries.unflatten(2, (ctx.repeats, -1))[tree, :, :, slot].flatten(1, 2)
        entries = torch.cat([part[tree, :, column].flatten(1) for part in cached], 1)
        earlier = (part[:, :, : ctx.earlier] if ctx.earlier else None for part in cached)
        return query, entries, *earlier, None, None, None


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
        attend = nn.functional.scaled_dot_product_attention
        if not queries.is_cpu:
            with _without_cudnn():
                return attend(queries, keys, values, mask, dropout, scale=scale)
        if queries.dtype == mask.dtype:
            return attend(queries, keys, values, mask, dropout, scale=scale)
        # A processor takes longer in bf16, and up to five times as long for the backward pass.
        return _mix(queries.float(), keys.float(), values.float(), mask, options).to(queries.dtype)
    # No fused kernel caps its scores or has sinks.
    scores = (queries @ keys.mT).float() * (scale or queries.shape[3] ** -0.5)
    scores = capped(scores, cap) + mask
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
    if given := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise NotImplementedError(f"its attention takes {given[0]}")
    _, heads, count, _ = query.shape
    # Each is [1, heads, inputs, head width].
    entries = torch.cat([part.transpose(1, 2).reshape(count, -1) for part in (key, value)], 1)
    mixed = tree_call.attend(
        layer, query.squeeze(0).transpose(0, 1), entries, key.shape[1], options
    )
    return mixed.view(1, count, heads, -1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
