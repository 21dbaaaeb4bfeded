"""Decide, before any weights load, where a run starts: afresh or from its newest checkpoint."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ds_latent.common.errors import UserError
from ds_latent.config.inheritance import OF_THE_MODEL, filled_in
from ds_latent.config.presets import BARE_PRESET
from ds_latent.config.schema import Config, LatentConfig, Precision
from ds_latent.data.seen import read_seen
from ds_latent.data.training_data import Validation
from ds_latent.model.io.folder import (
    explainer_source,
    is_model_folder,
    read_spec,
    refuse_run_folder,
)
from ds_latent.model.io.weights import has_no_weights
from ds_latent.model.part_records import BUILT_IN_PARTS, missing_part
from ds_latent.model.parts import MODEL_KINDS
from ds_latent.model.settings import ModelSettings, recorded_matcher
from ds_latent.model.spec import ModelSpec
from ds_latent.runs.checkpoints import FROZEN, Checkpoint, Checkpoints
from ds_latent.runs.resume import resumed_config
from ds_latent.runs.run_folder import RunFolder
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.lengths import explanation_room, longest_problems
from ds_latent.trainer.schedules import Plan


@dataclass(frozen=True)
class Start:
    """Plain data, which rank 0 works out and sends to the others."""

    config: Config
    """With every default filled in."""
    settings: ModelSettings
    plan: Plan
    seen: np.ndarray | None
    """The hashes of the questions that the starting model was trained on."""
    checkpoint: Checkpoint | None = None
    replaced: tuple[str, ...] = ()
    """The kinds of part that this run has in place of its starting model's."""

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def precision(self) -> Precision:
        return cast(Precision, self.config.engine.precision)

    def validation(self, inputs: Inputs) -> Validation:
        return inputs.data.validation(self.seen, self.config.eval.max_problems)

    def read_spec(self, inputs: Inputs, frozen: Path) -> ModelSpec:
        return _with_parts(ModelSpec.read(frozen, self.settings), inputs)

    def state(self, inputs: Inputs, settings: ModelSettings) -> dict[str, Any]:
        """What a checkpoint must hold for a resume and for an export."""
        return {
            "command": inputs.command,
            "config": self.config.flat(),
            **inputs.facts,
            "cut_by_rank": inputs.data.cut.by_rank,
            "plan": asdict(self.plan),
            "settings": asdict(settings),
        }


def find_start(
    inputs: Inputs, checkpoints: Checkpoints, auto_precision: Precision, warn: Callable[[str], None]
) -> tuple[Start, ModelSpec]:
    """Writes nothing, but for mending a checkpoint from the spare."""
    if checkpoint := checkpoints.newest(warn):
        start = _resumed_start(inputs, checkpoint)
        return start, start.read_spec(inputs, checkpoint.folder / FROZEN)
    model = inputs.config.model
    RunFolder(inputs.config.run.dir).require_unsaved(checkpoints, [model.path, model.explainer])
    return fresh_start(inputs, auto_precision)


def fresh_start(inputs: Inputs, auto_precision: Precision) -> tuple[Start, ModelSpec]:
    config, data, method = inputs.config, inputs.data, inputs.method
    source, is_trained = _source_spec(inputs), is_model_folder(Path(config.model.path))
    preset, last = config.sft.method if inputs.command == "sft" else None, source.settings.method
    if inputs.command == "sft" and not preset and last not in (None, BARE_PRESET):
        raise UserError(
            f"{config.model.path} was trained with `--method {last}`. Name that method again, "
            "or another."
        )
    has_thought = is_trained and source.settings.stage > 0
    spec = _configured(source, config, preset, has_thought)
    inputs.grader.require_choice(config.model.path, source.settings.matcher, "reward.matcher")
    inherited = {kind: r for kind, r in source.settings.parts.items() if kind in MODEL_KINDS}
    if preset not in (None, last) or not is_trained:
        inherited = {part.kind: part.record() for part in method.model_parts(config)}
    settings = replace(
        spec.settings,
        parts=inherited | inputs.records,
        method=preset or last,
        matcher=recorded_matcher(config.reward.matcher),
    )
    seen = data.seen_by(source.seen, settings.hold_outs)
    spec = _with_parts(replace(spec, settings=settings, seen=seen), inputs)
    spec = spec if has_thought else method.fit(config, data, spec)
    settings = spec.settings

    stage = settings.stage if is_trained else None
    plan, known = method.plan(config, data, inputs.order, spec, stage)
    of_model = {key: getattr(settings, key.partition(".")[2]) for key in OF_THE_MODEL}
    of_model |= {"prompt.template": None} if settings.is_chat else {}
    config = filled_in(
        inputs.command, config, {**of_model, "engine.precision": auto_precision, **known}
    )
    replaced = source.differing_parts(spec) if is_trained else ()
    start = Start(config, settings, plan, seen, replaced=replaced)
    _check(inputs, start, spec.at_stage(plan.stage(plan.horizon)))
    return start, spec


