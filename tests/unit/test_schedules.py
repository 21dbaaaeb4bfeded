from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_latent.config.schema import SftConfig, TrainConfig
from ds_latent.data.schedule import Schedule
from ds_latent.methods.sft.curriculum import plan_curriculum


@given(st.integers(1, 60), st.none() | st.integers(1, 40), st.integers(0, 3), st.integers(1, 12))
def test_every_curriculum_ends_at_the_last_stage_that_the_data_needs(target, pace, first, longest):
    plan = plan_curriculum(
        SftConfig(steps_per_stage=pace), Schedule(0, 9, 2), target, first, 8, longest
    )
    assert min(8, longest) <= plan.stage(target) <= 8


@given(st.data(), st.sampled_from(["linear", "cosine"]), st.integers(0, 5))
def test_a_shortened_plan_keeps_its_past_and_completes_its_future(data, shape, warmup):
    train = TrainConfig(
        steps=1, batch_size=1, lr=1, lr_schedule=shape, warmup_steps=warmup, weight_decay=0
    )
    plan, step = plan_curriculum(SftConfig(), Schedule(0, 9, 2), 400, 1, 5, 5), 0
    for _ in range(2):
        step = data.draw(st.integers(step + 1, max(step + 1, plan.horizon - 100)))
        target = data.draw(st.integers(max(step + 3, 8), max(step + 3, plan.horizon)))
        short = plan.shortened(train, step, target)
        assert [short.stage(s) for s in range(step + 1)] == [plan.stage(s) for s in range(step + 1)]
        assert short.lr(train, step) == pytest.approx(plan.lr(train, step))
        assert (short.stage(target), short.lr(train, target)) == (5, pytest.approx(0.1))
        rates = [short.lr(train, s) for s in range(max(step, warmup + 1), target + 1)]
        assert all(later <= earlier for earlier, later in pairwise(rates))
        plan = short
