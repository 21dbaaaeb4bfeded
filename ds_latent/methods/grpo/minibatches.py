"""Cut a step's rollouts into mini-batches, and move each to the rank that updates on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ds_latent.common.balance import Load, balance
from ds_latent.distributed.world import World
from ds_latent.methods.grpo.objective import action_weights
from ds_latent.methods.rollouts.rollout import Rollout, gather_rollouts
from ds_latent.trainer.learner import Learner


@dataclass(frozen=True)
class MiniBatch:
    rollouts: list[Rollout]
    """Those that need a pass, on all ranks. Only this rank's have their tensors."""
    loads: list[Load]
    ranks: list[int]
    weights: list[tuple[float, float]]
    """What one stop or answer action, and one latent, of each weighs in the loss."""


def deal(
    learner: Learner, own: list[Rollout], groups: int
) -> tuple[list[Rollout], list[MiniBatch]]:
    """All ranks' rollouts in batch order, and their mini-batches of whole groups.

    Every rank sees every record and makes the same plan; tensors go only where they are needed.
    """
    rollouts = gather_rollouts(learner.world, own)
    count, size = learner.config.rl.updates_per_step, learner.config.rl.group_size
    cuts = pairwise(n * groups // count * size for n in range(count + 1))
    batches = [_mini_batch(learner, rollouts[start:end]) for start, end in cuts]
    _move(learner.world, own, rollouts, batches)
    return rollouts, batches


def loads(rollouts: Sequence[Rollout]) -> list[Load]:
    return [r.generation.trajectory.load(r.generation.per_thought) for r in rollouts]


def _mini_batch(learner: Learner, rollouts: list[Rollout]) -> MiniBatch:
    """A rollout that would get no gradient counts in the weights, and is then left out."""
    rl, limits = learner.config.rl, learner.spec.limits
    generations = [rollout.generation for rollout in rollouts]
    choices = [g.trajectory.n_decisions(limits) + len(g.tokens) for g in generations]
    token_weights = action_weights(choices, rl.loss_average)
    latent_weights = action_weights([g.n_latents for g in generations], rl.loss_average)
    needs_all, is_mixed = rl.kl_weight or learner.user_terms, rl.latent_gradient == "mixed"
    rows = [
        row
        for row, rollout in enumerate(rollouts)
        if needs_all or rollout.advantage or (is_mixed and rollout.thought_advantage)
    ]
    useful = [rollouts[row] for row in rows]
    ranks = [rollout.rollout_rank for rollout in useful]
    if rl.balance:
        ranks = balance(loads(useful), ranks, learner.world.size)
    weights = [(token_weights[row], latent_weights[row]) for row in rows]
    return MiniBatch(useful, loads(useful), ranks, weights)


def _move(
    world: World, own: list[Rollout], rollouts: list[Rollout], batches: list[MiniBatch]
) -> None:
    """Send each whole record to the rank that updates on it, where it replaces its summary."""
    target = {r.key: rank for b in batches for r, rank in zip(b.rollouts, b.ranks, strict=True)}
    for rollout in (*own, *rollouts):
        rollout.update_rank = target.get(rollout.key)
    parcels = [[r for r in own if r.update_rank == rank] for rank in range(world.size)]
    arrived = {r.key: r for parcel in world.exchange(parcels) for r in parcel}
    for batch in batches:
        batch.rollouts[:] = [arrived.get(rollout.key, rollout) for rollout in batch.rollouts]
