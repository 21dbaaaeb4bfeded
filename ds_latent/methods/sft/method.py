"""Supervised training with Coconut's curriculum and ATP-Latent's loss.

At stage k, a problem's first k steps become thoughts and the rest stay text. The loss is the text's
cross-entropy, the explainer's on each thought, the stop rule's, and the latents' KL to their prior.
Gradients flow through the whole latent loop. forcing.py and transplant.py have the two remedies
that make an answer depend on its thoughts.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ds_latent.common.averages import mean
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config, SftConfig
from ds_latent.data.outputs import answered, worked
from ds_latent.data.problems import Problem
from ds_latent.data.schedule import Schedule
from ds_latent.data.training_data import TrainingData
from ds_latent.methods.losses import ExplainerLoss, PriorLoss, StopLoss, TextLoss
from ds_latent.methods.sft.curriculum import plan_curriculum, stage_range
from ds_latent.methods.sft.examples import divide_steps, make_examples
from ds_latent.methods.sft.forcing import (
    CodeLoss,
    crowding,
    force_codes,
    require_codes,
    with_room_for_steps,
)
from ds_latent.methods.sft.stretching import join_problems, skip_positions
from ds_latent.methods.sft.transplant import Hosts, TransplantLoss, ends_with_answer
from ds_latent.methods.spelling import check_mark, check_worked
from ds_latent.model.codes import CodedLatent, CodeHead
from ds_latent.model.parts import Part
from ds_latent.model.replay import Forcing
from ds_latent.model.spec import ModelSpec
from ds_latent.model.text import END_LATENT
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.lengths import explanation_room, token_counts
from ds_latent.trainer.method import Method, Outcome, Step
from ds_latent.trainer.schedules import Plan
from ds_latent.trainer.terms import Example, LossTerm

_SAMPLE = 1000


class Sft(Method):
    command = "sft"
    trains_explainer = True
    writes_steps = False
    """It teaches the steps as text even to a model that has no thoughts."""

    def step(self, learner: Learner, step: Step) -> Outcome:
        sft = learner.config.sft
        with step.watch.phase("data"):
            examples = self.examples(learner, step)
        if {"stage": step.starts_stage, "epoch": step.starts_epoch}.get(sft.reset_optimizer):
            learner.engine.reset_optimizer()
        outcome = learner.minimise(step, examples, self.terms(learner), sft.dropout)
        if step.number == 1:
            outcome.warnings.extend(crowding(examples, learner.spec))
        return outcome

    def forcing(self, learner: Learner, examples: Sequence[Example], step: Step) -> Forcing | None:
        if min(step.number, step.horizon) > _last_forced_step(learner.config.sft, step.horizon):
            return None
        return force_codes(examples, learner.reasoner)

    def examples(self, learner: Learner, step: Step) -> list[Example]:
        spec, sft, seed, hosts = learner.spec, learner.config.sft, learner.config.run.seed, None
        if sft.transplant:
            hosts = Hosts(self.problems, spec, seed, step.number, len(step.problems))
        problems = join_problems(step.problems, spec) if sft.stretch else step.problems
        examples = make_examples(problems, spec, seed, step.number, hosts, sft.stage_mixing)
        return [skip_positions(e, spec, seed, step.number) if sft.stretch else e for e in examples]

    def terms(self, learner: Learner) -> dict[str, LossTerm | None]:
        """By their keys in the metrics. None for one that this model lacks."""
        sft, spec = learner.config.sft, learner.spec
        terms: dict[str, LossTerm | None] = {
            "text_loss": TextLoss(),
            "explainer_loss": ExplainerLoss(sft.explainer_weight) if self.needs_explainer else None,
            "stop_loss": StopLoss() if spec.stops_early else None,
            "kl": PriorLoss(sft.kl_weight) if spec.latent.has_density else None,
        }
        if isinstance(spec.latent, CodedLatent) and "loop" not in spec.parts:
            terms |= {"kl": None, "code_loss": CodeLoss(sft.code_weight)}
        return terms | ({"transplant_loss": TransplantLoss()} if sft.transplant else {})

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        self.problems, self.needs_explainer = data.train, config.sft.explainer_weight > 0
        wants_thoughts = config.latent.max_thoughts != 0 and config.sft.first_stage != 0
        if (wants_thoughts or self.writes_steps) and not any(p.steps for p in data.train):
            raise UserError(
                "no problem in data.train has a step, so SFT would teach no thought. Give "
                "`steps`, or mark them as <<...>> in a GSM8K answer. To train on answers alone, "
                "use `--method no-cot`."
            )

    def model_parts(self, config: Config) -> list[Part]:
        return [CodeHead()] if config.sft.forced_share else []

    def fit(self, config: Config, data: TrainingData, spec: ModelSpec) -> ModelSpec:
        return spec if config.latent.per_thought else with_room_for_steps(spec, _sample(data))

    def plan(
        self,
        config: Config,
        data: TrainingData,
        order: Schedule,
        spec: ModelSpec,
        stage: int | None,
    ) -> tuple[Plan, Mapping[str, Any]]:
        cap = spec.settings.max_thoughts
        # Codes need no curriculum.
        usual_first = cap if config.sft.forced_share else 1 if stage is None else stage
        first, last = stage_range(config.sft, usual_first, cap)
        longest = max(len(problem.steps or ()) for problem in data.train)
        plan = plan_curriculum(config.sft, order, order.target(config.train), first, last, longest)
        return plan, {"sft.first_stage": first}

    def check(self, config: Config, data: TrainingData, spec: ModelSpec) -> None:
        if config.sft.forced_share:
            require_codes(spec, "sft.forced_share")
        check_mark(spec)
        check_worked(data, spec, self._teaches_steps(spec))
        text, room = spec.explainer, explanation_room(spec)
        # An explainer with the policy's context has room for whatever fits the policy.
        if text and room and text.context < (spec.policy.context or math.inf):  # type: ignore[operator]
            for problem in data.train:
                steps, _ = divide_steps(problem, spec, spec.settings.stage)
                if (longest := max(map(len, text.encode_targets(steps)), default=0)) > room:
                    raise UserError(
                        f"{problem.origin}: a thought stands for {longest} tokens, and the "
                        f"explainer has room for {room}. Shorten or remove it."
                    )

    def lengths(self, data: TrainingData, spec: ModelSpec) -> list[int]:
        counts = token_counts(data, spec, worked if self._teaches_steps(spec) else answered)
        latents = spec.limits.max_latents
        return [count + latents for count in counts]

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        starts = {step: k for k, step in enumerate([1, *plan.stage_starts], plan.first_stage)}
        yield "Curriculum: " + ", ".join(f"stage {k} from step {s}" for s, k in starts.items())
        if mixing := config.sft.stage_mixing:
            yield f"A problem is taught at an earlier stage {mixing:.0%} of the time"
        order = Schedule(config.run.seed, len(data.train), config.train.batch_size)
        pace = config.sft.steps_per_stage or order.steps_in(config.sft.epochs_per_stage or 0)
        if len(plan.stage_starts) * pace >= plan.horizon:
            yield "The pace in the settings would not reach the last stage, so this one is faster"
        if forced := _last_forced_step(config.sft, plan.horizon):
            span = f"up to step {forced}, then the latent loop"
            yield f"Forced codes {span if forced < plan.horizon else 'throughout'}"
        if config.sft.transplant and (kept := mean(not ends_with_answer(p) for p in _sample(data))):
            yield f"{kept:.1%} of answers are not transplanted, since no last step ends with them"
        if config.sft.stretch:
            yield "Problems are stretched, by joining some and by skipping positions"
        if stepless := sum(problem.steps == () for problem in data.train):
            yield f"{stepless} problems have no steps, and teach the model to answer at once"

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        for spec in specs:
            (example,) = make_examples([problem], spec, seed=0, step=1)
            trajectory = example.trajectory
            yield f"At stage {spec.settings.stage}:"
            yield from super().preview(config, problem, [spec])
            yield f"  thoughts  {trajectory.n_thoughts}, of {spec.limits.per_thought} latents each"
            text = spec.explainer
            steps = map(text.decode, example.explanations) if text else example.thoughts
            yield from (f"            {step!r}" for step in steps if step)
            yield f"  text      {END_LATENT + spec.policy.tokenizer.decode(trajectory.tokens)!r}"
            yield from crowding([example], spec)
        if config.sft.transplant and ends_with_answer(problem):
            yield "Once all its steps are thoughts, its answer is scored behind another question"

    def _teaches_steps(self, spec: ModelSpec) -> bool:
        return self.writes_steps or spec.settings.max_thoughts > 0


def _sample(data: TrainingData) -> Sequence[Problem]:
    return data.train[:: math.ceil(len(data.train) / _SAMPLE)]


def _last_forced_step(sft: SftConfig, horizon: int) -> int:
    return round(sft.forced_share * horizon)
