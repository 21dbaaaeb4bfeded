"""The transplant loss: score an answer with its thoughts behind another problem's question.

The question then says nothing about the answer, so the model has to read it from the thoughts.
That is fair only where they hold it: a multiple choice's letter, say, depends on the question.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ds_latent.data.problems import Problem
from ds_latent.model.noise import Purpose, noise_key
from ds_latent.model.spec import ModelSpec
from ds_latent.model.trajectory import Trajectory
from ds_latent.rewards.equations import used_thoughts
from ds_latent.trainer.terms import Batch, Example, LossTerm

_GUESTS = 8
"""So many problems share a host, whose prompt is computed once."""


def ends_with_answer(problem: Problem) -> bool:
    """Whether its last step does: as an equation's result, or in so many words."""
    last, answer = (problem.steps or ("",))[-1], problem.answer or ""
    says_it = f" {last}".rstrip(".").endswith(f" {answer}".rstrip("."))
    return says_it or used_thoughts([last], answer)[0]


class Hosts:
    """The other question for each place in a step's batch."""

    def __init__(
        self, problems: Sequence[Problem], spec: ModelSpec, seed: int, step: int, count: int
    ) -> None:
        """The hosts of `count` places are drawn from `problems`."""
        keys = (noise_key(seed, step, place, Purpose.HOST) for place in range(0, count, _GUESTS))
        self._prompts = spec.prompts([problems[key % len(problems)].question for key in keys])
        self._context, self._per_thought = spec.policy.context, spec.settings.per_thought

    def move(self, trajectory: Trajectory) -> Trajectory:
        """Behind its host's prompt, unless that leaves it no room. Its group is its place."""
        host = trajectory.group // _GUESTS
        moved = replace(trajectory, group=-2 - host, prompt=self._prompts[host])
        load = moved.load(self._per_thought)
        return trajectory if self._context and load.prompt + load.own > self._context else moved


class TransplantLoss(LossTerm):
    """Cross-entropy of each example's `continuations`, in a pass of their own."""

    unit = "token"

    def count(self, example: Example) -> int:
        return sum(len(trajectory.tokens) for trajectory in example.continuations)

    def forward(self, batch: Batch) -> Tensor:
        return -batch.continuation_log_probs()
