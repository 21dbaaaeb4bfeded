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


class Plan(NamedTuple):
    """How one kind of layer regroups a call's inputs into cells, [trees, shared heads, rows, head
    width]. Heads that share keys become further rows of one head, so no key is repeated."""

    sources: tuple[Tensor, Tensor]
    """They broadcast to [trees, rows, shared heads]: each query cell's input and head."""
    cells: tuple[Tensor, Tensor, Tensor]
    """They broadcast to [inputs, heads]: each one's query cell."""
    columns: tuple[Tensor, slice, Tensor]
    """Each input's key cells."""
    mask: Tensor

    def collect_backward(self, mixed: Tensor, gradient: Tensor) -> Tensor:
        """Of `mixed[self.cells]`. No cell is taken twice, so nothing need be added up."""
        return torch.zeros_like(mixed).index_put_(self.cells, gradient)

    def spread_backward(
        self, earlier: int, queries: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """From the gradients of cells: those of the inputs' queries, keys and values, [inputs,
        heads, head width], and those of the `earlier` columns of keys and values."""
        own = [queries[self.cells], keys[self.columns], values[self.columns]]
        if not earlier:
            return own, [None, None]
        return own, [keys.narrow(2, 0, earlier), values.narrow(2, 0, earlier)]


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
    plans: dict[tuple[int, int, int | None], Plan] = field(default_factory=dict)

    def earlier(self, layer: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        """The previous call's keys and values, to which this one's gradients flow on."""
        return self.past[layer][1:] if layer in self.past else (None, None)

    def spread(
        self, layer: nn.Module, plan: Plan, query: Tensor, entries: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The cells of queries, keys and values, outside autograd. `query` is [inputs, heads, head
        width], and `entries` [inputs, features] hold the keys and then the values."""
        store = self._store(layer, entries).index_put_((self.tree, self.column), entries)
        self.present[layer] = Cached(store)
        (trees, room, features), shared = store.shape, plan.sources[1].shape[1]
        shape, width = (trees, shared, self.columns), query.shape[2]
        other = features // shared - width
        # A loop keeps one cache. Earlier calls mask the cells that later ones fill, so their
        # backward passes are right in spite of the change, which `.data` hides from autograd.
        view = store.data.as_strided
        keys = view((*shape, width), (room * features, width, features, 1), 0)
        values = view((*shape, other), (room * features, other, features, 1), shared * width)
        return query[plan.sources].transpose(1, 2), keys, values

    def mix(self, layer: nn.Module, plan: Plan, cells: Any, options: dict[str, Any]) -> Tensor:
        """Attention's output for each query cell, from what `spread` gave."""
        queries, keys, values = cells
        self.present[layer] = Cached(self.present[layer].entries, keys, values)
        return _mix(queries, keys, values, plan.mask, options)

    def plan(self, heads: int, shared: int, window: int | None, dtype: torch.dtype) -> Plan:
        if (kind := (heads, shared, window)) not in self.plans:
            slots, repeats, numbers = self.source.shape[1], heads // shared, np.arange(heads)
            by_row = numbers.repeat(slots).reshape(shared, -1).T
            by_head = np.stack([numbers // repeats, numbers % repeats * slots])
            head, (sharer, row) = send_together([by_row, by_head], self.tree.device)
            self.plans[kind] = Plan(
                (self.source.repeat(1, repeats, 1), head),
                (self.tree[:, None], sharer, self.slot[:, None] + row),
                (self.tree, slice(None), self.column),
                self._mask(window, repeats, torch.float32 if self.tree.is_cpu else dtype),
            )
        return self.plans[kind]

    def _store(self, layer: nn.Module, entries: Tensor) -> Tensor:
        past = self.past.get(layer)
        if past and past.entries.shape[1] >= self.columns:
            return past.entries
        store = entries.new_zeros(self.source.shape[0], self.room, entries.shape[1])
        if past:
            store[:, : past.entries.shape[1]] = past.entries
        return store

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
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        call, layer, ctx.plan, query, entries, earlier, _ = arguments
        ctx.earlier = 0 if earlier is None else earlier.shape[2]
        return call.spread(layer, ctx.plan, query, entries)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (query, *cached), earlier = ctx.plan.spread_backward(ctx.earlier, *gradients)
        entries = torch.cat([part.flatten(1) for part in cached], 1)
        return None, None, None, query, entries, *earlier


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(mixed)
        return mixed[plan.cells]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.plan.collect_backward(*ctx.saved_tensors, *gradients), None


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
    # Each is [1, heads, inputs, head width].
    call, (_, heads, count, _) = tree_call, query.shape
    plan = call.plan(heads, key.shape[1], _window(layer, options), query.dtype)
    entries = torch.cat([part.transpose(1, 2).reshape(count, -1) for part in (key, value)], 1)
    inputs = layer, plan, query.squeeze(0).transpose(0, 1), entries
    if not torch.is_grad_enabled():
        return call.mix(layer, plan, call.spread(*inputs), options)[plan.cells].unsqueeze(0), None
    cells = _Spread.apply(call, *inputs, *call.earlier(layer))
    return _Collect.apply(call.mix(layer, plan, cells, options), plan).unsqueeze(0), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
