"""What happens after a prompt, as records and as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ds_latent.common.balance import Load
from ds_latent.model.settings import RolloutLimits


@dataclass(frozen=True)
class Trajectory:
    """A prompt, some thoughts, then text: a rollout, or a worked example at some stage."""

    group: int
    """Trajectories of one group have one prompt."""
    prompt: list[int]
    n_thoughts: int
    tokens: list[int]
    noise_key: int
    skips: Sequence[int] = ()
    """The positions skipped before each token of the prompt, if any. The same in a group."""

    def load(self, per_thought: int) -> Load:
        return Load(self.group, len(self.prompt), self.n_thoughts * per_thought + len(self.tokens))

    def n_drawn(self, limits: RolloutLimits) -> int:
        """Its latents, with the one that triggers the stop unless that is forced."""
        return min(self.n_thoughts * limits.per_thought + 1, limits.max_latents)

    def n_decisions(self, limits: RolloutLimits) -> int:
        """Of the stop head. A forced stop is none."""
        return min(self.n_thoughts + 1, limits.thought_limit)


class Trace(NamedTuple):
    """What was sampled on a trajectory, and how likely it was. The latents end with the one that
    triggered the stop, unless the stop was forced."""

    latents: np.ndarray
    latent_log_probs: np.ndarray
    stop_log_probs: np.ndarray
    token_log_probs: np.ndarray

    @staticmethod
    def blank(trajectory: Trajectory, limits: RolloutLimits, width: int) -> "Trace":
        zeros = partial(np.zeros, dtype=np.float32)
        drawn = trajectory.n_drawn(limits)
        decisions, tokens = trajectory.n_decisions(limits), len(trajectory.tokens)
        return Trace(zeros((drawn, width)), zeros(drawn), zeros(decisions), zeros(tokens))
