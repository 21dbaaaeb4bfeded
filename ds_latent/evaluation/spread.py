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
    """Every rank must make the same calls. Latents stay where they were drawn, and are explained
    there, unless all ranks need them."""

    def __init__(self, reasoner: LatentReasoner, world: World, needs_latents: bool) -> None:
        super().__init__(reasoner.spec, reasoner.policy, reasoner.explainer)
        self.world, self.needs_latents = world, needs_latents
        self._own: list[Generation] = []
        """Of the last `roll_out`."""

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
        self._own = world.each(partial(super().roll_out, own, temperature, any_rank, spec, task))
        ranks = [iter(found) for found in self._gather(self.needs_latents)]
        shares = (islice(ranks[n % world.size], len(t.noise_keys)) for n, t in enumerate(trees))
        return [generation for share in shares for generation in share]

    def explain(
        self,
        generations: Sequence[Generation],
        any_rank: AnyRank = bool,
        task: progress.Task | None = None,
    ) -> None:
        """`generations` are those of the last `roll_out`."""
        if task:
            task.total = sum(generation.n_thoughts for generation in self._own)
        self.world.each(partial(super().explain, self._own, any_rank, task))
        read = {one.trajectory.noise_key: one for found in self._gather(False) for one in found}
        for generation in generations:
            vars(generation).update(
                vars(read[generation.trajectory.noise_key]), trace=generation.trace
            )

    def _gather(self, with_latents: bool) -> list[list[Generation]]:
        return self.world.gather(
            [one if with_latents else replace(one, trace=None) for one in self._own]
        )
