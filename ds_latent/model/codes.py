"""Codes: a fixed latent for each worked step, which SFT can feed and teach as it does gold tokens.

A step's tokens are dealt in order to the latents of its thought, so that a later latent can build
on an earlier one. CodeHead's code for such a share is the sum of a random vector for each of its
(place, token) pairs, at unit variance.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.common.errors import UserError
from ds_latent.model.kernels.indices import pack, send, spans
from ds_latent.model.latents import Gaussian
from ds_latent.model.noise import latent_noise
from ds_latent.model.parts import Distribution, Latent

if TYPE_CHECKING:
    from ds_latent.model.replay import Replay

# Negative numbers stand in for tokens that no vocabulary has.
_STOP_TOKEN, _NO_TOKEN, _FIRST_NUMBER = -1, -2, -10
_PLACES = 2**20


class Share(NamedTuple):
    """What one latent stands for."""

    tokens: list[int]
    """Its part of a worked step. Empty for the stop, and where the step has run out."""
    thought: int | None
    """The number of its thought, from 0. None for the latent that triggers the stop."""
    eos: int


class CodedLatent(Latent):
    """A latent that has a code for any share of a step, so that SFT can force it."""

    redraws: ClassVar[bool] = True
    """While codes are forced, the loss terms get the model's own latents, and not the codes."""

    def codes(self, shares: Sequence[Share], lm: PreTrainedModel) -> Distribution:
        """What is fed for each share."""
        raise NotImplementedError

    def misses(self, replay: "Replay", shares: Sequence[Share], lm: PreTrainedModel) -> Tensor:
        """[shares]: the loss of each drawn latent against its code."""
        raise NotImplementedError


class CodeHead(CodedLatent):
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

    def forward(self, hidden: Tensor, lm: PreTrainedModel) -> Distribution:
        features = self.norm(hidden)
        return self._around((self.skip(features) + self.fc(features)).float())

    def codes(self, shares: Sequence[Share], lm: PreTrainedModel) -> Distribution:
        tokens, lengths = pack([self._spelling(share) for share in shares])
        pairs, which = (tokens * _PLACES + spans(lengths)[1]).unique(return_inverse=True)
        vectors = latent_noise(send(pairs, lm.device), 0, self.skip.in_features)
        starts = send(lengths.cumsum(0) - lengths, lm.device)
        sums = nn.functional.embedding_bag(send(which, lm.device), vectors, starts, mode="sum")
        return self._around(sums / send(lengths, lm.device).sqrt()[:, None])

    def misses(self, replay: "Replay", shares: Sequence[Share], lm: PreTrainedModel) -> Tensor:
        """The squared error of each mean, in units of the scale and as a mean over the width."""
        gold = replay.forced or self.codes(shares, lm)
        return ((replay.distribution.mean - gold.mean) / self.scale).square().mean(-1)

    def _spelling(self, share: Share) -> list[int]:
        if share.thought is None:
            return [_STOP_TOKEN]
        return [_FIRST_NUMBER - share.thought] * self.numbered + (share.tokens or [_NO_TOKEN])

    def _around(self, codes: Tensor) -> Gaussian:
        """From `codes` of unit size, [rows, width]."""
        log_variance = 2 * math.log(self.scale * self.noise)
        return Gaussian(self.scale * codes, codes.new_full(codes.shape, log_variance))


def deal(tokens: list[int], hands: int) -> list[list[int]]:
    """In order and as evenly as can be. The first hand is empty only if all are."""
    cuts = (math.ceil(n * len(tokens) / hands) for n in range(hands + 1))
    return [tokens[start:end] for start, end in pairwise(cuts)]
