"""Random numbers as a pure function of a rollout's key, so that no layout can change them."""

import hashlib
import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ds_latent.model.settings import RolloutLimits

_STRIDE = 3
"""Fixed: a new kind of draw needs a stream of its own, or every stored run's noise would change."""


class Draw(IntEnum):
    LATENT = 0
    STOP = 1
    TOKEN = 2


class Purpose(IntEnum):
    """In the place of a sample's number, for a key that belongs to no rollout."""

    DROPOUT = -1
    HOST = -2
    STAGE = -3
    SKIPS = -4


def noise_key(seed: int, step: int, place: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{seed},{step},{place},{sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def uniform(keys: Tensor, draw: Draw, time: Tensor | int, width: int = 1) -> Tensor:
    """[..., width] values strictly between 0 and 1."""
    stream = _splitmix(keys, time * _STRIDE + draw)
    bits = _splitmix(stream[..., None], torch.arange(width, device=keys.device))
    return (_high_bits(bits, 23).float() + 0.5) / 2**23


def latent_noise(keys: Tensor, slot: Tensor | int, width: int) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * uniform(keys, Draw.LATENT, slot, width) - 1)


class RolloutNoise(NamedTuple):
    """All that some rollouts may draw, made at once and not in a few dozen operators a position."""

    latents: Tensor
    """[rollouts, slots, width]"""
    stops: Tensor
    """[rollouts, thoughts]"""
    tokens: Tensor
    """[rollouts, tokens]"""

    @staticmethod
    def of(keys: Tensor, limits: RolloutLimits, width: int) -> "RolloutNoise":
        def times(count: int) -> Tensor:
            return torch.arange(count, device=keys.device)

        return RolloutNoise(
            latent_noise(keys[:, None], times(limits.max_latents), width),
            uniform(keys[:, None], Draw.STOP, times(limits.thought_limit)).squeeze(2),
            uniform(keys[:, None], Draw.TOKEN, times(limits.max_tokens)).squeeze(2),
        )


def choose(log_probs: Tensor, draws: Tensor | None) -> Tensor:
    """Sample each row by its cumulative distribution; without uniform draws, take the likeliest."""
    if draws is None:
        return log_probs.argmax(-1)
    cumulative = log_probs.exp().cumsum_(-1)
    point = draws[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point).squeeze(1).clamp_(max=log_probs.shape[1] - 1)


def _splitmix(seed: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the SplitMix64 generator; int64 arithmetic wraps as it needs."""
    x = seed + torch.as_tensor(index + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _high_bits(x, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _high_bits(x, 37)) * (0x94D049BB133111EB - 2**64)
    return x ^ _high_bits(x, 33)


def _high_bits(x: Tensor, count: int) -> Tensor:
    return (x >> (64 - count)) & ((1 << count) - 1)
