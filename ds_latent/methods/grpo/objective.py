"""GRPO's arithmetic: advantages, and the loss of replayed rollouts.

The loss is PPO's clipped surrogate on every stop decision and token. Under `pathwise` their
log-probabilities depend on the latents, which are drawn again with the rollout's noise. Under
`score` the latents are fixed, and are actions with a density. Under `none` they are only fixed.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from ds_latent.config.schema import LossAverage
from ds_latent.model.kernels.indices import send, take
from ds_latent.model.replay import Replay

_LARGEST_EXPONENT = 10.0


def advantages(
    rewards: Sequence[float | None], scaled: bool = True, part: Sequence[float] | None = None
) -> list[float]:
    """Of one group, or the share of them that a `part` of each reward accounts for.

    Rewards that differ by rounding alone are a tie, and get exactly 0. So does a rollout without a
    reward, which is left out of the mean and the spread.
    """
    known = {row: reward for row, reward in enumerate(rewards) if reward is not None}
    shares = known if part is None else {row: part[row] for row in known}
    groups = known.values(), shares.values()
    if not known or any(math.isclose(min(group), max(group), rel_tol=1e-12) for group in groups):
        return [0.0] * len(rewards)
    centre, spread = fmean(shares.values()), stdev(known.values()) + 1e-6 if scaled else 1.0
    return [(shares[row] - centre) / spread if row in known else 0.0 for row in range(len(rewards))]


def action_weights(counts: Sequence[int], average: LossAverage) -> list[float]:
    """For each rollout of a mini-batch, with so many actions: what one weighs in the loss."""
    if average == "token":
        return [1 / max(1, sum(counts))] * len(counts)
    return [1 / (len(counts) * max(1, count)) for count in counts]


class ByKind(NamedTuple):
    """Something for the stop and answer actions, and for the latents."""

    tokens: Tensor
    latents: Tensor


class LogProbs(NamedTuple):
    """[drawn], [decisions] and [tokens], laid out like a Replay's."""

    latents: Tensor
    stops: Tensor
    tokens: Tensor

    @staticmethod
    def of(result: Replay, latents_are_actions: bool) -> "LogProbs":
        none = result.latents.new_zeros(0)
        latents = result.distribution.log_prob(result.latents) if latents_are_actions else none
        return LogProbs(latents, result.stop_log_probs, result.token_log_probs)


class Surrogate(NamedTuple):
    """Sums over some actions."""

    loss: Tensor
    clipped: Tensor
    kl: Tensor
    actions: Tensor


def ratio(log_ratio: Tensor) -> Tensor:
    """exp, continued as a straight line: it cannot overflow, and never loses its gradient."""
    capped = log_ratio.clamp(max=_LARGEST_EXPONENT)
    return capped.exp() * (1 + (log_ratio - capped))


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """Estimates KL(p || q) from log(q / p) at a sample of p, and is never negative."""
    return ratio(log_ratio) - 1 - log_ratio


def surrogate(log_ratio: Tensor, gain: Tensor, bounds: tuple[float, float]) -> Surrogate:
    """PPO's loss. An action's gain is its rollout's advantage times its weight."""
    ratios = ratio(log_ratio)
    bounded, counts = ratios.clamp(*bounds), gain != 0
    return Surrogate(
        loss=-torch.minimum(ratios * gain, bounded * gain).sum(),
        clipped=(counts & (ratios != bounded)).sum(),
        kl=sampled_kl(log_ratio.detach() * counts).sum(),
        actions=counts.sum(),
    )


def rollout_losses(
    result: Replay,
    old: LogProbs,
    gains: ByKind,
    bounds: tuple[float, float],
    latents_are_actions: bool,
) -> tuple[Surrogate, Surrogate]:
    """The loss of the stop and answer actions, and that of the latents. `gains` are by rollout."""
    stops, tokens = result.stop_log_probs - old.stops, result.token_log_probs - old.tokens
    latents, latent_owner = stops.new_zeros(0), result.latent_owner[:0]
    if latents_are_actions:
        densities = result.distribution.log_prob(result.latents) - old.latents
        # The latent that triggers a stop is dropped, but drawing it was part of stopping.
        stops = stops + take(densities * send(~result.is_fed, stops.device), result.is_asked)
        latents, latent_owner = take(densities, result.is_fed), result.latent_owner[result.is_fed]
    return (
        surrogate(torch.cat([stops, tokens]), take(gains.tokens, result.choice_owner), bounds),
        surrogate(latents, take(gains.latents, latent_owner), bounds),
    )


def kl_to_start(result: Replay, start: Replay, weights: ByKind) -> ByKind:
    """Sampled for stop and answer actions; exact for latents, as a mean over dimensions."""
    stops = start.stop_log_probs - result.stop_log_probs
    choices = sampled_kl(torch.cat([stops, start.token_log_probs - result.token_log_probs]))
    latents = take(result.distribution.kl_to(start.distribution), result.is_fed)
    return ByKind(
        choices @ take(weights.tokens, result.choice_owner),
        latents @ take(weights.latents, result.latent_owner[result.is_fed]),
    )
