"""The built-in latents: ATP-Latent's Gaussian head, Coconut's hidden state, CODI's projection."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.model.parts import Distribution, Latent


class Point(NamedTuple):
    """A latent without noise."""

    mean: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean


class Gaussian(NamedTuple):
    """Independent normal dimensions. Both fields are [rows, width]."""

    mean: Tensor
    log_variance: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + (self.log_variance / 2).exp() * noise

    def log_prob(self, latents: Tensor) -> Tensor:
        """[rows], summed over the width."""
        distance = (latents - self.mean).square() * (-self.log_variance).exp()
        return -0.5 * (distance + self.log_variance + math.log(2 * math.pi)).sum(-1)

    def deviation(self) -> Tensor:
        """[rows]: the standard deviation, as a mean over the width."""
        return (self.log_variance / 2).exp().mean(-1)

    def kl_to_prior(self) -> Tensor:
        """[rows]: KL(self || N(0, I)), as a mean over the width."""
        return 0.5 * (self.mean.square() + self.log_variance.exp() - 1 - self.log_variance).mean(-1)

    def kl_to(self, other: "Gaussian") -> Tensor:
        """[rows], as a mean over the width."""
        mean = (self.mean - other.mean) * (-other.log_variance / 2).exp()
        return Gaussian(mean, self.log_variance - other.log_variance).kl_to_prior()


class GaussianHead(Latent):
    """A small network that maps the hidden state to a Gaussian."""

    has_density = True

    def build(self, width: int) -> None:
        self.fc = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
        )
        self.mean = nn.Linear(width, width)
        self.log_var = nn.Linear(width, width)

    def forward(self, hidden: Tensor, lm: nn.Module) -> Distribution:
        features = self.fc(hidden)
        return Gaussian(self.mean(features), self.log_var(features))


class HiddenState(Latent):
    """The last hidden state, unchanged."""

    def forward(self, hidden: Tensor, lm: nn.Module) -> Tensor:
        return hidden


class ProjectionHead(Latent):
    """The hidden state through a small network, whose `inner` width is the model's by default."""

    def __init__(self, inner: int | None = None) -> None:
        super().__init__()
        if inner is not None and not (type(inner) is int and inner > 0):
            raise UserError("ProjectionHead: `inner` should be a whole number from 1")
        self.inner = inner

    def build(self, width: int) -> None:
        inner = self.inner or width
        self.fc = nn.Sequential(
            nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width), nn.LayerNorm(width)
        )

    def forward(self, hidden: Tensor, lm: nn.Module) -> Tensor:
        return self.fc(hidden)
