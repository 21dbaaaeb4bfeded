"""Combine accuracy, format, coherence and users' functions into one reward."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ds_latent.common.averages import mean
from ds_latent.common.errors import UserError
from ds_latent.config.schema import RewardConfig
from ds_latent.data.problems import Problem
from ds_latent.rewards.functions import LATENTS, Result, RewardFunction
from ds_latent.rewards.grading import Grade, Grader

BUILT_IN = ("accuracy", "format", "coherence")


class Completion(Protocol):
    @property
    def output(self) -> str: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def n_thoughts(self) -> int: ...
    @property
    def thoughts(self) -> list[str] | None: ...
    @property
    def latents(self) -> Any: ...


@dataclass
class Reward:
    score: float | None
    """None where no reward applies."""
    from_thoughts: float
    """The part of `compared` that comes from rewards that read thoughts or latents."""
    grade: Grade
    extras: dict[str, Any] = field(default_factory=dict)
    """Each function's own score, under reward/<name>, and its extras."""
    stand_in: float = 0.0
    """For each function without a verdict, what the rest of the group got from it on average."""

    @property
    def compared(self) -> float | None:
        """What advantages compare. A missing verdict is neither better nor worse than the rest."""
        return None if self.score is None else self.score + self.stand_in

    @property
    def parts(self) -> dict[str, Any]:
        return {name: getattr(self.grade, name) for name in BUILT_IN} | self.extras


class Scorer:
    def __init__(
        self,
        weights: RewardConfig,
        grader: Grader,
        problems: Sequence[Problem],
        reserved: Collection[str],
    ) -> None:
        """`reserved` are the keys that no extra may take."""
        self._weights, self._grade, self._reserved = weights, grader, reserved
        read = problems if weights.functions else ()
        self._columns = sorted({name for problem in read for name in problem.columns})
        self.functions = [RewardFunction(config, self._columns) for config in weights.functions]
        names = [function.name for function in self.functions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"reward.functions: two functions are named {repeated[0]}")
        if not self.formula:
            raise UserError("reward: every weight is 0, so there is nothing to learn from")

    @property
    def reads_thoughts(self) -> bool:
        return bool(self._weights.coherence) or any(f.reads_thoughts for f in self.functions)

    @property
    def formula(self) -> str:
        weights = self._weights
        if_right = " * accuracy" if weights.accuracy else ""
        terms = [
            (weights.accuracy, "accuracy"),
            (weights.format, "format"),
            (weights.coherence, f"coherence{if_right}"),
            (-weights.thought_penalty, f"n_thoughts{if_right}"),
            *((function.weight, function.name) for function in self.functions),
        ]
        formula = " + ".join(f"{weight:g} * {name}" for weight, name in terms if weight)
        return formula.replace("+ -", "- ")

    @property
    def parts(self) -> list[str]:
        """The keys of `Reward.parts` that have a weight."""
        weights = {name: getattr(self._weights, name) for name in BUILT_IN}
        weights |= {f"reward/{function.name}": function.weight for function in self.functions}
        return [name for name, weight in weights.items() if weight]

    def __call__(self, rollouts: Sequence[tuple[Problem, Completion]], size: int) -> list[Reward]:
        """Score whole groups of `size`."""
        rewards = [self._built_in(problem, completion) for problem, completion in rollouts]
        if not rollouts or not self.functions:
            return rewards
        lists: dict[str, list[Any]] = {
            "prompts": [problem.question for problem, _ in rollouts],
            "answer": [problem.answer for problem, _ in rollouts],
            "completions": [completion.output for _, completion in rollouts],
            "completion_ids": [completion.tokens for _, completion in rollouts],
            "thoughts": [completion.thoughts for _, completion in rollouts],
            **{name: [p.columns.get(name) for p, _ in rollouts] for name in self._columns},
        }
        if any(function.reads_latents for function in self.functions):
            lists[LATENTS] = [completion.latents for _, completion in rollouts]
        taken = {*self._reserved, *(f"reward/{function.name}" for function in self.functions)}
        for function in self.functions:
            results = function(lists)
            keys = {key for result in results for key in result.extras}
            if clash := keys & taken:
                raise function.error(f"returned the extra `{min(clash)}`, a key already in use")
            taken |= keys
            for start in range(0, len(rewards), size):
                _add(function, rewards[start : start + size], results[start : start + size])
        return rewards

    def _built_in(self, problem: Problem, completion: Completion) -> Reward:
        weights = self._weights
        grade = self._grade(problem.answer, completion.output, completion.thoughts)
        accuracy = grade.accuracy or 0.0
        # How a rollout thinks matters only if it is right, so a wrong one gains nothing by haste.
        if_right = accuracy if weights.accuracy else 1.0
        read = weights.coherence * (grade.coherence or 0.0)
        score = weights.accuracy * accuracy + weights.format * grade.format
        score += (read - weights.thought_penalty * completion.n_thoughts) * if_right
        applies = weights.accuracy or weights.format or weights.coherence or weights.thought_penalty
        return Reward(score if applies else None, read * if_right, grade)


def _add(function: RewardFunction, group: Sequence[Reward], results: Sequence[Result]) -> None:
    usual = mean(result.score for result in results) or 0.0
    for reward, result in zip(group, results, strict=True):
        earned = function.weight * (usual if result.score is None else result.score)
        if result.score is None:
            reward.stand_in += earned
        elif function.weight:
            reward.score = (reward.score or 0.0) + earned
        reward.from_thoughts += earned * (function.reads_thoughts or function.reads_latents)
        reward.extras |= {f"reward/{function.name}": result.score, **result.extras}
