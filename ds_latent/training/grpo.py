"""GRPO's arithmetic: advantages, and the clipped loss of replayed rollouts."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from ds_latent.model.indices import send, take
from ds_latent.model.replay import Replay

_LARGEST_EXPONENT = 10.0


def advantages(rewards: Sequence[float]) -> list[float]:
    """Of one group. Rewards that differ by rounding alone are a tie, and get exactly 0."""
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-12):
        return [0.0] * len(rewards)
    centre, spread = fmean(rewards), stdev(rewards)
    return [(reward - centre) / (spread + 1e-6) for reward in rewards]


class LogProbs(NamedTuple):
    """Laid out like a Replay's."""

    latents: Tensor
    stops: Tensor
    tokens: Tensor

    @staticmethod
    def of(result: Replay) -> "LogProbs":
        latents = result.gaussian.log_prob(result.latents)
        return LogProbs(latents, result.stop_log_probs, result.token_log_probs)


class Surrogate(NamedTuple):
    """Sums over some actions."""

    loss: Tensor
    clipped: Tensor
    actions: Tensor


def ratio(log_ratio: Tensor) -> Tensor:
    """exp, continued as a straight line: it cannot overflow, and never loses its gradient."""
    capped = log_ratio.clamp(max=_LARGEST_EXPONENT)
    return capped.exp() * (1 + (log_ratio - capped))


def surrogate(log_ratio: Tensor, rollout: Tensor, advantage: Tensor, clip: float) -> Surrogate:
    """PPO's loss: the mean over each rollout's actions, summed over the rollouts."""
    ratios, gain = ratio(log_ratio), take(advantage, rollout)
    losses = -torch.minimum(ratios * gain, ratios.clamp(1 - clip, 1 + clip) * gain)
    actions = send(torch.bincount(rollout)[rollout], losses.device)
    counts = gain != 0
    clipped = counts & ((ratios - 1).abs() > clip)
    return Surrogate((losses / actions).sum(), clipped.sum(), counts.sum())


def rollout_losses(
    result: Replay, old: LogProbs, advantage: Tensor, clip: float, latents_are_actions: bool
) -> tuple[Surrogate, Surrogate]:
    """The loss of the stop and answer actions, and that of the latents."""
    stops, tokens = result.stop_log_probs - old.stops, result.token_log_probs - old.tokens
    latents, latent_path = stops.new_zeros(0), result.latent_path[:0]
    if latents_are_actions:
        densities = result.gaussian.log_prob(result.latents) - old.latents
        # The latent that triggers a stop is dropped, but drawing it was part of stopping.
        stops = stops + take(densities * send(~result.is_fed, stops.device), result.is_asked)
        latents, latent_path = take(densities, result.is_fed), result.latent_path[result.is_fed]
    choice_path = torch.cat([result.latent_path[result.is_asked], result.token_path])
    return (
        surrogate(torch.cat([stops, tokens]), choice_path, advantage, clip),
        surrogate(latents, latent_path, advantage, clip),
    )
