"""What the trainer asks of a method, and what it hands it for each step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from ds_latent.common.stopwatch import Stopwatch
from ds_latent.config.schema import Command, Config
from ds_latent.data.problems import Problem
from ds_latent.data.schedule import Schedule
from ds_latent.data.training_data import TrainingData
from ds_latent.model.parts import Part
from ds_latent.model.replay import Forcing, Replay, replay
from ds_latent.model.spec import ModelSpec
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.lengths import token_counts
from ds_latent.trainer.schedules import Plan
from ds_latent.trainer.terms import Example

if TYPE_CHECKING:
    from ds_latent.trainer.learner import Learner


@dataclass(frozen=True)
class Step:
    """One step's work, the same on every rank."""

    number: int
    """From 1."""
    problems: Sequence[Problem]
    """The whole batch, not this rank's share."""
    lr: float
    target: int
    starts_stage: bool
    starts_epoch: bool
    watch: Stopwatch
    horizon: int
    """The target that the schedules were planned for. Raising the target leaves it."""
    is_worst_case: bool = False
    """`ds-latent check` wants the most that a step can cost, so skip no work."""


@dataclass(frozen=True)
class Outcome:
    """One step's result, the same on every rank."""

    metrics: dict[str, float | None]
    grad_norms: list[float | None]
    """One for each update; None where the gradient was not finite and the update was skipped."""
    positions: int = 0
    """Tokens and latents that the step trained on or sampled, with each prompt counted once."""
    imbalance: float | None = None
    """The busiest rank's load in the update, over the mean."""
    ranks: Sequence[int] = ()
    """From `learner.minimise`: where each example was trained on."""
    rollout_lines: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Method(Part):
    """What a step does with its problems. Only `command` and `step` have no default.

    The defaults suit a method that learns from the model's own rollouts, at a fixed stage.
    """

    kind = "method"
    command: ClassVar[Command]
    """The command that runs it. That decides the defaults, and what the data must hold."""
    headline: ClassVar[str] = "loss"
    """The metric that the progress bar shows."""

    # `configure` may change these.
    needs_explainer = False
    needs_thoughts = False
    """As text: from the explainer, or from latents that spell them."""
    wants_explainer = False
    """It reads thoughts if the model has an explainer, and does without one too."""
    trains_explainer = False
    needs_reference = False
    """A frozen copy of the starting policy."""
    needs_layers = False
    """`replay.layers`: the hidden states of every layer."""
    replays = 1
    """How many passes over a micro-batch it keeps for one backward pass."""
    without_explainer = "use a method that needs none"
    """The remedy to suggest for a model that has no explainer."""

    losses: nn.ModuleDict
    """The user's loss terms, by name. The trainer fills it in."""

    def configure(self, config: Config, data: TrainingData, grader: Grader) -> None:
        """Read the settings, and refuse bad ones, before any model loads."""

    def model_parts(self, config: Config) -> list[Part]:
        """The latent, stop rule or loop that a plain LM gets, unless the user gives another."""
        return []

    def fit(self, config: Config, data: TrainingData, spec: ModelSpec) -> ModelSpec:
        """Suit a model that has never thought to the data."""
        return spec

    def plan(
        self,
        config: Config,
        data: TrainingData,
        order: Schedule,
        spec: ModelSpec,
        stage: int | None,
    ) -> tuple[Plan, Mapping[str, Any]]:
        """A new run's stages, and the values of the settings that it left to the method.

        `stage` is the one that the starting model reached; None for a plain LM.
        """
        if stage is None or config.latent.max_thoughts is not None:
            stage = spec.settings.max_thoughts
        return Plan(order.target(config.train), stage, []), {"latent.max_thoughts": stage}

    def check(self, config: Config, data: TrainingData, spec: ModelSpec) -> None:
        """Refuse a model that does not suit the method or the data. `spec` is at the last stage."""

    def lengths(self, data: TrainingData, spec: ModelSpec) -> list[int]:
        """The most positions that each training problem can take."""
        return [count + spec.rollout_length for count in token_counts(data, spec)]

    def describe(self, config: Config, data: TrainingData, plan: Plan) -> Iterator[str]:
        """Lines for the start of the log."""
        yield from ()

    def preview(self, config: Config, problem: Problem, specs: list[ModelSpec]) -> Iterator[str]:
        """Lines for `--dry-run`. `specs` are at the first stage and, if it differs, the last."""
        (prompt,) = specs[-1].prompts([problem.question])
        yield f"  prompt    {specs[-1].policy.tokenizer.decode(prompt)!r}"

    def start(self, learner: "Learner") -> None:
        """Called once the engines run, before a job's first step."""

    def replay(self, learner: "Learner", examples: Sequence[Example], step: Step) -> Replay:
        """A micro-batch's forward pass in `learner.minimise`."""
        return replay(
            learner.reasoner.policy,
            learner.spec.limits,
            [example.trajectory for example in examples],
            forcing=self.forcing(learner, examples, step),
            asides=[example.aside for example in examples],
            layers=self.needs_layers,
        )

    def forcing(
        self, learner: "Learner", examples: Sequence[Example], step: Step
    ) -> Forcing | None:
        """What that pass feeds in place of running the latent loop."""
        return None

    def step(self, learner: "Learner", step: Step) -> Outcome:
        """Runs on every rank, and must make the same calls to the learner on each."""
        raise NotImplementedError
