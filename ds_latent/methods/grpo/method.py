"""GRPO on latent rollouts. A step rolls out, explains, scores, balances and updates.

It departs from GRPO on text in three ways. Stop decisions are actions, like tokens. Latents get
their gradient by one of several estimators (see objective.py). And rewards may read the thoughts,
through a frozen explainer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ds_latent.common.averages import mean
from ds_latent.common.balance import imbalance, total
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config
from ds_latent.data.outputs import text_after_thoughts
from ds_latent.data.problems import Problem
from ds_latent.data.schedule import Schedule
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.grpo.diagnosis import Diagnosis
from ds_latent.methods.grpo.minibatches import deal, loads
from ds_latent.methods.grpo.objective import advantages
from ds_latent.methods.grpo.records import KEYS, rollout_line, rollout_metrics
from ds_latent.methods.grpo.rollout import Rollout
from ds_latent.methods.grpo.update import Updater
from ds_latent.methods.spelling import check_any_answer, check_mark
from ds_latent.model.decoding import Request
from ds_latent.model.io.weights import LM_PREFIX
from ds_latent.model.noise import noise_key
from ds_latent.model.spec import POLICY, ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Scorer
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Method, Outcome, Step
from ds_latent.trainer.schedules import Plan

_HEAD_LR_FACTOR = 0.1


class Grpo(Method):
    command = "rl"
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
            rollout_lines=[rollout_line(rollout) for rollout in rollouts],
            warnings=self.diagnosis.observe(rollouts, metrics, step.target),
        )

    def requests(self, learner: Learner, step: Step) -> list[Request]:
        """A group for each of this rank's problems."""
        seed, samples = learner.config.run.seed, range(learner.config.rl.group_size)
        places = range(learner.world.rank, len(step.problems), learner.world.size)
        prompts = learner.spec.prompts([step.problems[place].question for place in places])
        return [
            Request(place, prompt, [noise_key(seed, step.number, place, n) for n in samples])
            for place, prompt in zip(places, prompts, strict=True)
        ]

    def collect(self, learner: Learner, step: Step) -> list[Rollout]:
        """Sample and score this rank's groups."""
        world, rl, size = learner.world, learner.config.rl, learner.config.rl.group_size
        with step.watch.phase("generate"):
            generations = learner.roll_out(self.requests(learner, step), rl.temperature)
        with step.watch.phase("explain"):
            learner.explain(generations)
        with step.watch.phase("reward"):
            pairs = [(step.problems[g.trajectory.group], g) for g in generations]
            rewards = world.each(lambda: self.scorer(pairs, size))
        if step.is_worst_case:
            rewards = [replace(reward, score=row % 2) for row, reward in enumerate(rewards)]
        rollouts = []
        for start in range(0, len(pairs), size):
            group = rewards[start : start + size]
            scores, read = [r.compared for r in group], [r.from_thoughts for r in group]
            whole, parts = (advantages(scores, rl.scale_advantages, part) for part in (None, read))
            rollouts += [
                Rollout(
                    step.number,
                    g.trajectory.group,
                    i,
                    problem,
                    g,
                    group[i],
                    whole[i],
                    parts[i],
                    world.rank,
                )
                for i, (problem, g) in enumerate(pairs[start : start + size])
            ]
        return rollouts

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        self.scorer = Scorer(config.reward, grader, data.train, KEYS)
        self.diagnosis = Diagnosis(self.scorer.parts)
        self.needs_explainer = self.scorer.reads_thoughts
        self.needs_reference = bool(config.rl.kl_weight)

    def plan(
        self,
        config: Config,
        data: TrainingData,
        order: Schedule,
        spec: ModelSpec,
        stage: int | None,
    ) -> tuple[Plan, Mapping[str, Any]]:
        plan, known = super().plan(config, data, order, spec, stage)
        return plan, {**known, "rl.head_lr_factor": _HEAD_LR_FACTOR}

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

    def start(self, learner: Learner) -> None:
        def is_head(name: str) -> bool:
            return name.startswith(f"{POLICY}.") and not name.startswith(f"{POLICY}.{LM_PREFIX}")

        if (factor := learner.config.rl.head_lr_factor) not in (None, 1):
            learner.engine.scale_lr(is_head, factor)

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        yield f"reward = {self.scorer.formula}; latent gradient: {config.rl.latent_gradient}"
        yield f"A rollout has at most {plan.first_stage} thoughts"

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        """Scores the worked solution, so that the user's rewards have run once."""
        spec, size = specs[-1], config.rl.group_size
        output, steps = text_after_thoughts((), problem.answer or "0"), list(problem.steps or ())
        (tokens,) = spec.policy.encode_targets([output])
        latents = torch.randn(len(steps), spec.settings.per_thought, spec.policy.config.hidden_size)
        gold = _Gold(output, tokens, steps if self.needs_explainer else None, len(steps), latents)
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
