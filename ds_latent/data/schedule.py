"""Which problems a step trains on: a pure function of seed, data size, batch size and step."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """An endless stream of shuffled epochs, cut into batches. Steps count from 1, epochs from 0."""

    seed: int
    size: int
    batch_size: int

    def batch(self, step: int) -> list[int]:
        stream = range((step - 1) * self.batch_size, step * self.batch_size)
        return [int(_shuffle(self.seed, self.size, i // self.size)[i % self.size]) for i in stream]

    def epoch(self, step: int) -> int:
        return (step - 1) * self.batch_size // self.size

    def steps_for(self, epochs: float) -> int:
        return math.ceil(self.steps_in(epochs))

    def steps_in(self, epochs: float) -> Fraction:
        # Through text, so that 1.1 epochs of 10 steps are 11 steps and not a hair more.
        return Fraction(str(epochs)) * self.size / self.batch_size


@lru_cache(maxsize=2)
def _shuffle(seed: int, size: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes; Generator's may.
    return np.random.RandomState([seed, epoch]).permutation(size)
