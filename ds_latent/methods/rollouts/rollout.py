"""A rollout is one record: its identity, text, rewards and tensors move together."""

from dataclasses import dataclass, replace

from ds_latent.data.problems import Problem
from ds_latent.distributed.world import World
from ds_latent.model.generation import Generation
from ds_latent.model.settings import RolloutLimits
from ds_latent.rewards.scoring import Reward
from ds_latent.trainer.terms import Example


@dataclass
class Rollout:
    step: int
    place: int
    """The problem's place in the batch, which names the group."""
    sample: int
    problem: Problem
    generation: Generation
    reward: Reward
    rollout_rank: int
    update_rank: int | None = None
    advantage: float = 0.0
    thought_advantage: float = 0.0
    """The share of it that comes from rewards that read thoughts."""

    @property
    def key(self) -> tuple[int, int]:
        return self.place, self.sample

    def as_example(self, limits: RolloutLimits) -> Example:
        generation = self.generation
        thoughts = generation.thoughts or [""] * generation.n_thoughts
        return Example(
            self.problem, generation.trajectory, limits, thoughts, advantage=self.advantage
        )

    def without_tensors(self) -> "Rollout":
        return replace(self, generation=replace(self.generation, trace=None))


def gather_rollouts(world: World, own: list[Rollout]) -> list[Rollout]:
    """All ranks' rollouts in batch order, without their tensors."""
    gathered = world.gather([rollout.without_tensors() for rollout in own])
    return sorted((rollout for found in gathered for rollout in found), key=lambda r: r.key)
