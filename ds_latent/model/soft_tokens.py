"""Soft tokens: a latent is a mixture of the embeddings of the likeliest next tokens.

With one place this is the latent of SofT-GRPO and Latent-GRPO. With more, one position predicts
several tokens at once, and their mixtures are added up, each through a linear map of its place.
A pretrained model learns that far sooner than random codes, since it starts from its own embeddings
and its own output head.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.common.errors import UserError
from ds_latent.model.codes import CodedLatent, Share, deal
from ds_latent.model.kernels.indices import pack, run_sums, send
from ds_latent.model.latents import Point
from ds_latent.model.parts import Distribution
from ds_latent.model.policy import embed, target_log_probs, top_logits
from ds_latent.model.replay import Replay

_GUMBEL_RANGE = (-1.5, 3.0)


class Mixture(NamedTuple):
    scores: Tensor
    """[rows, places, top]: the likeliest tokens' logits."""
    vectors: Tensor
    """[rows, places, top, width]: their embeddings, as their place writes them."""
    tokens: Tensor
    """[rows, places, top]"""
    temperature: Tensor
    """[rows, 1, 1]"""

    @property
    def mean(self) -> Tensor:
        return self._mixed(self.scores)

    def sample(self, noise: Tensor) -> Tensor:
        return self._mixed(self._noisy(noise))

    def spelling(self, noise: Tensor | None) -> Tensor:
        """[rows, places]: the heaviest token of the sample with this noise, or of the mean."""
        scores = self.scores if noise is None else self._noisy(noise)
        return self.tokens.gather(2, scores.argmax(2, keepdim=True)).squeeze(2)

    def _noisy(self, noise: Tensor) -> Tensor:
        # A model with fewer dimensions than scores uses its noise again.
        columns = torch.arange(math.prod(self.scores.shape[1:]), device=noise.device)
        normal = noise[:, columns % noise.shape[1]].view_as(self.scores)
        gumbel = -(-torch.special.log_ndtr(normal)).log()
        return self.scores + gumbel.clamp(*_GUMBEL_RANGE)

    def _mixed(self, scores: Tensor) -> Tensor:
        weights = (scores / self.temperature).softmax(-1)
        return (weights[..., None] * self.vectors).sum((1, 2))


class SoftTokens(CodedLatent):
    """Its code for a share of a step is made of those tokens' embeddings, and EOS in spare places.
    Where a share has more tokens than places, neighbours mix evenly."""

    redraws = False

    def __init__(self, places: int = 1, top: int = 10, temperature: float = 1.0) -> None:
        """Each of the `places` mixes its `top` tokens by the softmax at `temperature`."""
        super().__init__()
        if not all(type(count) is int and count > 0 for count in (places, top)):
            raise UserError("SoftTokens: `places` and `top` should be whole numbers from 1")
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise UserError("SoftTokens: `temperature` should be a number above 0")
        self.places, self.top, self.temperature = places, top, temperature

    @property
    def spells(self) -> bool:
        """One place mixes several of a step's tokens, and cannot spell it."""
        return self.places > 1

    @torch.no_grad()
    def build(self, width: int) -> None:
        if self.places == 1:
            return
        self.shifts = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.places * width))
        # Every place starts from the LM's own next token, and writes it rolled along the width.
        for weight in self.shifts[1].parameters():
            weight.zero_()
        writers = [nn.Linear(width, width, bias=False) for _ in range(self.places)]
        for place, writer in enumerate(writers):
            rolled = torch.eye(width).roll(place * width // self.places, 0)
            writer.weight.copy_(rolled / math.sqrt(self.places))
        self.writers = nn.ModuleList(writers)

    def forward(self, hidden: Tensor, lm: PreTrainedModel) -> Distribution:
        scores, tokens = top_logits(lm, self._readers(hidden), self.top)
        shape = len(hidden), self.places, scores.shape[1]
        temperature = scores.new_full((len(hidden), 1, 1), self.temperature)
        scores, tokens = scores.view(shape), tokens.view(shape)
        return Mixture(scores, self._written(embed(lm, tokens)), tokens, temperature)

    def codes(self, shares: Sequence[Share], lm: PreTrainedModel) -> Distribution:
        tokens, slots, weights = self._gold(shares)
        vectors = embed(lm, tokens).float() * send(weights, lm.device)[:, None]
        mixed = vectors.new_zeros(len(shares) * self.places, vectors.shape[1])
        mixed = mixed.index_add(0, send(slots, lm.device), vectors).to(lm.dtype)
        return Point(self._written(mixed.unflatten(0, (-1, self.places))).float().sum(1))

    def misses(self, replay: Replay, shares: Sequence[Share], lm: PreTrainedModel) -> Tensor:
        """Cross-entropy against the code's mixture, as a mean over the places."""
        tokens, slots, weights = self._gold(shares)
        log_probs = target_log_probs(lm, self._readers(replay.sources), tokens, rows=slots)
        counts = (slots // self.places).bincount(minlength=len(shares))
        return -run_sums(log_probs * send(weights, lm.device), counts) / self.places

    def _readers(self, hidden: Tensor) -> Tensor:
        """[rows * places, width]: what the output head reads each place's token from."""
        if self.places == 1:
            return hidden
        shifts = self.shifts(hidden).unflatten(1, (self.places, hidden.shape[1]))
        return (hidden[:, None] + shifts).flatten(0, 1)

    def _written(self, vectors: Tensor) -> Tensor:
        """Both are [rows, places, ..., width]."""
        if self.places == 1:
            return vectors
        return torch.stack([write(vectors[:, n]) for n, write in enumerate(self.writers)], 1)

    def _gold(self, shares: Sequence[Share]) -> tuple[Tensor, Tensor, Tensor]:
        """All tokens; the number of each one's place, counted over all shares; its weight there."""
        hands = []
        for share in shares:
            hands += deal(
                share.tokens + [share.eos] * (self.places - len(share.tokens)), self.places
            )
        tokens, lengths = pack(hands)
        slots = torch.repeat_interleave(lengths)
        return tokens, slots, 1 / lengths[slots]
