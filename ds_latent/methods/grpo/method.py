"""GRPO on latent rollouts. A step rolls out, explains, scores, balances and updates.

It departs from GRPO on text in three ways. Stop decisions are actions, like tokens. Latents get
their gradient by one of several estimators (see objective.py). And rewards may read the thoughts,
through a frozen explainer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ds_latent.common.averages import mean
from ds_latent.common.balance import imbalance, total
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config
from ds_latent.data.outputs import text_after_thoughts
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.grpo.diagnosis import Diagnosis
from ds_latent.methods.grpo.minibatches import deal, loads
from ds_latent.methods.grpo.objective import advantages
from ds_latent.methods.grpo.update import Updater
from ds_latent.methods.rollouts.method import RolloutMethod
from ds_latent.methods.rollouts.records import rollout_line, rollout_metrics
from ds_latent.methods.rollouts.rollout import Rollout
from ds_latent.methods.spelling import check_any_answer, check_mark
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Outcome, Step
from ds_latent.trainer.schedules import Plan


class Grpo(RolloutMethod):
    headline = "reward"
    without_explainer = "set reward.coherence to 0, and use no other reward that reads thoughts"

    def step(self, learner: Learner, step: Step) -> Outcome:
        world, own = learner.world, self.collect(learner, step)
        with step.watch.phase("balance"):
            rollouts, batches = deal(learner, own, len(step.problems))
        metrics, norms = Updater(learner, step).update(batches)
        metrics |= rollout_metrics(rollouts)
        return Outcome(
            metrics,
            norms,
            positions=total(loads(rollouts)),
            imbalance=mean(imbalance(b.loads, b.ranks, world.size) for b in batches),
            rollout_lines=[rollout_line(rollout) for rollout in rollouts if world.is_first],
            warnings=self.diagnosis.observe(rollouts, metrics, step.target),
        )

    def collect(self, learner: Learner, step: Step) -> list[Rollout]:
        """This rank's scored groups, with their advantages."""
        rl, rollouts = learner.config.rl, super().collect(learner, step)
        for start in range(0, len(rollouts), rl.group_size):
            group = rollouts[start : start + rl.group_size]
            scores = [rollout.reward.compared for rollout in group]
            read = [rollout.reward.from_thoughts for rollout in group]
            whole, parts = (advantages(scores, rl.scale_advantages, part) for part in (None, read))
            for rollout, advantage, part in zip(group, whole, parts, strict=True):
                rollout.advantage, rollout.thought_advantage = advantage, part
        return rollouts

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        super().configure(config, data, grader)
        if self.anchor_weight and config.rl.latent_gradient in ("score", "none"):
            raise UserError("rl.anchor_weight needs rl.latent_gradient pathwise or mixed")
        self.diagnosis = Diagnosis(self.scorer.parts)
        self.needs_explainer = bool(self.anchor_weight)
        self.needs_thoughts = self.scorer.reads_thoughts or self.needs_explainer
        self.needs_reference = bool(config.rl.kl_weight)
        estimator = config.rl.latent_gradient
        self.replays = 1 + (
            estimator == "mixed" or (estimator == "pathwise" and self.needs_reference)
        )

    def check(self, config: Config, data: TrainingData, spec: ModelSpec) -> None:
        needs_density = config.rl.latent_gradient in ("score", "mixed") or config.rl.kl_weight
        if needs_density and not spec.has_density:
            raise UserError(
                f"the latents of {config.model.path} have no density: use "
                "rl.latent_gradient pathwise or none, and no rl.kl_weight"
            )
        if config.reward.accuracy or config.reward.format:
            check_mark(spec)
        if config.reward.accuracy and not spec.settings.matcher:
            check_any_answer(data.train, spec)

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        yield f"reward = {self.scorer.formula}; latent gradient: {config.rl.latent_gradient}"
        yield from super().describe(config, data, plan)

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        """Scores the worked solution, so that the user's rewards have run once."""
        spec, size = specs[-1], config.rl.group_size
        output, steps = text_after_thoughts((), problem.answer or "0"), list(problem.steps or ())
        (tokens,) = spec.policy.encode_targets([output])
        latents = torch.randn(len(steps), spec.settings.per_thought, spec.policy.config.hidden_size)
        gold = _Gold(output, tokens, steps if self.needs_thoughts else None, len(steps), latents)
        reward, *_ = self.scorer([(problem, gold)] * size, size)
        parts = ", ".join(
            f"{key} {value}" for key, value in reward.parts.items() if value is not None
        )
        yield from super().preview(config, problem, specs)
        yield f"  output    {output!r}, after the thoughts {steps}"
        yield f"  reward    {'none' if reward.score is None else f'{reward.score:g}'} ({parts})"


@dataclass(frozen=True)
class _Gold:
    """The worked solution in the place of a rollout, with random latents."""

    output: str
    tokens: list[int]
    thoughts: list[str] | None
    n_thoughts: int
    latents: torch.Tensor
