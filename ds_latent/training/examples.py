"""A worked problem at a curriculum stage: which steps are thoughts, and which stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ds_latent.data.problems import Problem
from ds_latent.engine.balance import Load
from ds_latent.model.blueprint import Blueprint
from ds_latent.model.noise import noise_key
from ds_latent.model.paths import Path
from ds_latent.rewards.answers import ANSWER_MARK


@dataclass(frozen=True)
class Example:
    path: Path
    explanations: list[list[int]]
    """The explainer's target for each thought."""

    def load(self, per_thought: int) -> Load:
        load = self.path.load(per_thought)
        explained = sum(per_thought + len(tokens) - 1 for tokens in self.explanations)
        return load._replace(own=load.own + explained)


def text_after_thoughts(steps: Sequence[str], answer: str | None) -> str:
    return "".join(f"{step}\n" for step in steps) + f"{ANSWER_MARK} {answer}"


def divide_steps(steps: Sequence[str], stage: int, cap: int) -> tuple[list[str], list[str]]:
    """The steps that thoughts stand for, and those left as text."""
    if stage == cap and len(steps) > cap:
        return [*steps[: cap - 1], "\n".join(steps[cap - 1 :])], []
    return list(steps[:stage]), list(steps[stage:])


def make_examples(
    problems: Sequence[Problem], blueprint: Blueprint, seed: int, step: int
) -> list[Example]:
    assert blueprint.explainer
    settings = blueprint.settings
    divided = [divide_steps(p.steps or (), settings.stage, settings.max_thoughts) for p in problems]
    prompts = blueprint.prompts([problem.question for problem in problems])
    texts = blueprint.policy.encode_targets(
        [
            text_after_thoughts(left, p.answer)
            for p, (_, left) in zip(problems, divided, strict=True)
        ]
    )
    thought_texts = list(chain.from_iterable(thoughts for thoughts, _ in divided))
    explanations = iter(blueprint.explainer.encode_targets(thought_texts))
    return [
        Example(
            Path(
                place, prompts[place], len(thoughts), texts[place], noise_key(seed, step, place, 0)
            ),
            [next(explanations) for _ in thoughts],
        )
        for place, (thoughts, _) in enumerate(divided)
    ]
