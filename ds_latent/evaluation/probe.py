"""Does a model use its latents? Change them, and see what becomes of its answers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ds_latent.common import progress
from ds_latent.data.problems import Problem
from ds_latent.evaluation.estimates import wilson
from ds_latent.evaluation.rows import Row, grade_rows, summarise
from ds_latent.evaluation.transplants import find_pairs, shares
from ds_latent.model.decoding import Request
from ds_latent.model.noise import noise_key
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.rewards.grading import Grader

Change = Callable[[Tensor], tuple[Tensor, int] | None]
"""From a generation's latents, [thoughts, latents in a thought, width]: those to feed in their
place, and the number of thoughts to go on to. None leaves the generation as it is."""
Test = tuple[Row, Change]
"""What names a line of the report, and the change that it measures."""
_PROBLEMS_AT_ONCE = 256


class Probe:
    def __init__(
        self, reasoner: LatentReasoner, problems: Sequence[Problem], grader: Grader, seed: int
    ) -> None:
        self.reasoner, self.problems, self.grader = reasoner, problems, grader
        questions = [problem.question for problem in problems]
        reasoner.spec.check_questions([problem.origin for problem in problems], questions)
        self.said = reasoner.generate(questions)
        self.rows = grade_rows(problems, self.said, grader)
        self.depth = max(generation.n_thoughts for generation in self.said)
        self._draws = torch.Generator().manual_seed(noise_key(seed, 0, 0, 0))

    def report(self) -> Row:
        keys = "count", "accuracy", "accuracy_interval", "n_thoughts", "worked_steps"
        summary = summarise(self.rows)
        exits = self._early_exits()
        lines = self._accuracies([*exits, *self._replacements()])
        return {key: summary[key] for key in keys} | {
            "transplant": self.transplant(),
            "early_exit": lines[: len(exits)],
            "replacement": lines[len(exits) :],
        }

    def transplant(self) -> Row:
        pairs = find_pairs(self.said)
        requests = [pair.request(group) for group, pair in enumerate(pairs)]
        with progress.working("Transplanting latents", len(requests)) as task:
            results = self.reasoner.roll_out(requests, None, task=task)
        return shares([pair.verdict(result) for pair, result in zip(pairs, results, strict=True)])

    def _early_exits(self) -> list[Test]:
        """Answer after at most 0, 1, 2... thoughts."""

        def cut(count: int, latents: Tensor) -> tuple[Tensor, int] | None:
            return (latents[:count], count) if count < len(latents) else None

        return [({"thoughts": n}, partial(cut, n)) for n in range(self.depth + 1)]

    def _replacements(self) -> list[Test]:
        """Replace one thought, from which the model thinks on, or all."""
        if not self.depth:
            return []
        every = torch.cat([generation.latents for generation in self.said])
        mean, size = every.mean(0), every.square().mean().sqrt()
        fillings: dict[str, Callable[[Tensor], Tensor]] = {
            "mean": mean.expand_as,
            "noise": lambda like: size * torch.randn(like.shape, generator=self._draws),
        }

        def fill(by: str, thought: int | None, latents: Tensor) -> tuple[Tensor, int] | None:
            start, end = (thought - 1, thought) if thought else (0, len(latents))
            if start >= len(latents):
                return None
            return torch.cat([latents[:start], fillings[by](latents[start:end])]), len(latents)

        return [
            ({"by": by, "thought": n or "all"}, partial(fill, by, n))
            for by in fillings
            for n in [*range(1, self.depth + 1), None]
        ]

    def _accuracies(self, tests: Sequence[Test]) -> list[Row]:
        """Over all problems, changed or not."""
        count, changes = len(self.said), [change for _, change in tests]
        order = sorted(range(count), key=lambda place: len(self.said[place].trajectory.prompt))
        rights = []
        with progress.working("Cutting and replacing thoughts", count) as task:
            for start in range(0, count, _PROBLEMS_AT_ONCE):
                rights += self._grade(order[start : start + _PROBLEMS_AT_ONCE], changes)
                task.done = len(rights)
        accuracies = (sum(column) / count for column in zip(*rights, strict=True))
        return [
            names | {"accuracy": accuracy, "accuracy_interval": list(wilson(accuracy, count))}
            for (names, _), accuracy in zip(tests, accuracies, strict=True)
        ]

    def _grade(self, places: Sequence[int], changes: Sequence[Change]) -> list[list[float]]:
        """[problems, changes]. A problem's changes are branches that share its prompt."""
        rights = {place: [self.rows[place]["accuracy"]] * len(changes) for place in places}
        requests = []
        for place in places:
            said = self.said[place]
            made = {n: own for n, change in enumerate(changes) if (own := change(said.latents))}
            latents = [given.flatten(0, 1) for given, _ in made.values()]
            counts = [count for _, count in made.values()]
            # Nothing is sampled, so the noise keys are free to name the changes.
            requests.append(Request(place, said.trajectory.prompt, list(made), counts, latents))
        for result in self.reasoner.roll_out(requests, None):
            place, change = result.trajectory.group, result.trajectory.noise_key
            grade = self.grader(self.problems[place].answer, result.output, None)
            rights[place][change] = grade.accuracy
        return list(rights.values())
