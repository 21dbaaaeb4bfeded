"""The policy: a causal LM with a latent head and a stop head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.model.kernels.indices import send
from ds_latent.model.kernels.linear import open_pool, tune_linear_layers

STOP = 1
NEVER = -1e4
"""A logit that is never chosen."""
_NO_NOISE = -80.0


class Gaussian(NamedTuple):
    """In fp32 whatever the model's type: a density summed over the width needs it."""

    mean: Tensor
    log_variance: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + (self.log_variance / 2).exp() * noise

    def log_prob(self, latents: Tensor) -> Tensor:
        distance = (latents - self.mean).square() * (-self.log_variance).exp()
        return -0.5 * (distance + self.log_variance + math.log(2 * math.pi)).sum(-1)

    def kl_to_standard(self) -> Tensor:
        """The mean over dimensions."""
        return 0.5 * (self.mean.square() + self.log_variance.exp() - 1 - self.log_variance).mean(-1)

    def kl_to(self, other: "Gaussian") -> Tensor:
        """The mean over dimensions."""
        mean = (self.mean - other.mean) * (-other.log_variance / 2).exp()
        return Gaussian(mean, self.log_variance - other.log_variance).kl_to_standard()


class LatentHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
        )
        self.mean = nn.Linear(width, width)
        self.log_var = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = self.fc(hidden)
        return self.mean(features).float(), self.log_var(features).float()


class StopHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))

    def forward(self, latents: Tensor) -> Tensor:
        return self.fc(latents).float()


class HiddenState(nn.Module):
    """Coconut's latent: the hidden state, with noise too small for fp32 to add."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden.float(), torch.full_like(hidden, _NO_NOISE, dtype=torch.float32)


class NeverStop(nn.Module):
    def forward(self, latents: Tensor) -> Tensor:
        logits = latents.new_zeros(len(latents), 2, dtype=torch.float32)
        logits[:, STOP] = NEVER
        return logits


class Policy(nn.Module):
    def __init__(self, lm: PreTrainedModel, heads: bool) -> None:
        super().__init__()
        self.width = width_of(lm)
        self.lm = lm
        self.latent_head = LatentHead(self.width) if heads else HiddenState()
        self.stop_head = StopHead(self.width) if heads else NeverStop()
        tune_linear_layers(self.latent_head)

    def embed(self, tokens: Tensor) -> Tensor:
        return embed(self.lm, tokens)

    def next_latent(self, hidden: Tensor) -> Gaussian:
        return Gaussian(*self.latent_head(hidden))

    def stop_log_probs(self, latents: Tensor, temperature: float) -> Tensor:
        return (self.stop_head(latents.to(self.lm.dtype)) / temperature).log_softmax(-1)


def width_of(lm: PreTrainedModel) -> int:
    return lm.get_input_embeddings().embedding_dim


def embed(lm: PreTrainedModel, tokens: Tensor) -> Tensor:
    table, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    if table.weight is head.weight:
        # Autograd sums the two gradients in place only if the head's comes after the lookup's.
        open_pool(head)
    return table(send(tokens, lm.device))


def logits_of(lm: PreTrainedModel, hidden: Tensor) -> Tensor:
    logits = lm.get_output_embeddings()(hidden).float()
    cap = getattr(lm.config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits


def token_log_probs(lm: PreTrainedModel, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    logits = logits_of(lm, hidden)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def pick(log_probs: Tensor, choices: Tensor) -> Tensor:
    return log_probs.gather(1, send(choices, log_probs.device)[:, None]).squeeze(1)
