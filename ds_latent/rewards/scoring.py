"""Combine accuracy, format, coherence and users' functions into one reward."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ds_latent.config import RewardConfig
from ds_latent.data.problems import Problem
from ds_latent.errors import UserError
from ds_latent.rewards.answers import answers_match, extract_answer, is_well_formed
from ds_latent.rewards.equations import coherence
from ds_latent.rewards.functions import RewardFunction


class Completion(Protocol):
    @property
    def output(self) -> str: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def thoughts(self) -> list[str] | None: ...


@dataclass(frozen=True)
class Grade:
    accuracy: float | None
    """None without a gold answer."""
    format: float
    coherence: float | None
    """None where the thoughts were not decoded."""


@dataclass
class Reward:
    score: float
    grade: Grade
    extras: dict[str, Any] = field(default_factory=dict)
    """Each function's own score, under reward/<name>, and its extras."""


def grade(gold: str | None, output: str, thoughts: Sequence[str] | None) -> Grade:
    answer = extract_answer(output) or ""
    return Grade(
        accuracy=None if gold is None else float(answers_match(gold, answer)),
        format=float(is_well_formed(output)),
        coherence=None if thoughts is None else coherence(thoughts, answer),
    )


class Scorer:
    def __init__(
        self, weights: RewardConfig, problems: Sequence[Problem], reserved: Collection[str]
    ) -> None:
        """`reserved` are the keys that no extra may take."""
        self._weights, self._reserved = weights, reserved
        self._columns = sorted({name for problem in problems for name in problem.columns})
        self._functions = [RewardFunction(config, self._columns) for config in weights.functions]
        names = [function.name for function in self._functions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"reward.functions: two functions are named {repeated[0]}")
        if not self.formula:
            raise UserError("reward: every weight is 0, so there is nothing to learn from")

    @property
    def reads_thoughts(self) -> bool:
        return bool(self._weights.coherence) or any(
            "thoughts" in function.arguments for function in self._functions
        )

    @property
    def formula(self) -> str:
        weights = self._weights
        terms = [
            (weights.accuracy, "accuracy"),
            (weights.format, "format"),
            (weights.coherence, "coherence * accuracy" if weights.accuracy else "coherence"),
            *((function.weight, function.name) for function in self._functions),
        ]
        return " + ".join(f"{weight:g} * {name}" for weight, name in terms if weight)

    def __call__(self, rollouts: Sequence[tuple[Problem, Completion]]) -> list[Reward]:
        """Score whole groups."""
        rewards = [self._built_in(problem, completion) for problem, completion in rollouts]
        if not rollouts or not self._functions:
            return rewards
        lists: dict[str, list[Any]] = {
            "prompts": [problem.question for problem, _ in rollouts],
            "answer": [problem.answer for problem, _ in rollouts],
            "completions": [completion.output for _, completion in rollouts],
            "completion_ids": [completion.tokens for _, completion in rollouts],
            "thoughts": [completion.thoughts for _, completion in rollouts],
            **{name: [p.columns.get(name) for p, _ in rollouts] for name in self._columns},
        }
        taken = {*self._reserved, *(f"reward/{function.name}" for function in self._functions)}
        for function in self._functions:
            results = function(lists)
            keys = {key for result in results for key in result.extras}
            if clash := keys & taken:
                raise function.error(f"returned the extra `{min(clash)}`, a key already in use")
            taken |= keys
            for reward, result in zip(rewards, results, strict=True):
                reward.score += function.weight * (result.score or 0.0)
                reward.extras |= {f"reward/{function.name}": result.score, **result.extras}
        return rewards

    def _built_in(self, problem: Problem, completion: Completion) -> Reward:
        weights, parts = (
            self._weights,
            grade(problem.answer, completion.output, completion.thoughts),
        )
        accuracy = parts.accuracy or 0.0
        earned_coherence = (parts.coherence or 0.0) * (accuracy if weights.accuracy else 1.0)
        score = (
            weights.accuracy * accuracy
            + weights.format * parts.format
            + weights.coherence * earned_coherence
        )
        return Reward(score, parts)
