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
from ds_latent.model.generation import Generation
from ds_latent.model.noise import noise_key
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.rewards.grading import Grader

Change = Callable[[Tensor], tuple[Tensor, int] | None]
"""From a generation's latents, [thoughts, latents in a thought, width]: those to feed in their
place, and the number of thoughts to go on to. None leaves the generation as it is."""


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
        return {key: summary[key] for key in keys} | {
            "transplant": self.transplant(),
            "early_exit": self.early_exit(),
            "replacement": self.replacement(),
        }

    def transplant(self) -> Row:
        pairs = find_pairs(self.said)
        requests = [pair.request(group) for group, pair in enumerate(pairs)]
        results = self._roll_out("Transplanting latents", requests)
        return shares([pair.verdict(result) for pair, result in zip(pairs, results, strict=True)])

    def early_exit(self) -> list[Row]:
        """The accuracy after at most 0, 1, 2... thoughts."""

        def cut(count: int, latents: Tensor) -> tuple[Tensor, int] | None:
            return (latents[:count], count) if count < len(latents) else None

        return [
            {"thoughts": n, **self._accuracy(f"Answering after {n} thoughts", partial(cut, n))}
            for n in range(self.depth + 1)
        ]

    def replacement(self) -> list[Row]:
        """The accuracy with one thought replaced, from which the model thinks on, or with all."""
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
            {"by": by, "thought": n or "all"}
            | self._accuracy(f"Replacing thought {n or 'all'} by {by}", partial(fill, by, n))
            for by in fillings
            for n in [*range(1, self.depth + 1), None]
        ]

    def _accuracy(self, task: str, change: Change) -> Row:
        """Over all problems, changed or not."""
        requests, rights = [], [row["accuracy"] for row in self.rows]
        for place, said in enumerate(self.said):
            if changed := change(said.latents):
                latents, count = changed[0].flatten(0, 1), changed[1]
                requests.append(Request(place, said.trajectory.prompt, [0], [count], latents))
        for result in self._roll_out(task, requests):
            place = result.trajectory.group
            rights[place] = self.grader(self.problems[place].answer, result.output, None).accuracy
        accuracy = sum(rights) / len(rights)
        return {"accuracy": accuracy, "accuracy_interval": list(wilson(accuracy, len(rights)))}

    def _roll_out(self, name: str, requests: Sequence[Request]) -> list[Generation]:
        with progress.working(name, len(requests)) as task:
            return self.reasoner.roll_out(requests, None, task=task)
