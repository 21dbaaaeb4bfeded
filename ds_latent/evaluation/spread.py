"""A reasoner whose work is dealt out to all ranks, each of which gets all the results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from ds_latent.common import progress
from ds_latent.distributed.world import World
from ds_latent.model.decoding import AnyRank, Request
from ds_latent.model.generation import Generation
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.spec import ModelSpec


class SpreadReasoner(LatentReasoner):
    """Every rank must make the same calls."""

    def __init__(self, reasoner: LatentReasoner, world: World) -> None:
        super().__init__(reasoner.spec, reasoner.policy, reasoner.explainer)
        self.world = world

    def roll_out(
        self,
        requests: Sequence[Request],
        temperature: float | None,
        any_rank: AnyRank = bool,
        spec: ModelSpec | None = None,
        task: progress.Task | None = None,
    ) -> list[Generation]:
        world, trees = self.world, [tree for request in requests for tree in request.trees()]
        own = trees[world.rank :: world.size]
        if task:
            task.total = sum(len(tree.noise_keys) for tree in own)
        said = world.each(partial(super().roll_out, own, temperature, any_rank, spec, task))
        ranks = [iter(found) for found in world.gather(said)]
        shares = (islice(ranks[n % world.size], len(t.noise_keys)) for n, t in enumerate(trees))
        return [generation for share in shares for generation in share]

    def explain(
        self,
        generations: Sequence[Generation],
        any_rank: AnyRank = bool,
        task: progress.Task | None = None,
    ) -> None:
        world = self.world
        own = generations[world.rank :: world.size]
        if task:
            task.total = sum(generation.n_thoughts for generation in own)
        world.each(partial(super().explain, own, any_rank, task))
        for rank, found in enumerate(world.gather([replace(one, trace=None) for one in own])):
            for generation, read in zip(generations[rank :: world.size], found, strict=True):
                vars(generation).update(vars(read), trace=generation.trace)
