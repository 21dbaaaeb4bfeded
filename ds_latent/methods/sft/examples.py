"""A worked problem at a curriculum stage: which steps are thoughts, and which stay text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

from ds_latent.data.outputs import text_after_thoughts
from ds_latent.data.problems import Problem
from ds_latent.methods.sft.transplant import Hosts, ends_with_answer
from ds_latent.model.noise import Purpose, noise_key
from ds_latent.model.spec import ModelSpec
from ds_latent.model.trajectory import Trajectory
from ds_latent.trainer.terms import Example

Division = tuple[list[str], list[str]]
"""The steps that thoughts stand for, and those left as text."""


def divide_steps(problem: Problem, spec: ModelSpec, stage: int) -> Division:
    cap = spec.settings.max_thoughts
    steps = list(problem.steps or ()) if cap else []
    thoughts, left = steps[:stage], steps[stage:]
    if stage == cap and left:
        thoughts, left = [*thoughts[:-1], "\n".join([thoughts[-1], *left])], []
    if not spec.stops_early:
        # Nothing can stop the thinking, so spare thoughts stand for no text.
        thoughts += [""] * (stage - len(thoughts))
    return thoughts, left


def mixed_stages(stage: int, mixing: float, seed: int, step: int, count: int) -> list[int]:
    """For each place in a batch: `stage`, or with the chance `mixing` an earlier one."""
    draws = (noise_key(seed, step, place, Purpose.STAGE) / 2**64 + 0.5 for place in range(count))
    return [int(draw / mixing * stage) if draw < mixing else stage for draw in draws]


def make_examples(
    problems: Sequence[Problem],
    spec: ModelSpec,
    seed: int,
    step: int,
    hosts: Hosts | None = None,
    mixing: float = 0.0,
) -> list[Example]:
    """With `hosts`, an answer that the thoughts end with moves behind a host's question."""
    stages, limits = (
        mixed_stages(spec.settings.stage, mixing, seed, step, len(problems)),
        spec.limits,
    )
    divided = [divide_steps(p, spec, stage) for p, stage in zip(problems, stages, strict=True)]
    prompts = spec.prompts([problem.question for problem in problems])
    texts = [
        text_after_thoughts(left, p.answer) for p, (_, left) in zip(problems, divided, strict=True)
    ]
    targets = spec.policy.encode_targets(texts)
    steps = list(chain.from_iterable(thoughts for thoughts, _ in divided))
    explanations = iter(spec.explainer.encode_targets(steps) if spec.explainer else [])
    examples = []
    for place, (thoughts, left) in enumerate(divided):
        key, explained = noise_key(seed, step, place, 0), list(islice(explanations, len(thoughts)))
        trajectory = Trajectory(place, prompts[place], len(thoughts), targets[place], key)
        example = Example(problems[place], trajectory, limits, thoughts, explained)
        if hosts and any(thoughts) and not left and ends_with_answer(problems[place]):
            thinking = replace(trajectory, tokens=[])
            example = replace(example, trajectory=thinking, continuations=[hosts.move(trajectory)])
        examples.append(example)
    return examples
