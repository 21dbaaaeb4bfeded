"""Read DeepSpeed's checkpoint files of any stage and world size, without running their code.

A piece map, written beside them, says where each slice of each weight lies. That is all it takes
to put weights and AdamW's moments together again, or to deal them out to another layout.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_latent.model.io.saving import Deferred
from ds_latent.model.io.torch_files import load_tensors

TAG = "zero"
_PIECE_MAP = "pieces.json"


class Piece(NamedTuple):
    """`length` elements of a flattened weight from `start`, at `offset` in an optimizer tensor."""

    weight: str
    start: int
    length: int
    tensor: int
    offset: int


def write_piece_map(
    folder: Path, stage: int, shapes: Mapping[str, Sequence[int]], ranks: list[list[Piece]]
) -> None:
    # At stage 0 every rank has everything, and only rank 0 writes.
    content = {"stage": stage, "shapes": shapes, "ranks": ranks if stage else ranks[:1]}
    (folder / _PIECE_MAP).write_text(json.dumps(content))


class Shards:
    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / _PIECE_MAP).read_bytes())
        self._shapes: dict[str, list[int]] = content["shapes"]
        self._slices: dict[str, list[tuple[int, list[Tensor]]]] = {w: [] for w in self._shapes}
        self.adam_steps = 0.0
        model = load_tensors(_only(folder, "*_0_mp_rank_00_model_states.pt", "*model_states.pt"))
        self._buffers = {name: model["module"][name] for name in model["buffer_names"]}
        for rank, pieces in enumerate(content["ranks"]):
            masters, adam = self._optimizer_of(folder, content["stage"], rank, model)
            for piece in map(Piece._make, pieces):
                tensors = [masters[piece.tensor]]
                # AdamW has no state before its first update.
                if state := adam["state"].get(piece.tensor):
                    self.adam_steps = float(state["step"])
                    tensors += [state["exp_avg"], state["exp_avg_sq"]]
                views = [t.detach().view(-1).narrow(0, piece.offset, piece.length) for t in tensors]
                self._slices[piece.weight].append((piece.start, views))

    def parts(self) -> set[str]:
        return {name.partition(".")[0] for name in self._shapes}

    def weights(self, part: str) -> dict[str, Tensor | Deferred]:
        """One part's weights and its buffers. A tied weight has its first name only."""
        found: dict[str, Tensor | Deferred] = dict(self._buffers)
        for name, shape in self._shapes.items():
            found[name] = Deferred(shape, partial(self._whole, name))
        prefix = f"{part}."
        return {k.removeprefix(prefix): w for k, w in found.items() if k.startswith(prefix)}

    def fill(self, piece: Piece, *targets: Tensor) -> None:
        """Copy a piece's master weights and, given more targets, its two moments."""
        for start, views in self._slices[piece.weight]:
            low = max(start, piece.start)
            length = min(start + len(views[0]), piece.start + piece.length) - low
            for target, view in zip(targets, views if length > 0 else [], strict=False):
                place = target.view(-1).narrow(0, piece.offset + low - piece.start, length)
                place.copy_(view.narrow(0, low - start, length))

    def _whole(self, name: str) -> Tensor:
        weight = torch.empty(self._shapes[name])
        self.fill(Piece(name, 0, weight.numel(), 0, 0), weight)
        return weight

    def _optimizer_of(
        self, folder: Path, stage: int, rank: int, model: dict[str, Any]
    ) -> tuple[list[Tensor], dict[str, Any]]:
        if stage == 0:
            saved = model["optimizer"]
            if "fp32_groups" in saved:
                return saved["fp32_groups"][0], saved["optimizer_state_dict"]
            return [model["module"][name] for name in self._shapes], saved
        file = _only(folder, f"*_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        saved = load_tensors(file)["optimizer_state_dict"]
        if stage == 3:
            return saved["fp32_flat_groups"], saved["optimizer_state_dict"]
        return saved["single_partition_of_fp32_groups"], saved["base_optimizer_state"]


def _only(folder: Path, *patterns: str) -> Path:
    return next(file for pattern in patterns for file in (folder / TAG).glob(pattern))
