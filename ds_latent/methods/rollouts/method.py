"""A method that samples rollouts, reads their thoughts with a frozen explainer, and scores them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config
from ds_latent.data.schedule import Schedule
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.rollouts.anchor import AnchorLoss
from ds_latent.methods.rollouts.records import KEYS
from ds_latent.methods.rollouts.rollout import Rollout
from ds_latent.model.decoding import Request
from ds_latent.model.io.names import POLICY
from ds_latent.model.io.weights import LM_PREFIX
from ds_latent.model.noise import noise_key
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Scorer
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Method, Step
from ds_latent.trainer.schedules import Plan


class RolloutMethod(Method):
    command = "rl"
    usual_anchor_weight: ClassVar[float] = 0.0
    usual_head_lr_factor: ClassVar[float] = 0.1
    trusts_explainer: ClassVar[bool] = False
    """It teaches the explainer's readings even without an anchor."""

    def group_size(self, config: Config) -> int:
        return config.rl.group_size

    def requests(self, learner: Learner, step: Step) -> list[Request]:
        """A group for each of this rank's problems."""
        seed, samples = learner.config.run.seed, range(self.group_size(learner.config))
        places = range(learner.world.rank, len(step.problems), learner.world.size)
        prompts = learner.spec.prompts([step.problems[place].question for place in places])
        return [
            Request(place, prompt, [noise_key(seed, step.number, place, n) for n in samples])
            for place, prompt in zip(places, prompts, strict=True)
        ]

    def collect(self, learner: Learner, step: Step) -> list[Rollout]:
        """Sample and score this rank's groups."""
        world, size = learner.world, self.group_size(learner.config)
        with step.watch.phase("generate"):
            said = learner.roll_out(self.requests(learner, step), learner.config.rl.temperature)
        with step.watch.phase("explain"):
            learner.explain(said)
        with step.watch.phase("reward"):
            pairs = [(step.problems[g.trajectory.group], g) for g in said]
            rewards = world.each(lambda: self.scorer(pairs, size))
        if step.is_worst_case:
            rewards = [replace(reward, score=row % 2) for row, reward in enumerate(rewards)]
        return [
            Rollout(step.number, g.trajectory.group, row % size, problem, g, reward, world.rank)
            for row, ((problem, g), reward) in enumerate(zip(pairs, rewards, strict=True))
        ]

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        self.scorer = Scorer(config.reward, grader, data.train, KEYS)
        weight = config.rl.anchor_weight
        self.anchor_weight = self.usual_anchor_weight if weight is None else weight
        if self.anchor_weight:
            self.losses["anchor_loss"] = AnchorLoss(self.anchor_weight)
            self.without_explainer = "set rl.anchor_weight to 0; sft.explainer_weight trains one"

    def plan(
        self,
        config: Config,
        data: TrainingData,
        order: Schedule,
        spec: ModelSpec,
        stage: int | None,
    ) -> tuple[Plan, Mapping[str, Any]]:
        if (self.anchor_weight or self.trusts_explainer) and stage is None:
            otherwise = "" if self.trusts_explainer else ", or set rl.anchor_weight to 0"
            raise UserError(
                f"{config.model.path} is a plain LM, with no trained explainer to read thoughts. "
                f"Start from an SFT model{otherwise}."
            )
        plan, known = super().plan(config, data, order, spec, stage)
        return plan, {**known, "rl.head_lr_factor": self.usual_head_lr_factor}

    def start(self, learner: Learner) -> None:
        def is_head(name: str) -> bool:
            return name.startswith(f"{POLICY}.") and not name.startswith(f"{POLICY}.{LM_PREFIX}")

        if (factor := learner.config.rl.head_lr_factor) not in (None, 1):
            learner.engine.scale_lr(is_head, factor)

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        yield f"A rollout has at most {plan.first_stage} thoughts"
