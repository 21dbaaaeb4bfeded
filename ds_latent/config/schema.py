"""Every setting of a run, with its type, range, default and meaning."""

import os
import re
from collections import Counter
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    field_validator,
    model_validator,
)

from ds_latent.common.user_code import Given, own_name
from ds_latent.config.presets import PRESETS

Command = Literal["sft", "rl"]
Precision = Literal["fp32", "bf16"]
LatentGradient = Literal["pathwise", "score", "none", "mixed"]
TrackerName = Literal["tensorboard", "wandb"]
LossAverage = Literal["rollout", "token"]

QUESTION = "{question}"
CHAT = "chat"
BUILT_IN = "built-in"
"""In place of a matcher's name."""

TRAIN_DEFAULTS: dict[Command, dict[str, Any]] = {
    "sft": {"batch_size": 32, "lr": 1e-4, "lr_schedule": "cosine", "weight_decay": 0.01},
    "rl": {"batch_size": 16, "lr": 1e-6, "lr_schedule": "constant", "weight_decay": 0.0},
}
UNUSED_SECTIONS: dict[Command, tuple[str, ...]] = {"sft": ("rl", "reward"), "rl": ("sft",)}


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _code_name(value: Any) -> str:
    """In Python, the object itself may stand in the name's place."""
    if isinstance(value, Given):
        return value
    if callable(value) or hasattr(value, "on_step"):
        return Given.of(value)
    if not isinstance(value, str) or not re.fullmatch(r".+:\w+", value):
        raise ValueError("should be `file.py:name` or `module:name`")
    return expanduser(value)  # noqa: PTH111


def matcher_name(value: Any) -> str:
    return BUILT_IN if value == BUILT_IN else _code_name(value)


def _one_or_many(paths: list[Path]) -> str | list[str]:
    return str(paths[0]) if len(paths) == 1 else [str(path) for path in paths]