def _configured(
    source: ModelSpec, config: Config, preset: str | None, has_thought: bool
) -> ModelSpec:
    """A model that has never thought can learn to in any way, and a preset may change its heads."""
    if preset and not has_thought:
        usual = {name: getattr(ModelSettings(), name) for name in LatentConfig.model_fields}
        source = replace(source, settings=replace(source.settings, **usual))
    spec = source.configured(config)
    for name in ("per_thought", *["heads"] * (not preset)) if has_thought else ():
        if (wanted := getattr(spec.settings, name)) != (trained := getattr(source.settings, name)):
            remedy = f"Set it to {trained}" if preset else "Leave the setting out"
            raise UserError(
                f"latent.{name} is {wanted}, but {config.model.path} was trained with {trained}. "
                f"{remedy}."
            )
    return spec


def _resumed_start(inputs: Inputs, checkpoint: Checkpoint) -> Start:
    config = resumed_config(inputs.command, inputs.config, inputs.facts, checkpoint)
    # A later checkpoint may have been moved away, and its records and model must not follow it.
    if inputs.target < (reached := max(checkpoint.step, RunFolder(config.run.dir).last_saved())):
        raise UserError(
            f"the target is step {inputs.target}, but {config.run.dir} is already at step "
            f"{reached}. Raise the target, or choose a new run.dir."
        )
    state = checkpoint.state
    plan = Plan(**state["plan"]).shortened(config.train, checkpoint.step, inputs.target)
    settings = ModelSettings(
        **state["settings"] | {"matcher": recorded_matcher(config.reward.matcher)}
    )
    seen = inputs.data.seen_by(read_seen(checkpoint.folder / FROZEN), settings.hold_outs)
    return Start(config, settings, plan, seen, checkpoint)


def _check(inputs: Inputs, start: Start, spec: ModelSpec) -> None:
    """`spec` is at the last stage that the run reaches."""
    data, method, evaluated = inputs.data, inputs.method, start.validation(inputs).problems
    lacks_thoughts = method.needs_thoughts and not spec.spells_thoughts
    if method.needs_explainer or lacks_thoughts:
        if not spec.explainer:
            raise UserError(
                f"{start.config.model.path} has no explainer: {method.without_explainer}"
            )
        explanation_room(spec)
    longest = longest_problems(data, spec)
    spec.check_fit([problem.origin for problem in longest.train], method.lengths(longest, spec))
    spec.check_questions([p.origin for p in evaluated], [p.question for p in evaluated])
    method.check(start.config, data, spec)


def _with_parts(spec: ModelSpec, inputs: Inputs) -> ModelSpec:
    parts = dict(inputs.model_parts)
    for kind in spec.settings.parts.keys() & MODEL_KINDS - parts.keys():
        record = spec.settings.parts[kind]
        if not (ours := BUILT_IN_PARTS.get(record.name)):
            raise missing_part(inputs.config.model.path, kind, record, f"parts.{kind}")
        parts[kind] = ours(**record.options)
    return replace(spec, parts=parts)


def _source_spec(inputs: Inputs) -> ModelSpec:
    model, method = inputs.config.model, inputs.method
    if not is_model_folder(Path(model.path)):
        refuse_run_folder(Path(model.path))
        for source in filter(None, (model.path, model.explainer)):
            if model.lora_rank and has_no_weights(source):
                raise UserError(f"model.lora_rank: {source} holds no weights to adapt")
        reads = method.needs_explainer or method.needs_thoughts
        explainer = explainer_source(model) if reads else None
        return ModelSpec.of_language_models(model.path, explainer, model.explainer_layers)
    spec = read_spec(Path(model.path))
    if method.needs_explainer and method.trains_explainer and not spec.explainer:
        return spec.with_explainer(explainer_source(model), model.explainer_layers)
    for key in ("explainer", "explainer_layers"):
        if getattr(model, key):
            cause = (
                "brings its own explainer" if spec.explainer else "gets no explainer in this run"
            )
            raise UserError(f"model.{key}: the model folder {model.path} {cause}")
    # One that should learn along and does not would misread the new thoughts.
    is_left_behind = method.trains_explainer and not method.needs_explainer
    return replace(spec, explainer=None) if is_left_behind else spec
