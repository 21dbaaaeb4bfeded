"""What the methods share that learn from the gold answer, with one rollout a problem."""

from collections.abc import Sequence
from dataclasses import replace

from ds_latent.common.errors import UserError
from ds_latent.config.schema import SETTINGS, Config
from ds_latent.data.outputs import answered
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.rollouts.method import RolloutMethod
from ds_latent.methods.rollouts.records import rollout_line, rollout_metrics
from ds_latent.methods.rollouts.rollout import Rollout
from ds_latent.methods.spelling import check_answers, check_mark
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.lengths import token_counts
from ds_latent.trainer.method import Outcome

# Their defaults do nothing here either, and anything else would be ignored in silence.
_GRPO_ONLY = (
    "rl.group_size",
    "rl.updates_per_step",
    "rl.epochs",
    "rl.latent_gradient",
    "rl.clip",
    "rl.clip_high",
    "rl.scale_advantages",
    "rl.loss_average",
    "rl.kl_weight",
    "rl.balance",
    "reward.accuracy",
    "reward.format",
    "reward.coherence",
    "reward.thought_penalty",
    "reward.functions",
)


class AnswerMethod(RolloutMethod):
    def group_size(self, config: Config) -> int:
        return 1

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        given = config.flat()
        for key in _GRPO_ONLY:
            if given[key] != SETTINGS[key].default:
                raise UserError(
                    f"{key} is for `rl.objective: grpo`. This objective learns from the gold "
                    "answer alone; leave the setting out."
                )
        super().configure(config, data, grader)

    def check(self, config: Config, data: TrainingData, spec: ModelSpec) -> None:
        check_mark(spec)
        check_answers(data.train, spec)

    def lengths(self, data: TrainingData, spec: ModelSpec) -> list[int]:
        golds = (count + spec.limits.max_latents for count in token_counts(data, spec, answered))
        return list(map(max, super().lengths(data, spec), golds))


def with_rollouts(
    outcome: Outcome, rollouts: Sequence[Rollout], used: Sequence[Rollout]
) -> Outcome:
    """The outcome of an update on one example for each of `used`, with the step's records."""
    for rollout, rank in zip(used, outcome.ranks, strict=True):
        rollout.update_rank = rank
    metrics = outcome.metrics | rollout_metrics(rollouts) | {"tied_groups": None}
    return replace(outcome, metrics=metrics, rollout_lines=list(map(rollout_line, rollouts)))
