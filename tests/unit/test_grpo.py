"""GRPO's arithmetic and the random numbers, on values worked out by hand."""

import math

import pytest
import torch
from support import tiny

from ds_latent.methods.grpo.objective import (
    ByKind,
    action_weights,
    advantages,
    kl_to_start,
    ratio,
    surrogate,
)
from ds_latent.model.decoding import Request
from ds_latent.model.noise import Draw, _splitmix, choose, latent_noise, noise_key, uniform
from ds_latent.model.replay import Replay, replay
from ds_latent.parts import Gaussian


def test_advantages_use_the_sample_deviation():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize("rewards", [[1.6] * 8, [0.0] * 2, [0.1 + 0.2, 0.3]])
def test_a_tied_group_gets_exactly_zero(rewards):
    assert advantages(rewards) == [0.0] * len(rewards)


def test_advantages_without_the_deviation():
    assert advantages([1, 0, 0, 0], scaled=False) == [0.75, -0.25, -0.25, -0.25]


def test_a_part_of_the_reward_is_centred_alone_and_divided_by_the_wholes_deviation():
    assert advantages([1, 0, 0, 0], part=[0.1, 0.1, 0, 0]) == pytest.approx(
        [0.1, 0.1, -0.1, -0.1], rel=1e-5
    )
    assert advantages([1, 1], part=[0.5, 0]) == advantages([1, 0], part=[0.1, 0.1]) == [0, 0]


def test_rollouts_or_actions_weigh_the_same():
    assert action_weights([1, 3, 0, 4], "rollout") == [1 / 4, 1 / 12, 1 / 4, 1 / 16]
    assert action_weights([1, 3, 0, 4], "token") == [1 / 8] * 4


@pytest.mark.parametrize(
    ("high", "loss", "clipped", "gradients"),
    [
        (1.2, -(1.2 + 0.5) + (1.5 + 0.8 + 1), 4, [0, -0.5, 1.5, 0, 1]),
        (1.6, -(1.5 + 0.5) + (1.5 + 0.8 + 1), 2, [-1.5, -0.5, 1.5, 0, 1]),
    ],
)
def test_the_surrogate_clips_only_gains(high, loss, clipped, gradients):
    log_ratio = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.0]).log().requires_grad_()
    result = surrogate(log_ratio, torch.tensor([1.0, 1, -1, -1, -1]), (0.8, high))
    assert (result.loss.item(), result.clipped, result.actions) == (pytest.approx(loss), clipped, 5)
    assert result.kl.item() == pytest.approx(-2 * math.log(1.5 * 0.5))
    result.loss.backward()
    assert log_ratio.grad.tolist() == pytest.approx(gradients)


def test_the_kl_to_the_start():
    def one_thought(mean, variance, stop, token):
        gaussian = Gaussian(
            torch.tensor([[mean, 0.0]] * 2), torch.tensor([[variance, 1]] * 2).log()
        )
        is_fed, path = torch.tensor([True, False]), torch.tensor([0, 0])
        stops, tokens = torch.tensor([stop, 0.5]).log(), torch.tensor([token]).log()
        latents, hidden = gaussian.mean, torch.zeros(1, 2)
        own = gaussian, latents, latents, path, is_fed, path == 0, stops, path[:1], tokens
        return Replay(*own, layers=[hidden], aside=None, forced=None)

    weights = ByKind(torch.tensor([1 / 3]), torch.tensor([0.5]))
    found = kl_to_start(one_thought(3, 1.0, 0.5, 0.2), one_thought(1, 4.0, 0.25, 0.8), weights)
    # The start's probabilities are 1/2, 1 and 4 times ours; each adds r - 1 - ln r.
    assert found.tokens.item() == pytest.approx((2.5 - math.log(2)) / 3)
    # One dimension of two differs, by ln 2 + (1 + 2**2) / 8 - 1/2. The dropped latent is left out.
    assert found.latents.item() == pytest.approx(0.5 * (math.log(2) + 1 / 8) / 2)


@pytest.mark.parametrize("log_ratio", [4.0, 50.0, 1e6])
def test_a_huge_ratio_stays_finite_and_keeps_its_corrective_gradient(log_ratio):
    value = torch.tensor([log_ratio], requires_grad=True)
    loss = surrogate(value, torch.tensor([-1.0]), (0.8, 1.2)).loss
    loss.backward()
    assert loss.isfinite()
    assert value.grad.item() == pytest.approx(math.exp(min(log_ratio, 10)), rel=1e-5)


def test_a_filler_with_a_huge_ratio_adds_nothing():
    value = torch.tensor([1e30, -1e30], requires_grad=True)
    loss = surrogate(value, torch.zeros(2), (0.8, 1.2)).loss
    loss.backward()
    assert (loss.item(), value.grad.tolist()) == (0, [0, 0])
    assert ratio(torch.zeros(1)) == 1


def test_every_declared_eos_ends_an_answer_and_is_a_trained_action(bases):
    reasoner = tiny.make_reasoner(bases["gpt2"])
    limits, (prompt,) = reasoner.spec.limits, reasoner.spec.prompts(["1+1"])
    keys = [noise_key(0, 1, 0, sample) for sample in range(200)]
    generations = reasoner.roll_out([Request(0, prompt, keys)], 3.0)
    assert {g.tokens[-1] for g in generations if not g.truncated} == {0, 1, 5, 8, 20, 21}
    assert not any(set(g.tokens[:-1]) & set(limits.eos) for g in generations)
    only_eos = next(g for g in generations if g.tokens == [0])
    replay(reasoner.policy, limits, [only_eos.trajectory]).token_log_probs.sum().backward()
    assert reasoner.policy.lm.lm_head.weight.grad[0].any()


def test_the_generator_is_splitmix64():
    """A change here would change every resumed run. The values are SplitMix64's for seed 0."""
    found = _splitmix(torch.tensor(0), torch.arange(2)).tolist()
    assert [value % 2**64 for value in found] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_noise_is_standard_normal_and_independent_across_keys_slots_and_dimensions():
    keys = torch.tensor([noise_key(0, 1, place, s) for place in range(500) for s in range(8)])
    noise = torch.cat([latent_noise(keys, slot, 8) for slot in range(3)], 1)
    assert noise.mean().abs() < 0.01
    assert noise.pow(4).mean() == pytest.approx(3, abs=0.1)
    assert (noise.T.cov() - torch.eye(24)).abs().max() < 0.1  # 4.5 standard errors
    assert (noise[1:] * noise[:-1]).mean().abs() < 0.01


def test_choices_follow_their_probabilities():
    keys = torch.tensor([noise_key(0, 1, place, 0) for place in range(20000)])
    probabilities = torch.tensor([0.0, 0.7, 0.0, 0.05, 0.25, 0.0])
    chosen = choose(probabilities.log().expand(len(keys), -1), uniform(keys, Draw.TOKEN, 0)[:, 0])
    shares = chosen.bincount(minlength=6) / len(keys)
    assert shares.tolist() == pytest.approx(probabilities.tolist(), rel=0.07)
