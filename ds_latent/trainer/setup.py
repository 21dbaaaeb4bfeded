"""Decide, before any weights load, where a run starts: afresh or from its newest checkpoint."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_config
from ds_latent.config.schema import Config, Precision
from ds_latent.methods.lengths import check_lengths
from ds_latent.model.io.folder import is_model_folder, read_spec, refuse_run_folder
from ds_latent.model.settings import ModelSettings
from ds_latent.model.spec import ModelSpec
from ds_latent.runs.checkpoints import Checkpoint
from ds_latent.runs.resume import differences, experiment
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.schedules import Plan, plan_curriculum, target_step
from ds_latent.trainer.spelling import check_spelling

# Settings from the model, the machine or the first start, with the value that leaves them open.
_INHERITED = {
    "latent.per_thought": None,
    "latent.max_thoughts": None,
    "latent.heads": None,
    "prompt.template": None,
    "prompt.max_answer_tokens": None,
    "prompt.max_explanation_tokens": None,
    "sft.first_stage": None,
    "rl.head_lr_factor": None,
    "engine.precision": "auto",
}
_HEAD_LR_FACTOR = 0.1
# What a checkpoint in format 1 was trained with, and does not say.
_FORMAT_1 = {"latent.heads": True, "rl.head_lr_factor": 1.0}


@dataclass(frozen=True)
class Start:
    config: Config
    """With every default filled in."""
    settings: ModelSettings
    plan: Plan
    checkpoint: Checkpoint | None = None

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def precision(self) -> Precision:
        return cast(Precision, self.config.engine.precision)

    def state(self, inputs: Inputs, settings: ModelSettings) -> dict[str, Any]:
        """What a checkpoint must hold for `resumed_start` and for an export."""
        return {
            "command": inputs.command,
            "config": self.config.flat(),
            "data": inputs.fingerprints,
            "plan": asdict(self.plan),
            "settings": asdict(settings),
        }


def fresh_start(inputs: Inputs, auto_precision: Precision) -> tuple[Start, ModelSpec]:
    config, source = inputs.config, _source_spec(inputs)
    spec = source.configured(config)
    settings, is_trained = spec.settings, is_model_folder(Path(config.model.path))
    for name in ("per_thought", "heads") if is_trained else ():
        if (wanted := getattr(settings, name)) != (trained := getattr(source.settings, name)):
            raise UserError(
                f"latent.{name} is {wanted}, but {config.model.path} was trained "
                f"with {trained}. Leave the setting out."
            )
    horizon = target_step(config.train, inputs.schedule)
    resolved: dict[str, Any] = {
        "latent.per_thought": settings.per_thought,
        "latent.max_thoughts": settings.max_thoughts,
        "latent.heads": settings.heads,
        "prompt.template": None if settings.is_chat else settings.template,
        "prompt.max_answer_tokens": settings.max_answer_tokens,
        "prompt.max_explanation_tokens": settings.max_explanation_tokens,
        "rl.head_lr_factor": _HEAD_LR_FACTOR,
        "engine.precision": auto_precision,
    }
    if inputs.command == "sft":
        plan = _curriculum(inputs, settings, settings.stage if is_trained else 1, horizon)
        resolved["sft.first_stage"] = plan.first_stage
    else:
        needs_density = config.rl.latent_gradient in ("score", "mixed") or config.rl.kl_weight
        if needs_density and not settings.heads:
            raise UserError(
                f"{config.model.path} has no latent head, so its latents have no density: use "
                "rl.latent_gradient pathwise or none, and no rl.kl_weight"
            )
        plan = Plan(horizon, settings.stage if is_trained else settings.max_thoughts, [])
    check_lengths(inputs, spec.at_stage(plan.stage(horizon)))
    check_spelling(inputs, spec)
    settings = replace(
        settings, hold_outs={inputs.whole_fingerprint: inputs.cut} | settings.hold_outs
    )
    return Start(_filled_in(inputs, resolved), settings, plan), spec


def resumed_start(inputs: Inputs, checkpoint: Checkpoint) -> Start:
    state = checkpoint.state
    before = load_config(inputs.command, None, _FORMAT_1 | state["config"])
    config = _filled_in(inputs, before.flat())
    if changes := differences(
        experiment(inputs.command, before, state["data"]),
        experiment(inputs.command, config, inputs.fingerprints),
        "{} was {!r} and is now {!r}",
    ):
        raise UserError(
            f"{config.run.dir} holds another experiment: {changes}. Undo that to resume. To start "
            f"a new run from its weights: `ds-latent export {config.run.dir} OUT`, then train "
            "with `--model.path OUT` and a new `--run.dir`."
        )
    return Start(config, ModelSettings(**state["settings"]), Plan(**state["plan"]), checkpoint)


def _curriculum(inputs: Inputs, settings: ModelSettings, usual_first: int, horizon: int) -> Plan:
    sft, cap = inputs.config.sft, settings.max_thoughts
    last = cap if sft.last_stage is None else sft.last_stage
    first = min(usual_first, last) if sft.first_stage is None else sft.first_stage
    if max(first, last) > cap:
        name = "first" if first > cap else "last"
        raise UserError(f"sft.{name}_stage exceeds latent.max_thoughts, {cap}")
    if first > last:
        raise UserError(f"sft.first_stage exceeds sft.last_stage, {last}")
    longest = max(len(problem.steps or ()) for problem in inputs.train)
    return plan_curriculum(sft, inputs.schedule, horizon, first, last, longest)


def _source_spec(inputs: Inputs) -> ModelSpec:
    model = inputs.config.model
    if not is_model_folder(Path(model.path)):
        refuse_run_folder(Path(model.path))
        explainer = (model.explainer or model.path) if inputs.needs_explainer else None
        return ModelSpec.of_language_models(model.path, explainer)
    spec = read_spec(Path(model.path))
    if model.explainer:
        raise UserError(f"model.explainer: the model folder {model.path} brings its own")
    if inputs.needs_explainer and not spec.explainer:
        remedy = "set sft.explainer_weight to 0"
        if inputs.scorer:
            remedy = "set reward.coherence to 0, and use no other reward that reads thoughts"
        raise UserError(f"{model.path} has no explainer: {remedy}")
    # An explainer that SFT did not train along would misread the new thoughts.
    keeps_explainer = inputs.needs_explainer or inputs.command == "rl"
    return spec if keeps_explainer else replace(spec, explainer=None)


def _filled_in(inputs: Inputs, known: dict[str, Any]) -> Config:
    """The config, with what it leaves to the model or the machine taken from `known`."""
    values = inputs.config.flat()
    values |= {key: known.get(key) for key, unset in _INHERITED.items() if values[key] == unset}
    if inputs.config.prompt.template is None:
        values["prompt.system"] = known.get("prompt.system")
    return load_config(inputs.command, None, values)