Whole = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_no_truth_value)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[NonNegative, Field(lt=1)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
Locations = Annotated[
    list[Location], Field(min_length=1), BeforeValidator(as_list), PlainSerializer(_one_or_many)
]
# A path, or a name on the hub.
Source = Annotated[
    str,
    BeforeValidator(_as_text),
    AfterValidator(lambda name: expanduser(name).rstrip("/")),  # noqa: PTH111
]
CodeName = Annotated[str, PlainValidator(_code_name), PlainSerializer(str)]
MatcherName = Annotated[str, PlainValidator(matcher_name), PlainSerializer(str)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class ModelConfig(Section):
    path: Source = Field(min_length=1)
    """A hub name, a Hugging Face folder or a ds-latent model folder."""
    explainer: Source | None = None
    """The causal LM that a new explainer starts from. Default: the same as the policy."""
    explainer_layers: Count | None = None
    """Keep only so many of that LM's first layers, which makes the explainer cheaper."""
    initial_log_variance: Number = -4.0
    """The bias of a new GaussianHead's log-variance."""
    lora_rank: Count | None = None
    """Train LoRA adapters of this rank, and the heads, instead of all weights."""
    lora_alpha: Positive | None = None
    """LoRA's scale is this over the rank. Default: twice the rank."""

    @model_validator(mode="after")
    def _alpha_needs_rank(self) -> Self:
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("model.lora_alpha needs model.lora_rank")
        return self


class Columns(Section):
    """Each is a column's name or a template such as "{Body} {Question}". None finds the usual."""

    question: str | None = None
    answer: str | None = None
    steps: str | None = None


class DataConfig(Section):
    train: Locations
    """The training problems, from one source or several: a file, a glob, a folder, or a data set
    as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    val: Locations | None = None
    """The problems to evaluate on, likewise. Default: data.val_share, or the first 64 training
    problems."""
    columns: Columns | None = None
    """The columns of the question, answer and steps, where their names are unusual. For example:
    --data.columns.question '{Body} {Question}'."""
    val_columns: Columns | None = None
    """The same for data.val. Default: data.columns."""
    val_share: Share = 0.0
    """The share of data.train's questions to hold out for evaluation."""
    rl_share: Share = 0.0
    """The share of data.train's questions that RL trains on and SFT does not."""
    split_seed: Whole = 0
    """Decides which questions are held out."""

    @model_validator(mode="after")
    def _one_source_of_val(self) -> Self:
        if self.val and self.val_share:
            raise ValueError("set data.val or data.val_share, not both")
        return self


class EvalSet(Section):
    """One of the named sets of `ds-latent eval --config`."""

    data: Locations
    columns: Columns | None = None


class RunConfig(Section):
    dir: Location
    """The run folder. The same command on the same folder resumes."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Decides the order of problems, all noise, and new weights."""
    max_minutes: Positive | None = None
    """Save and stop, as on a signal, once this job has run so long."""
    trackers: list[TrackerName] = []
    """Also send the metrics to tensorboard, wandb, or both."""
    accept_edited_code: bool = False
    """Resume although the code of the matcher, a reward function or a part has changed."""

    @field_validator("trackers", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return " ".join(map(str, as_list(value))).replace(",", " ").split()


class TrainConfig(Section):
    steps: Count | None = None
    """The step target. It wins over train.epochs."""
    epochs: Positive | None = None
    """The target in passes over the data, rounded up to whole steps."""
    batch_size: Count
    """Problems a step, over all ranks."""
    lr: NonNegative
    """AdamW's peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"]
    """constant, linear or cosine. A decay ends at a tenth of train.lr, at the target. Raising
    the target later does not stretch it."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: NonNegative
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set train.steps or train.epochs")
        return self


class LatentConfig(Section):
    per_thought: Count | None = None
    """Latents in a thought. Default: the model folder's, or 2; for packed tokens, more if the
    data's steps need it."""
    max_thoughts: Whole | None = None
    """The most thoughts in a rollout; 0 answers at once. Default: the model folder's, or 10.
    In RL, the default is the stage that the model reached."""
    heads: bool | None = None
    """false feeds the hidden state back and never stops early, as Coconut does, unless forced
    codes or `parts` replace either. Default: the model folder's, or true."""


class PromptConfig(Section):
    template: str | None = None
    r"""Text around {question}, or `chat` for the tokenizer's chat template.
    Default: the model folder's, or "{question}\n"."""
    system: str | None = None
    """A system prompt for the chat template."""
    max_answer_tokens: Count | None = None
    """The most tokens written after the thoughts. Default: the model folder's, or 128."""
    max_explanation_tokens: Count | None = None
    """The most tokens decoded from a thought. Default: the model folder's, or 16."""

    @field_validator("template")
    @classmethod
    def _holds_question(cls, template: str | None) -> str | None:
        if template not in (None, CHAT) and str(template).count(QUESTION) != 1:
            raise ValueError(f"should be `{CHAT}` or hold {QUESTION} exactly once")
        if template and "\\n" in template and "\n" not in template:
            raise ValueError(
                "holds a backslash and an n instead of a line break; "
                "write \"...\\n\" in YAML, or $'...\\n' in a shell"
            )
        return template

    @model_validator(mode="after")
    def _system_needs_chat(self) -> Self:
        if self.system is not None and self.template != CHAT:
            raise ValueError(f"prompt.system needs `prompt.template: {CHAT}`")
        return self


class SftConfig(Section):
    method: str | None = None
    """A preset of other settings, which yours override; `--method` for short. The defaults given
    for those settings are atp-latent's. Default: a resumed run's own, or packed-tokens; none if
    you set a latent, a loop, a method, latent.heads or the stages yourself."""
    curriculum: bool = True
    """false trains at the last stage alone, whatever the first is."""
    first_stage: Whole | None = None
    """The curriculum's first stage. Default: the model folder's stage, or 1; with
    sft.forced_share, the last."""
    last_stage: Whole | None = None
    """The curriculum's last stage; 0 keeps every step as text. Default: latent.max_thoughts."""
    steps_per_stage: Count | None = None
    """Steps in a stage. Default: the stages that the data needs share the run evenly."""
    epochs_per_stage: Positive | None = None
    """The same in epochs."""
    stage_mixing: Share = 0.0
    """The chance that a problem is taught at an earlier stage, drawn evenly."""
    reset_optimizer: Literal["never", "stage", "epoch"] = "never"
    """When AdamW forgets its moments: never, or at each new stage or epoch."""
    explainer_weight: NonNegative = 1.0
    """The weight of the explainer's loss. At 0 the model has no explainer."""
    kl_weight: NonNegative = 0.001
    """The weight of KL(latent || N(0, I)), for a latent with a density other than CodeHead."""
    forced_share: Annotated[NonNegative, Field(le=1)] = 0.0
    """The share of the run, from its start, that feeds forced codes in place of the latent loop."""
    code_weight: NonNegative = 5.0
    """The weight of each latent's loss against its code, if it is a latent with codes."""
    transplant: bool = False
    """Score an answer behind another question, where the thoughts end with it."""
    stretch: bool = False
    """Join problems and skip positions, so that the model holds up on longer questions."""
    dropout: bool = False
    """Use the models' own dropout. Results then depend on the number of ranks."""

    @field_validator("method")
    @classmethod
    def _is_preset(cls, name: str | None) -> str | None:
        if name is not None and name not in PRESETS:
            raise ValueError(f"should be one of {', '.join(PRESETS)}")
        return name

    @model_validator(mode="after")
    def _one_pace(self) -> Self:
        if self.steps_per_stage and self.epochs_per_stage:
            raise ValueError("set sft.steps_per_stage or sft.epochs_per_stage, not both")
        return self


class RlConfig(Section):
    objective: Literal["grpo", "likelihood", "self-training"] = "grpo"
    """grpo learns from any reward. likelihood raises that of the gold answer, and self-training
    forces the codes of the thoughts that reached it; both take one rollout a problem."""
    anchor_weight: NonNegative | None = None
    """The weight of the loss that holds each thought to the explainer's reading of it.
    Default: 1 under likelihood if the model has an explainer, and otherwise 0."""
    group_size: Annotated[Whole, Field(ge=2)] = 8
    """Rollouts for each problem, at least 2: an advantage compares them."""
    updates_per_step: Count = 1
    """Mini-batches, of whole groups, that a step's rollouts are cut into."""
    epochs: Count = 1
    """Passes over a step's mini-batches."""
    latent_gradient: LatentGradient = "pathwise"
    """How the latents get their gradient: pathwise, score, none or mixed."""
    head_lr_factor: NonNegative | None = None
    """The heads learn at this multiple of train.lr. Default: a resumed run's own, or 0.1;
    1 in self-training."""
    temperature: Positive = 1.0
    """The sampling temperature of stop decisions and answer tokens."""
    clip: Positive = 0.2
    """PPO's clip range."""
    clip_high: Positive | None = None
    """The clip range above 1. Default: rl.clip."""
    scale_advantages: bool = True
    """Divide advantages by their group's standard deviation."""
    loss_average: LossAverage = "rollout"
    """rollout gives each rollout the same weight, and token each action."""
    kl_weight: NonNegative = 0.0
    """The weight of the KL divergence from the starting policy."""
    balance: bool = True
    """Move rollouts between ranks to even out the update."""


class RewardFunctionConfig(Section):
    name: CodeName
    weight: Number = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"name": value}


class RewardConfig(Section):
    accuracy: Number = 1.0
    """The weight of a right answer. At 0, training needs no gold answers."""
    format: Number = 0.5
    """The weight of an output that is `###` and an answer."""
    coherence: Number = 0.1
    """The weight of the share of thoughts whose result is used. For a model without an
    explainer, the default is 0."""
    thought_penalty: NonNegative = 0.0
    """What each thought takes off the reward of a right answer."""
    matcher: MatcherName | None = None
    """Your own `file.py:name` or `module:name`, as (gold, answer) -> bool, to judge accuracy.
    A model that was trained with one asks for it, or for `built-in`."""
    functions: Annotated[list[RewardFunctionConfig], BeforeValidator(as_list)] = []
    """Your own rewards: `file.py:name`, `module:name`, or {name: ..., weight: ...}."""

    @field_validator("functions")
    @classmethod
    def _numbered(cls, functions: list[RewardFunctionConfig]) -> list[RewardFunctionConfig]:
        """Lambdas and partials share their names, and each needs a metric of its own."""
        counts: Counter[str] = Counter()
        for place, function in enumerate(functions):
            counts[name := own_name(function.name)] += 1
            if counts[name] > 1 and isinstance(function.name, Given):
                numbered = Given.of(function.name.target, f"_{counts[name]}")
                functions[place] = function.model_copy(update={"name": numbered})
        return functions


class PartConfig(Section):
    name: CodeName
    options: dict[str, Any] = {}
    """The arguments of its constructor."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if isinstance(value, dict):
            # `{name: ..., weight: 0.1}`, as for a reward, is short for an option.
            own = {key: item for key, item in value.items() if key in cls.model_fields}
            loose = {key: item for key, item in value.items() if key not in own}
            options = own.get("options", {})
            return own | {"options": options | loose} if isinstance(options, dict) else own
        is_made = hasattr(type(value), "kind") and hasattr(type(value), "options")
        return {"name": value, "options": value.options() if is_made else {}}


class PartsConfig(Section):
    latent: PartConfig | None = None
    """What a hidden state becomes before it is fed back. Like every part, a class as
    `file.py:Name`, `module:Name`, or {name: ..., OPTION: ...}. Default: the model folder's, or
    CodeHead with sft.forced_share, or by latent.heads."""
    stop_rule: PartConfig | None = None
    """What ends the thinking. Default: by latent.heads."""
    loop: PartConfig | None = None
    """The order in which latents are computed. Default: one by one."""
    losses: Annotated[list[PartConfig], BeforeValidator(as_list)] = []
    """Loss terms to add to the method's own."""
    method: PartConfig | None = None
    """What a step does with its problems. Default: by the command and rl.objective."""
    callbacks: Annotated[list[PartConfig], BeforeValidator(as_list)] = []
    """Code that watches the run, and may end it."""


class EvalConfig(Section):
    every: Count = 200
    """Steps between evaluations. Step 0 and the last step are always evaluated."""
    max_problems: Count | None = None
    """Evaluate on the first so many problems only."""


class CheckpointConfig(Section):
    every: Count = 500
    """Steps between checkpoints. The last step is always saved."""
    every_minutes: Positive | None = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep: Count = 2
    """How many checkpoints to keep."""


class EngineConfig(Section):
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """ZeRO stage, 0 to 3."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto, fp32 or bf16. bf16 keeps fp32 master weights; auto picks it where it is fast."""
    token_budget: Count | None = None
    """Positions in a rank's micro-batch. By default as many as fit a GPU, and 4096 on a
    processor. Lower it if an update runs out of memory."""
    decode_token_budget: Count = 32768
    """Positions that a rank's cache may reach in rollouts and evaluation."""
    offload_optimizer: bool = False
    """Keep the master weights and AdamW's moments in host memory. Needs stage 1 or more."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass instead of storing its activations."""
    gather_for_decoding: bool = True
    """At stage 3, gather the weights once for rollouts. Turn it off if they do not fit."""
    start_seconds: Positive = 120.0
    """How long to wait for all ranks to start."""
    deepspeed: Location | None = None
    """A DeepSpeed JSON file to merge into the engine's configuration."""

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("engine.offload_optimizer needs engine.zero_stage 1 or more")
        return self


class Config(Section):
    model: ModelConfig
    data: DataConfig
    run: RunConfig
    train: TrainConfig
    latent: LatentConfig
    prompt: PromptConfig
    sft: SftConfig
    rl: RlConfig
    reward: RewardConfig
    parts: PartsConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    engine: EngineConfig

    @model_validator(mode="after")
    def _updates_have_groups(self) -> Self:
        if self.rl.updates_per_step > self.train.batch_size:
            raise ValueError(
                f"rl.updates_per_step ({self.rl.updates_per_step}) exceeds train.batch_size "
                f"({self.train.batch_size}), and an update needs a whole group"
            )
        return self

    def flat(self) -> dict[str, Any]:
        """Every setting as plain JSON, under its dotted key."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}


SETTINGS = {
    f"{name}.{key}": field
    for name, section in Config.__annotations__.items()
    for key, field in section.model_fields.items()
}
COLUMN_SETTINGS = [
    f"data.{name}.{role}" for name in ("columns", "val_columns") for role in Columns.model_fields
]
