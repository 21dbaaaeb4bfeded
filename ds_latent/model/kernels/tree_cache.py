"""Run any Hugging Face causal LM on trees: a prompt is a trunk, and its rollouts are branches.

The model sees one flat run of positions with no padding, so its linear layers compute each prompt
once and nothing for a finished row.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ds_latent.model.kernels.attention import PADDING, TRUNK, Cache, Cached, Grid, TreeCall
from ds_latent.model.kernels.indices import integers, send_together, spans, take
from ds_latent.model.kernels.llama import llama_stack

MOST_BRANCHES = 16
"""Attention costs the square of a tree's size, so a larger group gets more trees."""
_SPARE_CALLS = 8
_MOST_SLOTS_SPARED = 8
_ALIGNED = 16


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


def tree_numbers(groups: Iterable[int]) -> list[int]:
    """Each row's tree, from its group. Trees are numbered as they first appear."""
    seen: Counter[int] = Counter()
    trees: dict[tuple[int, int], int] = {}
    numbers = []
    for group in groups:
        numbers.append(trees.setdefault((group, seen[group] // MOST_BRANCHES), len(trees)))
        seen[group] += 1
    return numbers


class TreeKVCache:
    """A key-value cache of trees that grow by `extend`, whose first call must start them all.

    Gradients flow through it.
    """

    def __init__(self, lm: PreTrainedModel, trees: int) -> None:
        self._lm, self._dtype, self._stack = lm, lm.dtype, llama_stack(lm)
        # The bookkeeping is in NumPy, whose operators cost the host less than torch's.
        self._trees, self._filled = np.arange(trees), np.zeros(trees, np.int64)
        self._keys = np.zeros((2, trees, 0), np.int64)
        """The branch and the position in each column."""
        self._room, self._fewest_slots = 0, _MOST_SLOTS_SPARED
        self._cache: Cache = {}

    @property
    def layers(self) -> int:
        """How many attention layers have keys here."""
        return len(self._cache)

    def extend(self, inputs: Tensor, places: Places) -> Tensor:
        """The last hidden states of `inputs`, which are [positions, width] in any order."""
        return self.states(inputs, places, False)[-1]

    def states(self, inputs: Tensor, places: Places, every_layer: bool) -> list[Tensor]:
        """Like `extend`, in a list: the last alone, or the embeddings' and every layer's."""
        if not len(inputs):
            # Sharded weights need every rank in every call, so an idle rank runs a filler.
            # It is joined to the inputs, since the backward pass must reach their sources too.
            filler = torch.cat([inputs, inputs.new_zeros(1, inputs.shape[1])])
            found = TreeKVCache(self._lm, 1).states(filler, trunks(integers([1])), every_layer)
            return [hidden[:0] for hidden in found]
        call, positions = self._admit(places, inputs.device)
        given = inputs.to(self._dtype), positions, call, every_layer
        states = (self._stack and self._stack.states(*given)) or self._through_modules(*given)
        self._cache = dict(call.present)
        return states

    def prune(self, live_trees: Tensor) -> None:
        """Forget the other trees, once they are so many that the copy pays."""
        live = np.unique(live_trees.numpy())
        if 2 * len(live) > len(self._trees):
            return
        kept = np.searchsorted(self._trees, live)
        self._trees, self._filled, self._keys = live, self._filled[kept], self._keys[:, kept]
        for layer, cached in self._cache.items():
            self._cache[layer] = Cached(take(cached.entries, torch.from_numpy(kept)))

    def _through_modules(
        self, inputs: Tensor, positions: Tensor, call: TreeCall, every_layer: bool
    ) -> list[Tensor]:
        output = self._lm.base_model(
            inputs_embeds=inputs[None],
            position_ids=positions[None],
            # transformers passes a 4-D mask on untouched, instead of building its own.
            attention_mask=inputs.new_zeros(1, 1, 1, 1),
            use_cache=False,
            output_hidden_states=every_layer,
            tree_call=call,
        )
        earlier = output.hidden_states[:-1] if every_layer else ()
        return [hidden.squeeze(0) for hidden in (*earlier, output.last_hidden_state)]

    def _admit(self, places: Places, device: torch.device) -> tuple[TreeCall, Tensor]:
        """Give each input the next free column of its tree. Returns its position, too."""
        named, *place = (part.numpy() for part in places)
        tree, trees = np.searchsorted(self._trees, named), len(self._trees)
        counts, order = np.bincount(tree, minlength=trees), tree.argsort(stable=True)
        slot = np.empty_like(tree)
        slot[order] = np.arange(len(tree)) - (counts.cumsum() - counts)[tree[order]]
        column = self._filled[tree] + slot
        self._filled += counts
        end, slots = int(self._filled.max()), int(counts.max())

        keys = np.full((2, trees, end + -end % _ALIGNED), PADDING)
        keys[:, :, : self._keys.shape[2]] = self._keys[:, :, : keys.shape[2]]
        keys[:, tree, column], self._keys = place, keys
        # No row of a mask may be empty, so a cell without an input looks out from the first key.
        queries, source = keys[:, :, :1].repeat(slots, 2), np.zeros((trees, slots, 1), np.int64)
        queries[:, tree, slot], source[tree, slot, 0] = place, np.arange(len(tree))

        self._fewest_slots = min(self._fewest_slots, slots)
        if end > self._room:
            # The first call may be the only one. After it, leave room for some more.
            spare = max(end // 4, _SPARE_CALLS * self._fewest_slots)
            self._room = end + spare if self._room else end
        sent = send_together(
            [np.stack([tree, slot, column, place[1]]), source, queries, keys], device
        )
        (at, slot_of, column_of, positions), grids = sent[0], (Grid(*sent[2]), Grid(*sent[3]))
        call = TreeCall(at, slot_of, column_of, sent[1], *grids, end, self._room, self._cache)
        return call, positions
