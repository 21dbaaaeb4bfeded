"""Ideas on trial. They are patched into the real trainer, until one earns a setting of its own."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch import Tensor

from ds_latent.methods.grpo import method as rl
from ds_latent.model import decoding, noise, replay
from ds_latent.model.policy import Gaussian, Policy
from ds_latent.rewards.grading import Grader


@contextmanager
def latent_temperature(temperature: float) -> Iterator[None]:
    """Scale the latents' standard deviation, in rollouts and in the update."""
    plain = Policy.next_latent

    def next_latent(policy: Policy, hidden: Tensor) -> Gaussian:
        mean, log_variance = plain(policy, hidden)
        return Gaussian(mean, log_variance + 2 * math.log(temperature))

    with patch.object(Policy, "next_latent", next_latent):
        yield


@contextmanager
def antithetic(_: bool) -> Iterator[None]:
    """Samples come in pairs with opposite latent noise. Stops and tokens stay independent."""

    def paired_key(seed: int, step: int, place: int, sample: int) -> int:
        return noise.noise_key(seed, step, place, sample // 2) & ~1 | sample % 2

    def mirrored(keys: Tensor, slot: Tensor | int, width: int) -> Tensor:
        return noise.latent_noise(keys >> 1, slot, width) * (1 - 2 * (keys & 1))[:, None]

    with ExitStack() as stack:
        stack.enter_context(patch.object(rl, "noise_key", paired_key))
        for module in (decoding, replay):
            stack.enter_context(patch.object(module, "latent_noise", mirrored))
        yield


def truth(answer: list[str], completions: list[str], thoughts: list[list[str]]) -> list[float]:
    """A reward: the share of true equations, for a right answer."""
    grades = map(Grader(), answer, completions, thoughts)
    return [(grade.true_equations or 0) * grade.accuracy for grade in grades]


IDEAS = {f"idea.{f.__name__}": f for f in (latent_temperature, antithetic)}
