"""Which problems a step trains on: a pure function of seed, data size, batch size and step."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ds_latent.config.schema import TrainConfig


@dataclass(frozen=True)
class Schedule:
    """An endless stream of shuffled epochs, cut into batches. Steps count from 1, epochs from 0."""

    seed: int
    size: int
    batch_size: int

    def batch(self, step: int) -> list[int]:
        stream = range((step - 1) * self.batch_size, step * self.batch_size)
        return [int(_shuffle(self.seed, self.size, i // self.size)[i % self.size]) for i in stream]

    def drawn(self, step: int) -> np.ndarray:
        """The problems of all batches up to this step's, each once."""
        return _shuffle(self.seed, self.size, 0)[: step * self.batch_size]

    def epoch(self, step: int) -> int:
        return (step - 1) * self.batch_size // self.size

    def target(self, train: TrainConfig) -> int:
        return train.steps or self.steps_for(train.epochs or 0)

    def steps_for(self, epochs: float) -> int:
        return math.ceil(self.steps_in(epochs))

    def steps_in(self, epochs: float) -> Fraction:
        # Through text, so that 1.1 epochs of 10 steps are 11 steps and not a hair more.
        return Fraction(str(epochs)) * self.size / self.batch_size


@lru_cache(maxsize=2)
def _shuffle(seed: int, size: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes; Generator's may.
    return np.random.RandomState([seed, epoch]).permutation(size)
