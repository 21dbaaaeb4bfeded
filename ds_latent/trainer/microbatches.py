"""Cut each rank's share of an update into micro-batches that keep the ranks in step."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds_latent.common.balance import Load, cut, rows_by_rank, split
from ds_latent.distributed.world import World
from ds_latent.model.kernels.tree_cache import tree_numbers
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.trajectory import Trajectory

_FILLER_GROUP = -1


@dataclass(frozen=True)
class MicroBatch:
    rows: list[int]
    filler: Trajectory | None
    """A trajectory of no weight. ZeRO needs the same calls on every rank, so a rank adds it if it
    has no rows, or a shorter latent loop than another's."""


def cut_microbatches(
    trajectories: Sequence[Trajectory],
    loads: Sequence[Load],
    ranks: Sequence[int],
    limits: RolloutLimits,
    world: World,
    budget: int,
) -> list[MicroBatch]:
    """This rank's micro-batches. The arguments cover all ranks, so none has to ask the others."""
    shares = rows_by_rank(ranks, world.size)
    held = [_by_tree([loads[row] for row in share]) for share in shares]
    count = max(len(cut(own, budget)) for own in held)
    parts = [
        [[share[i] for i in run] for run in split(own, count)]
        for share, own in zip(shares, held, strict=True)
    ]
    batches = []
    for together in zip(*parts, strict=True):
        depths = [
            max((trajectories[row].n_thoughts for row in rows), default=-1) for rows in together
        ]
        filler = Trajectory(_FILLER_GROUP, [limits.end_latent], max(depths), [limits.end_latent], 0)
        lags = depths[world.rank] < max(depths)
        batches.append(MicroBatch(together[world.rank], filler if lags else None))
    return batches


def _by_tree(loads: Sequence[Load]) -> list[Load]:
    """A large group pays for its prompt once in each of its trees."""
    trees = tree_numbers(load.group for load in loads)
    return [load._replace(group=tree) for load, tree in zip(loads, trees, strict=True)]
