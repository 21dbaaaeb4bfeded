"""Think freely, then raise the likelihood of the gold answer through the latents.

With a known answer there is no need to sample one, so one rollout a problem is enough and no group
is tied. The rollout decides how long the model thinks, and gives the readings for the anchor.
"""

from collections.abc import Iterator
from dataclasses import replace

from ds_latent.config.schema import Config
from ds_latent.data.outputs import answered
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.likelihood.objective import GoldLoss
from ds_latent.methods.rollouts.answers import AnswerMethod, with_rollouts
from ds_latent.methods.rollouts.rollout import Rollout, gather_rollouts
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Outcome, Step
from ds_latent.trainer.schedules import Plan
from ds_latent.trainer.terms import Example


class Likelihood(AnswerMethod):
    usual_anchor_weight = 1.0
    wants_explainer = True

    def step(self, learner: Learner, step: Step) -> Outcome:
        rollouts = gather_rollouts(learner.world, self.collect(learner, step))
        with step.watch.phase("data"):
            examples = self.examples(learner.spec, rollouts)
        outcome = learner.minimise(step, examples, {"gold_loss": GoldLoss()})
        return with_rollouts(outcome, rollouts, rollouts)

    def examples(self, spec: ModelSpec, rollouts: list[Rollout]) -> list[Example]:
        """The gold answer is tried after the rollout's thoughts, after one fewer and one more."""
        golds = spec.policy.encode_targets([answered(rollout.problem) for rollout in rollouts])
        reach, limits, examples = int(spec.stops_early), spec.limits, []
        for rollout, gold in zip(rollouts, golds, strict=True):
            own = rollout.generation.trajectory
            # A model that thinks is never taught to skip it.
            fewest = max(own.n_thoughts - reach, min(own.n_thoughts, 1))
            most = min(own.n_thoughts + reach, limits.thought_limit)
            tries = [replace(own, n_thoughts=n, tokens=gold) for n in range(fewest, most + 1)]
            thinking = replace(own, n_thoughts=most, tokens=[])
            example = rollout.as_example(limits)
            examples.append(replace(example, trajectory=thinking, continuations=tries))
        return examples

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        super().configure(config, data, grader)
        self.needs_explainer = bool(self.anchor_weight)

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        yield f"Raising the gold answer's likelihood; anchor weight {self.anchor_weight:g}"
        yield from super().describe(config, data, plan)

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        yield from super().preview(config, problem, specs)
        yield f"  target    {answered(problem)!r}"
