"""Stretching: make the worked problems stand for longer and wordier ones.

Otherwise a model learns to find a step's numbers, and when to stop, by positions and distances,
and neither holds in a longer question. So problems are joined in pairs, and prompts skip positions.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from ds_latent.data.outputs import worked
from ds_latent.data.problems import Problem
from ds_latent.model.noise import Purpose, noise_key
from ds_latent.model.spec import ModelSpec
from ds_latent.trainer.terms import Example

_MOST_SKIPPED = 0.8
"""Of a prompt's length."""
_WIDEST_GAP = 12
"""Before its last token, which starts the thinking."""


def join_problems(problems: Sequence[Problem], spec: ModelSpec) -> list[Problem]:
    """Every second problem gets the one before it in front, with its steps. It stays as it is if
    the two have more steps than the model has thoughts, or do not fit its context."""
    joined = list(problems)
    for place in range(1, len(problems), 2):
        first, own = problems[place - 1], problems[place]
        if not (first.steps and own.steps):
            continue
        steps = (*first.steps, *own.steps)
        both = replace(own, question=f"{first.question} {own.question}", steps=steps)
        if len(steps) <= spec.settings.max_thoughts and _fits(both, spec):
            joined[place] = both
    return joined


def skip_positions(example: Example, spec: ModelSpec, seed: int, step: int) -> Example:
    """It stays as it is if it would no longer fit the model's context."""
    own = example.trajectory
    draw = random.Random(noise_key(seed, step, own.group, Purpose.SKIPS)).random
    rate = _MOST_SKIPPED * draw()
    skips = [*(int(draw() < rate) for _ in own.prompt[1:]), int(draw() * (_WIDEST_GAP + 1))]
    if not _fits(example.problem, spec, sum(skips)):
        return example
    return replace(example, trajectory=replace(own, skips=skips))


def _fits(problem: Problem, spec: ModelSpec, skipped: int = 0) -> bool:
    (prompt,), (text,) = (
        spec.prompts([problem.question]),
        spec.policy.encode_targets([worked(problem)]),
    )
    length = len(prompt) + skipped + spec.limits.max_latents + len(text)
    return not spec.policy.context or length <= spec.policy.context
