"""The learning rate and the curriculum, fixed in steps when a run first starts."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from ds_latent.config.schema import SftConfig, TrainConfig
from ds_latent.data.schedule import Schedule

_DECAY_FLOOR = 0.1


@dataclass(frozen=True)
class Plan:
    horizon: int
    """The first start's target. Later steps keep its learning rate and stage."""
    first_stage: int
    stage_starts: list[int]
    """The first step of each further stage."""

    def stage(self, step: int) -> int:
        return self.first_stage + bisect_right(self.stage_starts, step)

    def lr(self, train: TrainConfig, step: int) -> float:
        if step <= train.warmup_steps:
            return train.lr * step / train.warmup_steps
        span = self.horizon - train.warmup_steps - 1
        done = min(1.0, (step - train.warmup_steps - 1) / span) if span > 0 else 0.0
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return train.lr * (1 - (1 - _DECAY_FLOOR) * (1 - left[train.lr_schedule]))


def target_step(train: TrainConfig, schedule: Schedule) -> int:
    return train.steps or schedule.steps_for(train.epochs or 0)


def plan_curriculum(
    sft: SftConfig, schedule: Schedule, horizon: int, first: int, cap: int, longest_chain: int
) -> Plan:
    if pace := sft.steps_per_stage or schedule.steps_in(sft.epochs_per_stage or 0):
        starts = [math.ceil(n * pace) + 1 for n in range(1, cap - first + 1)]
    else:
        stages = min(cap, longest_chain) - first + 1
        starts = [n * horizon // stages + 1 for n in range(1, stages)]
    return Plan(horizon, first, [start for start in starts if start <= horizon])
