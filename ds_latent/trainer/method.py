"""What the loop asks of SFT and of RL."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ds_latent.common.stopwatch import Stopwatch
from ds_latent.data.problems import Problem


@dataclass(frozen=True)
class Outcome:
    """One step's result, the same on every rank."""

    metrics: dict[str, float | None]
    grad_norms: list[float | None]
    """One for each update; None where the gradient was not finite and the update was skipped."""
    positions: int
    """Tokens and latents that the step trained on or sampled, with each prompt counted once."""
    imbalance: float | None
    """The busiest rank's load in the update, over the mean."""
    rollout_lines: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Objective(Protocol):
    headline: str
    """The metric that the progress bar shows."""

    def step(
        self, step: int, problems: Sequence[Problem], lr: float, watch: Stopwatch
    ) -> Outcome: ...
