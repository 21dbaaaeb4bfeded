"""A reward function that gives no verdict, or gives it late."""

import asyncio
from types import SimpleNamespace

import pytest

from ds_latent.config.schema import RewardConfig
from ds_latent.data.problems import Problem
from ds_latent.methods.grpo.objective import advantages
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Scorer

ALONE = {"accuracy": 0, "format": 0, "coherence": 0}
PAIR = (
    Problem(0, "q", None, "1"),
    SimpleNamespace(output="### 1", tokens=[1], n_thoughts=0, thoughts=[]),
)


def score(function, weights, count=4):
    config = RewardConfig(functions=[function], **weights)
    return Scorer(config, Grader(), [PAIR[0]], ())([PAIR] * count, 4)


def penalty(completions):
    return [None, -1.1, -1.2, -1.3, None, None, None, None][: len(completions)]


def test_a_rollout_without_any_reward_is_left_out_of_its_group():
    rewards = score(penalty, ALONE, 8)
    assert [reward.score for reward in rewards] == penalty([""] * 8)
    found = advantages([reward.compared for reward in rewards[:4]])
    assert found == pytest.approx([0, 1, 0, -1], abs=1e-4)
    assert advantages([reward.compared for reward in rewards[4:]]) == [0] * 4


def test_beside_other_rewards_a_missing_verdict_is_no_gain():
    rewards = score(penalty, {})
    assert [reward.score for reward in rewards] == pytest.approx([1.5, 0.4, 0.3, 0.2])
    found = advantages([reward.compared for reward in rewards], scaled=False)
    assert found == pytest.approx([0, 0.1, 0, -0.1])


def test_an_async_reward_is_awaited_also_inside_a_running_loop():
    async def judge(completions):
        await asyncio.sleep(0)
        return [1.0 for _ in completions]

    async def as_in_a_notebook():
        return score(judge, ALONE)

    for rewards in (score(judge, ALONE), asyncio.run(as_in_a_notebook())):
        assert [reward.score for reward in rewards] == [1.0] * 4
