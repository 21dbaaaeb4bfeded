"""CODI (arXiv 2502.21074): one model is both a teacher that writes steps and a student that thinks.

Where each is about to write the answer, the student's hidden states are pulled toward the
teacher's. The teacher leaves the last step out, from which it could copy the answer.

It departs from the published code in two ways. The teacher shares the student's prompt, which is
computed once, and begins with a marker of its own. And a state's scale is the deviation of that
problem's teacher, not of a device's batch, so that the layout cannot matter.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config
from ds_latent.data.outputs import text_after_thoughts
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.sft.method import Sft
from ds_latent.model.kernels.indices import integers, take
from ds_latent.model.spec import ModelSpec
from ds_latent.model.text import LATENT, shared_start
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Step
from ds_latent.trainer.terms import Batch, Example, LossTerm


class Codi(Sft):
    needs_layers = writes_steps = True

    def __init__(self, weight: float = 1.0, embeddings: bool = True) -> None:
        """`weight` is the distillation's. It covers every layer, and perhaps the `embeddings`."""
        super().__init__()
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise UserError("Codi: `weight` should be a number from 0")
        if not isinstance(embeddings, bool):
            raise UserError("Codi: `embeddings` should be true or false")
        self.weight, self.embeddings = weight, embeddings

    def examples(self, learner: Learner, step: Step) -> list[Example]:
        students, examples = super().examples(learner, step), []
        teachers = _teachers([student.problem for student in students], learner.spec)
        for student, aside in zip(students, teachers, strict=True):
            # Spare thoughts have nothing to explain.
            pairs = zip(student.thoughts, student.explanations, strict=False)
            explanations = [tokens if text else [] for text, tokens in pairs]
            examples.append(replace(student, aside=aside, explanations=explanations))
        return examples

    def terms(self, learner: Learner) -> dict[str, LossTerm | None]:
        distillation = DistillationLoss(self.weight, self.embeddings)
        own = {"teacher_loss": TeacherLoss(), "distillation_loss": distillation}
        return super().terms(learner) | own

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        if config.sft.transplant:
            raise UserError("sft.transplant moves the answer that Codi distils at; leave it out")
        super().configure(config, data, grader)

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        yield from super().preview(config, problem, specs)
        (teacher,) = _teachers([problem], specs[-1])
        yield f"  teacher   {specs[-1].policy.tokenizer.decode(teacher)!r}"


def _teachers(problems: Sequence[Problem], spec: ModelSpec) -> list[list[int]]:
    texts = [text_after_thoughts((p.steps or ())[:-1], p.answer) for p in problems]
    return [[spec.policy.token_id(LATENT), *tokens] for tokens in spec.policy.encode_targets(texts)]


class TeacherLoss(LossTerm):
    """Cross-entropy of the teacher's text."""

    unit = "token"

    def count(self, example: Example) -> int:
        return len(example.aside[1:])

    def forward(self, batch: Batch) -> Tensor:
        return -batch.replay.aside.token_log_probs


class DistillationLoss(LossTerm):
    """Smooth L1 between the two's states, over the teacher's deviation, as a mean over layers."""

    def __init__(self, weight: float, embeddings: bool) -> None:
        super().__init__(weight)
        self.first_layer = 0 if embeddings else 1

    def count(self, example: Example) -> int:
        return int(bool(example.aside))

    def forward(self, batch: Batch) -> Tensor:
        # A filler comes last and has no teacher.
        examples = [example for example in batch.examples if example.aside]
        tails = _answer_lengths(examples, batch.reasoner.spec)

        def before_answers(layers: list[Tensor], lengths: Iterator[int]) -> Tensor:
            """[layers, examples, width]"""
            rows = integers(lengths).cumsum(0) - tails
            return torch.stack(
                [take(states, rows) for states in layers[self.first_layer :]]
            ).float()

        student = before_answers(batch.replay.layers, (e.count("token") for e in examples))
        teacher = before_answers(batch.replay.aside.layers, (len(e.aside) - 1 for e in examples))
        teacher = teacher.detach()
        distance = nn.functional.smooth_l1_loss(student, teacher, reduction="none").mean(-1)
        deviation = (teacher - teacher.mean(-1, keepdim=True)).square().mean(-1).sqrt()
        return (distance / deviation).mean(0)


def _answer_lengths(examples: Sequence[Example], spec: ModelSpec) -> Tensor:
    """The tokens after each one's answer mark, with the EOS."""
    answers = ["", *(example.problem.answer for example in examples)]
    mark, *texts = spec.policy.encode_targets([text_after_thoughts((), a) for a in answers])
    return integers(len(text) - shared_start(mark[:-1], text) for text in texts)
