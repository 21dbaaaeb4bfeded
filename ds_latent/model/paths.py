"""What happens after a prompt, as records and as tensors."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ds_latent.engine.balance import Load
from ds_latent.model.settings import Grammar


@dataclass(frozen=True)
class Path:
    """A prompt, some thoughts, then text: a rollout, or a worked example at some stage."""

    group: int
    """Paths of one group have one prompt."""
    prompt: list[int]
    n_thoughts: int
    tokens: list[int]
    noise_key: int

    def load(self, per_thought: int) -> Load:
        return Load(self.group, len(self.prompt), self.n_thoughts * per_thought + len(self.tokens))

    def n_decisions(self, grammar: Grammar) -> int:
        """Of the stop head. A forced stop is none."""
        return min(self.n_thoughts + 1, grammar.max_thoughts)


class Trace(NamedTuple):
    """What was sampled on a path, and how likely it was. The latents end with the one that
    triggered the stop, unless the stop was forced."""

    latents: np.ndarray
    latent_log_probs: np.ndarray
    stop_log_probs: np.ndarray
    token_log_probs: np.ndarray

    @staticmethod
    def blank(path: Path, grammar: Grammar, width: int) -> "Trace":
        zeros = partial(np.zeros, dtype=np.float32)
        drawn = min(path.n_thoughts * grammar.per_thought + 1, grammar.max_latents)
        decisions, tokens = path.n_decisions(grammar), len(path.tokens)
        return Trace(zeros((drawn, width)), zeros(drawn), zeros(decisions), zeros(tokens))
