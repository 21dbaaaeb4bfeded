"""A worked problem at a curriculum stage: which steps are thoughts, and which stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from ds_latent.common.balance import Load
from ds_latent.data.problems import Problem
from ds_latent.model.noise import noise_key
from ds_latent.model.settings import ModelSettings
from ds_latent.model.spec import ModelSpec
from ds_latent.model.trajectory import Trajectory
from ds_latent.rewards.answers import ANSWER_MARK


@dataclass(frozen=True)
class Example:
    trajectory: Trajectory
    explanations: list[list[int]]
    """The explainer's target for each thought; none without an explainer."""

    def load(self, per_thought: int) -> Load:
        load = self.trajectory.load(per_thought)
        explained = sum(per_thought + len(tokens) - 1 for tokens in self.explanations)
        return load._replace(own=load.own + explained)


def text_after_thoughts(steps: Sequence[str], answer: str | None) -> str:
    return "".join(f"{step}\n" for step in steps) + f"{ANSWER_MARK} {answer}"


def divide_steps(steps: Sequence[str], settings: ModelSettings) -> tuple[list[str], list[str]]:
    """The steps that thoughts stand for, and those left as text."""
    stage = settings.stage
    if settings.max_thoughts == 0:
        return [], []
    thoughts, left = list(steps[:stage]), list(steps[stage:])
    if stage == settings.max_thoughts and left:
        thoughts, left = [*thoughts[:-1], "\n".join([thoughts[-1], *left])], []
    if not settings.heads:
        # Nothing can stop the thinking, so spare thoughts stand for no text.
        thoughts += [""] * (stage - len(thoughts))
    return thoughts, left


def make_examples(
    problems: Sequence[Problem], spec: ModelSpec, seed: int, step: int
) -> list[Example]:
    divided = [divide_steps(problem.steps or (), spec.settings) for problem in problems]
    prompts = spec.prompts([problem.question for problem in problems])
    texts = spec.policy.encode_targets(
        [
            text_after_thoughts(left, p.answer)
            for p, (_, left) in zip(problems, divided, strict=True)
        ]
    )
    thought_texts = list(chain.from_iterable(thoughts for thoughts, _ in divided))
    lm_spec = spec.explainer
    explanations = iter(lm_spec.encode_targets(thought_texts) if lm_spec else [])
    return [
        Example(
            Trajectory(
                place, prompts[place], len(thoughts), texts[place], noise_key(seed, step, place, 0)
            ),
            list(islice(explanations, len(thoughts))),
        )
        for place, (thoughts, _) in enumerate(divided)
    ]
