"""Text in, numbers out."""

from ds_latent.rewards.answers import answers_match
from ds_latent.rewards.equations import coherence

__all__ = ["answers_match", "coherence"]
