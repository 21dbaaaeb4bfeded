"""The schedule, the curriculum, the learning rate and the balancer."""

from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_latent.common.balance import Load, balance, cut, rank_loads, split, total
from ds_latent.config.schema import SftConfig, TrainConfig
from ds_latent.data.problems import Problem
from ds_latent.data.schedule import Schedule
from ds_latent.methods.sft.curriculum import plan_curriculum
from ds_latent.methods.sft.examples import divide_steps
from ds_latent.model.settings import ModelSettings
from ds_latent.model.spec import ModelSpec
from ds_latent.runs.run_folder import best_step
from ds_latent.trainer.schedules import Plan


def train_config(**changes):
    values = {"steps": 1, "batch_size": 1, "lr": 1.0, "lr_schedule": "constant", "weight_decay": 0}
    return TrainConfig(**values | changes)


@given(st.integers(0, 2**32 - 1), st.integers(1, 30), st.integers(1, 40))
def test_every_epoch_uses_every_problem_once(seed, size, batch_size):
    schedule = Schedule(seed, size, batch_size)
    steps = range(1, schedule.steps_for(3) + 1)
    stream = [index for step in steps for index in schedule.batch(step)]
    assert len(stream) == len(steps) * batch_size
    for epoch in range(3):
        assert sorted(stream[epoch * size : (epoch + 1) * size]) == list(range(size))


def test_each_epoch_and_seed_has_its_own_order_and_a_batch_belongs_to_its_first_problem():
    orders = {tuple(Schedule(seed, 20, 20).batch(step)) for seed in (0, 1) for step in (1, 2)}
    assert len(orders) == 4
    assert [Schedule(0, 10, 4).epoch(step) for step in range(1, 7)] == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("steps", "epochs", "size", "target"),
    [(100, 1, 100, 100), (None, 1, 101, 26), (None, 1.1, 40, 11), (None, 0.01, 3, 1)],
)
def test_steps_win_and_epochs_round_up(steps, epochs, size, target):
    assert Schedule(0, size, 4).target(train_config(steps=steps, epochs=epochs)) == target


def test_the_published_curriculum_and_a_raised_target_that_holds_its_last_stage():
    schedule = Schedule(0, 10, 4)
    horizon = schedule.steps_for(15)
    plan = plan_curriculum(SftConfig(epochs_per_stage=2), schedule, horizon, 1, 10, 5)
    assert all(plan.stage(s) == 1 + schedule.epoch(s) // 2 for s in range(1, horizon + 1))
    assert plan.stage(10 * horizon) == 8


@pytest.mark.parametrize(
    ("horizon", "cap", "longest", "stages"),
    [(6, 10, 3, [1, 1, 2, 2, 3, 3]), (4, 2, 9, [1, 1, 2, 2]), (1, 10, 3, [3]), (2, 10, 0, [1, 1])],
)
def test_the_default_curriculum_ends_with_every_step_latent(horizon, cap, longest, stages):
    plan = plan_curriculum(SftConfig(), Schedule(0, 1, 1), horizon, 1, cap, longest)
    assert [plan.stage(step) for step in range(1, horizon + 1)] == stages


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.7, 0.4, 0.1, 0.1]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1, 0.1]),
    ],
)
def test_a_decay_ends_above_zero_and_stays_there(schedule, rates):
    train = train_config(lr_schedule=schedule, warmup_steps=2)
    assert [Plan(6, 1, []).lr(train, step) for step in range(1, 8)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("stage", "cap", "thoughts", "text"),
    [
        (0, 0, [], []),
        (0, 2, [], ["a", "b", "c"]),
        (1, 2, ["a"], ["b", "c"]),
        (2, 2, ["a", "b\nc"], []),
        (5, 5, ["a", "b", "c"], []),
    ],
)
def test_which_steps_become_thoughts(bases, stage, cap, thoughts, text):
    spec = ModelSpec.of_language_models(str(bases["llama"]), None)
    spec = replace(spec, settings=ModelSettings(2, cap, stage))
    assert divide_steps(Problem(0, "q", ("a", "b", "c"), "1"), spec, stage) == (thoughts, text)


GROUPS = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=3)), max_size=4
).map(lambda groups: [Load(g, p, own) for g, (p, rows) in enumerate(groups) for own in rows])


@given(GROUPS, st.integers(1, 100))
def test_micro_batches_keep_every_row_and_the_budget(loads, budget):
    runs = cut(loads, budget)
    assert [row for run in runs for row in run] == list(range(len(loads)))
    assert all(len(run) == 1 or total([loads[row] for row in run]) <= budget for run in runs)


@given(GROUPS, st.integers(1, 3))
def test_no_other_split_has_a_smaller_largest_part(loads, parts):
    runs = split(loads, parts)
    assert len(runs) == parts
    assert [row for run in runs for row in run] == list(range(len(loads)))
    best = min(
        max(total(loads[a:b]) for a, b in pairwise([0, *cuts, len(loads)]))
        for cuts in combinations_with_replacement(range(len(loads) + 1), parts - 1)
    )
    assert max(total([loads[row] for row in run]) for run in runs) == best


@given(GROUPS, st.integers(1, 4))
def test_balancing_never_burdens_the_busiest_rank(loads, size):
    homes = [load.group % size for load in loads]
    balanced = rank_loads(loads, balance(loads, homes, size), size)
    assert max(balanced) <= max(rank_loads(loads, homes, size))


def test_one_heavy_group_is_split_and_its_prompt_counted_on_both_ranks():
    loads = [Load(0, 10, 20)] * 4
    assert rank_loads(loads, balance(loads, [0] * 4, 2), 2) == [50, 50]


def test_the_best_is_the_first_highest_of_the_last_stage():
    results = [(1, 1, 0.8), (2, 2, 0.3), (3, 2, 0.5), (4, 2, 0.5), (5, 2, 0.1)]
    lines = [{"step": s, "stage": k, "accuracy": a, "split": "val"} for s, k, a in results]
    assert best_step(lines) == 3
    start = {"step": 0, "stage": 2, "split": "val"}
    assert [best_step([start | {"accuracy": a}, *lines]) for a in (0.4, 0.9)] == [3, 0]
