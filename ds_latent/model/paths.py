"""What happens after a prompt, as records and as tensors."""

from dataclasses import dataclass

import numpy as np

from ds_latent.engine.balance import Load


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


@dataclass(frozen=True)
class Trace:
    """What was sampled on a path, and how likely it was. The latents end with the one that
    triggered the stop, unless the stop was forced."""

    latents: np.ndarray
    latent_log_probs: np.ndarray
    stop_log_probs: np.ndarray
    token_log_probs: np.ndarray
