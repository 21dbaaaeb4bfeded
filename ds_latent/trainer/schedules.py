"""The learning rate and the curriculum of a run, as functions of the step."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from ds_latent.common.errors import UserError
from ds_latent.config.schema import TrainConfig

_DECAY_FLOOR = 0.1


@dataclass(frozen=True)
class Plan:
    """Fixed when a run first starts, and kept in its checkpoints."""

    horizon: int
    """The step at which both are complete. Later steps keep its learning rate and stage."""
    first_stage: int
    stage_starts: list[int]
    """The first step of each further stage."""
    decay_from: tuple[int, float] | None = None
    """After a lowered target: a step, and the share of the decay that was done by then."""

    def stage(self, step: int) -> int:
        return self.first_stage + bisect_right(self.stage_starts, step)

    def lr(self, train: TrainConfig, step: int) -> float:
        if step <= train.warmup_steps:
            return train.lr * step / train.warmup_steps
        done = self._decay_done(train, step)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return train.lr * (1 - (1 - _DECAY_FLOOR) * (1 - left[train.lr_schedule]))

    def shortened(self, train: TrainConfig, step: int, target: int) -> "Plan":
        """The same up to `step`, with what is left squeezed in before a lower `target`."""
        if target == step and self.stage(step) < self.stage(self.horizon):
            raise UserError(
                f"the target, step {target}, leaves no step for the curriculum, which is at stage "
                f"{self.stage(step)} of {self.stage(self.horizon)}. Raise the target, or take the "
                "model as it is with `ds-latent export`."
            )
        if not step < target < self.horizon:
            return self
        starts = [
            s if s <= step else step + 1 + (s - step - 1) * (target - step) // (self.horizon - step)
            for s in self.stage_starts
        ]
        decay_from = (step, self._decay_done(train, step)) if step > train.warmup_steps else None
        return replace(self, horizon=target, stage_starts=starts, decay_from=decay_from)

    def _decay_done(self, train: TrainConfig, step: int) -> float:
        origin, done = self.decay_from or (train.warmup_steps + 1, 0.0)
        span = self.horizon - origin
        return min(1.0, done + (1 - done) * (step - origin) / span) if span > 0 else done
