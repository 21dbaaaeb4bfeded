"""Codes: a fixed latent for each worked step, which SFT can feed and teach as it does gold tokens.

A step's tokens are dealt in order to the latents of its thought, so that a later latent can build
on an earlier one. A latent's code is the sum of a random vector for each of its (place, token)
pairs, at unit variance.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.model.kernels.indices import pack, send, spans
from ds_latent.model.latents import Gaussian
from ds_latent.model.noise import latent_noise
from ds_latent.model.parts import Distribution, Latent

# Negative numbers stand in for tokens that no vocabulary has.
STOP_TOKEN, _NO_TOKEN, _FIRST_NUMBER = -1, -2, -10
_PLACES = 2**20


class CodeHead(Latent):
    """A Gaussian of fixed noise, for latents of the size `scale`, which is near an embedding's."""

    has_density = True

    def __init__(self, scale: float = 0.1, noise: float = 0.1, numbered: bool = False) -> None:
        """`noise` is the standard deviation, as a share of `scale`. If `numbered`, a code also
        says which thought it is."""
        super().__init__()
        if not all(isinstance(x, int | float) and 0 < x < math.inf for x in (scale, noise)):
            raise UserError("CodeHead: `scale` and `noise` should be numbers above 0")
        self.scale, self.noise, self.numbered = scale, noise, numbered

    def build(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.skip = nn.Linear(width, width)

    def forward(self, hidden: Tensor, lm: nn.Module) -> Distribution:
        features = self.norm(hidden)
        return self.around((self.skip(features) + self.fc(features)).float())

    def around(self, codes: Tensor) -> Gaussian:
        """From `codes` of unit size, [rows, width]."""
        log_variance = 2 * math.log(self.scale * self.noise)
        return Gaussian(self.scale * codes, torch.full_like(codes, log_variance))


def deal_tokens(step: list[int], per_thought: int, number: int | None = None) -> list[list[int]]:
    """A step's tokens for each latent of its thought, after the thought's `number` if given."""
    cuts = (math.ceil(n * len(step) / per_thought) for n in range(per_thought + 1))
    opening = [] if number is None else [_FIRST_NUMBER - number]
    return [opening + (step[start:end] or [_NO_TOKEN]) for start, end in pairwise(cuts)]


def codes_of(latents: Sequence[list[int]], width: int, device: torch.device) -> Tensor:
    """[latents, width], from the tokens of each."""
    tokens, lengths = pack(latents)
    pairs, which = (tokens * _PLACES + spans(lengths)[1]).unique(return_inverse=True)
    vectors = latent_noise(send(pairs, device), 0, width)
    starts = send(lengths.cumsum(0) - lengths, device)
    sums = nn.functional.embedding_bag(send(which, device), vectors, starts, mode="sum")
    return sums / send(lengths, device).sqrt()[:, None]
