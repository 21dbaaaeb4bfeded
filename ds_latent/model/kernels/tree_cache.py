"""Run any Hugging Face causal LM on trees: a prompt is a trunk, and its rollouts are branches.

The model sees one flat run of positions with no padding, so its linear layers compute each prompt
once and nothing for a finished row.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.model.kernels.attention import PADDING, TRUNK, Cache, Grid, TreeCall
from ds_latent.model.kernels.indices import integers, send, spans, take

MOST_BRANCHES = 16
"""Attention costs the square of a tree's size, so a larger group gets more trees."""
_SPARE_CALLS = 8
_MOST_SLOTS_SPARED = 8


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
        self._lm = lm
        self._trees = torch.arange(trees)
        self._keys = _empty_grid(trees)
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
        call = self._admit(places, inputs.device)
        output = self._lm.base_model(
            inputs_embeds=inputs[None].to(self._lm.dtype),
            position_ids=send(places.position, inputs.device)[None],
            # transformers passes a 4-D mask on untouched, instead of building its own.
            attention_mask=inputs.new_zeros(1, 1, 1, 1),
            use_cache=False,
            output_hidden_states=every_layer,
            tree_call=call,
        )
        self._cache = dict(call.present)
        earlier = output.hidden_states[:-1] if every_layer else ()
        return [hidden[0] for hidden in (*earlier, output.last_hidden_state)]

    def prune(self, live_trees: Tensor) -> None:
        """Forget the other trees, once they are so many that the copy pays."""
        live = live_trees.unique()
        if 2 * len(live) > len(self._trees):
            return
        kept = torch.searchsorted(self._trees, live)
        self._trees, self._keys = live, Grid(*(cells[kept] for cells in self._keys))
        for layer, (keys, values) in self._cache.items():
            self._cache[layer] = take(keys, kept), take(values, kept)

    def _admit(self, places: Places, device: torch.device) -> TreeCall:
        """Give each input the next free column of its tree."""
        tree = torch.searchsorted(self._trees, places.tree)
        counts = torch.bincount(tree, minlength=len(self._trees))
        slot = torch.empty_like(tree).index_copy(0, tree.argsort(stable=True), spans(counts)[1])
        column = (self._keys.branch != PADDING).sum(1)[tree] + slot
        queries = _placed(_empty_grid(len(self._trees)), tree, slot, places)
        self._keys = _placed(self._keys, tree, column, places)
        end, slots = self._keys.branch.shape[1], queries.branch.shape[1]
        self._fewest_slots = min(self._fewest_slots, slots)
        if end > self._room:
            # The first call may be the only one. After it, leave room for some more.
            spare = max(end // 4, _SPARE_CALLS * self._fewest_slots)
            self._room = end + spare if self._room else end
        tree, slot, column = send(torch.stack([tree, slot, column]), device)
        queries, keys = (Grid(*send(torch.stack(grid), device)) for grid in (queries, self._keys))
        return TreeCall(tree, slot, column, queries, keys, self._room, self._cache)


def _empty_grid(trees: int) -> Grid:
    return Grid(*torch.zeros(2, trees, 0, dtype=torch.long))


def _placed(grid: Grid, tree: Tensor, cell: Tensor, places: Places) -> Grid:
    """A copy with the places in those cells, as much wider as they need."""
    more = max(0, int(cell.max()) + 1 - grid.branch.shape[1])
    branch, position = (nn.functional.pad(cells, (0, more), value=PADDING) for cells in grid)
    branch[tree, cell], position[tree, cell] = places.branch, places.position
    return Grid(branch, position)
