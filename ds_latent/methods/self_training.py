"""Self-training: a rollout that reaches the gold answer becomes a worked problem.

Its thoughts are read as steps, and their codes are forced as in SFT. This is STaR
(arXiv 2203.14465) on latents. A problem that comes with steps is taught those, which keeps chains
that were right by luck from taking over. Prompts skip positions, as in stretched SFT.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ds_latent.common.averages import mean
from ds_latent.common.errors import UserError
from ds_latent.config.schema import SETTINGS, Config
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.losses import StopLoss, TextLoss
from ds_latent.methods.rollouts.answers import AnswerMethod, with_rollouts
from ds_latent.methods.rollouts.rollout import Rollout, gather_rollouts
from ds_latent.methods.sft.examples import make_examples
from ds_latent.methods.sft.forcing import CodeLoss, force_codes, require_codes
from ds_latent.methods.sft.stretching import skip_positions
from ds_latent.model.replay import Forcing
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Outcome, Step
from ds_latent.trainer.schedules import Plan
from ds_latent.trainer.terms import Example

_NAME = "rl.objective self-training"
_PATIENCE = 10


class SelfTraining(AnswerMethod):
    headline = "kept"
    needs_thoughts = True
    without_explainer = "self-training needs one to read the thoughts as steps"
    usual_head_lr_factor = 1.0
    trusts_explainer = True
    idle_steps = 0

    def step(self, learner: Learner, step: Step) -> Outcome:
        rollouts = gather_rollouts(learner.world, self.collect(learner, step))
        with step.watch.phase("data"):
            used = [r for r in rollouts if r.problem.steps or step.is_worst_case or _is_kept(r)]
            worked = [
                replace(r.problem, steps=r.problem.steps or tuple(r.generation.thoughts or ()))
                for r in used
            ]
            spec, seed = replace(learner.spec, explainer=None), learner.config.run.seed
            examples = make_examples(worked, spec, seed, step.number)
            examples = [skip_positions(example, spec, seed, step.number) for example in examples]
        code_loss = CodeLoss(SETTINGS["sft.code_weight"].default)
        terms = {"text_loss": TextLoss(), "stop_loss": StopLoss(), "code_loss": code_loss}
        outcome = learner.minimise(step, examples, terms)
        if not used:
            outcome.metrics.update(dict.fromkeys(outcome.metrics))
        unworked = [rollout for rollout in rollouts if not rollout.problem.steps]
        outcome.metrics["kept"] = kept = mean(map(_is_kept, unworked))
        self.idle_steps = 0 if kept != 0 else self.idle_steps + 1
        if self.idle_steps == min(_PATIENCE, step.target):
            outcome.warnings.append(_why_idle(unworked, self.idle_steps))
        return with_rollouts(outcome, rollouts, used)

    def forcing(self, learner: Learner, examples: Sequence[Example], step: Step) -> Forcing:
        return force_codes(examples, learner.reasoner)

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        if config.rl.anchor_weight:
            raise UserError(f"{_NAME} teaches the explainer's readings; leave rl.anchor_weight out")
        super().configure(config, data, grader)

    def check(self, config: Config, data: TrainingData, spec: ModelSpec) -> None:
        require_codes(spec, _NAME)
        if not spec.stops_early:
            raise UserError(f"{_NAME} needs a rule that can stop early")
        super().check(config, data, spec)

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        yield "Training on the rollouts whose answer is right and whose thoughts add up"
        yield from super().describe(config, data, plan)


def _is_kept(rollout: Rollout) -> bool:
    """Right, with every thought read in full, and either no equation or a chain of true ones."""
    grade, said = rollout.reward.grade, rollout.generation
    is_read = bool(said.thoughts) and all(said.thoughts or ()) and not said.truncated_thoughts
    adds_up = not grade.n_equations or grade.true_equations == grade.coherence == 1
    return grade.accuracy == 1 and is_read and adds_up


def _why_idle(rollouts: Sequence[Rollout], steps: int) -> str:
    right = [rollout.generation for rollout in rollouts if rollout.reward.grade.accuracy]
    cause = "their thoughts do not read as a chain of true steps"
    if not right:
        cause = "no answer is right; add easier problems"
    elif any(said.truncated_thoughts for said in right):
        cause = "explanations are cut off; raise prompt.max_explanation_tokens"
    return f"Warning: no rollout was kept for {steps} steps, so nothing is learnt: {cause}."
