"""Run any Hugging Face causal LM on trees: a prompt is a trunk, and its rollouts are branches.

The model sees one flat run of positions with no padding, so its linear layers compute each prompt
once and nothing for a finished row. Only attention regroups positions by tree. It plugs into
transformers' attention interface, which is why no code here names an architecture.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ds_latent.model.indices import integers, send, spans, take

ATTENTION = "ds_latent_trees"
TRUNK = -1
_PADDING = -2
_SPARE_CALLS = 8

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""For each attention layer, keys and values of shape [trees, heads, slots, head width]."""


class Places(NamedTuple):
    """Where each input sits. It sees the earlier positions of its trunk and of its branch."""

    tree: Tensor
    branch: Tensor
    position: Tensor

    @staticmethod
    def join(*parts: "Places") -> "Places":
        return Places(*(torch.cat(columns) for columns in zip(*parts, strict=True)))


def trunks(lengths: Tensor, first_position: int = 0) -> Places:
    tree, offset = spans(lengths)
    return Places(tree, torch.full_like(tree, TRUNK), offset + first_position)


class Forest:
    """A key-value cache of trees that grow by `extend`. Gradients flow through it."""

    def __init__(self, lm: PreTrainedModel, trees: int) -> None:
        self._lm = lm
        self._trees = torch.arange(trees)
        self._branch = self._position = self._trees.new_zeros(trees, 0)
        self._cache: Cache = {}

    def extend(self, inputs: Tensor, places: Places) -> Tensor:
        """The last hidden states of `inputs`, which are [positions, width] in any order."""
        if not len(inputs):
            # Sharded weights need every rank in every call, so an idle rank runs a filler.
            filler = inputs.new_zeros(1, inputs.shape[1])
            return Forest(self._lm, 1).extend(filler, trunks(integers([1])))[:0]
        call = self._admit(places, inputs.device)
        hidden = self._lm.base_model(
            inputs_embeds=inputs[None].to(self._lm.dtype),
            position_ids=send(places.position, inputs.device)[None],
            # transformers passes a 4-D mask on untouched, instead of building its own.
            attention_mask=inputs.new_zeros(1, 1, 1, 1),
            use_cache=False,
            tree_call=call,
        ).last_hidden_state
        self._cache = dict(call.present)
        return hidden[0]

    def prune(self, live_trees: Tensor) -> None:
        """Forget the other trees, once they are so many that the copy pays."""
        live = live_trees.unique()
        if 2 * len(live) > len(self._trees):
            return
        kept = torch.searchsorted(self._trees, live)
        self._trees, self._branch, self._position = live, self._branch[kept], self._position[kept]
        for layer, (keys, values) in self._cache.items():
            self._cache[layer] = take(keys, kept), take(values, kept)

    def _admit(self, places: Places, device: torch.device) -> "_Call":
        """Give each input a cell in a [trees, slots] grid, appended to the grid so far."""
        tree = torch.searchsorted(self._trees, places.tree)
        counts = torch.bincount(tree, minlength=len(self._trees))
        slots = int(counts.max())
        slot = torch.empty_like(tree).index_copy(0, tree.argsort(stable=True), spans(counts)[1])
        cell = tree * slots + slot

        def grid(values: Tensor, padding: int) -> Tensor:
            empty = values.new_full((len(self._trees) * slots,), padding)
            return empty.index_copy(0, cell, values).view(-1, slots)

        branch, position = grid(places.branch, _PADDING), grid(places.position, 0)
        self._branch = torch.cat([self._branch, branch], 1)
        self._position = torch.cat([self._position, position], 1)
        source = grid(torch.arange(len(tree)), 0)
        cell, source, branch, position = (
            send(indices, device) for indices in (cell, source, self._branch, self._position)
        )
        return _Call(cell, source, branch, position, self._cache)


@dataclass
class _Call:
    """One forward call. It never changes `past`, so a checkpointed layer can run it again."""

    cell: Tensor
    source: Tensor
    branch: Tensor
    position: Tensor
    past: Cache
    present: Cache = field(default_factory=dict)
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        key, value = self._remember(layer, self._by_tree(key), self._by_tree(value))
        (trees, slots), heads, shared = self.source.shape, query.shape[1], key.shape[1]
        # Heads that share keys become further queries of one head, so no key is repeated.
        query = self._by_tree(query).reshape(trees, shared, -1, query.shape[-1])
        mask = self._mask(options.get("sliding_window"), heads // shared, query.dtype)
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, options.get("dropout", 0.0), scale=options.get("scaling")
        )
        cells = mixed.reshape(trees, heads, slots, -1).transpose(1, 2).flatten(0, 1)
        return cells.index_select(0, self.cell)[None]

    def _by_tree(self, states: Tensor) -> Tensor:
        cells = states.squeeze(0).transpose(0, 1).index_select(0, self.source.flatten())
        return cells.unflatten(0, self.source.shape).transpose(1, 2)

    def _remember(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self.past:
            old_keys, old_values = self.past[layer]
            key, value = self._append(old_keys, key), self._append(old_values, value)
        self.present[layer] = key, value
        end = self.branch.shape[1]
        return (key, value) if key.shape[2] == end else (key[:, :, :end], value[:, :, :end])

    def _append(self, old: Tensor, new: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return torch.cat([old, new], 2)
        # Decoding writes into spare room, instead of copying the cache at every position.
        end = self.branch.shape[1]
        start = end - new.shape[2]
        if end > old.shape[2]:
            room = end + max(_SPARE_CALLS * new.shape[2], end // 4)
            grown = old.new_empty(*old.shape[:2], room, old.shape[3])
            grown[:, :, :start] = old[:, :, :start]
            old = grown
        old[:, :, start:end] = new
        return old

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        if (window, repeats) not in self.masks:
            slots = self.source.shape[1]
            seen, seer = self.branch[:, None, :], self.branch[:, -slots:, None]
            then, now = self.position[:, None, :], self.position[:, -slots:, None]
            # Padding sees itself, so no row of the mask is empty.
            visible = ((seen == TRUNK) | (seen == seer)) & (then <= now)
            if window:
                visible &= then > now - window
            mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            self.masks[window, repeats] = mask.repeat(1, repeats, 1)[:, None]
        return self.masks[window, repeats]


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_call: _Call | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_call is None:
        return AttentionInterface()["sdpa"](layer, query, key, value, attention_mask, **options)
    return tree_call.attend(layer, query, key, value, **options), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])


@torch.no_grad()
def computes_own_logits(lm: PreTrainedModel) -> bool:
    """Whether two branches of a tree get the logits that the model's own forward gives them."""
    rows = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]], device=lm.device)
    expected = lm(input_ids=rows, use_cache=False).logits[:, -1]
    forest, embed = Forest(lm, 1), lm.get_input_embeddings()
    forest.extend(embed(rows[0, :2]), trunks(integers([2])))
    for position in (2, 3):
        places = Places(*torch.tensor([[0, 0], [0, 1], [position, position]]))
        hidden = forest.extend(embed(rows[:, position]), places)
    error = (lm.get_output_embeddings()(hidden) - expected).abs().max()
    return bool(error <= 1e-3 * expected.abs().max())
