"""A reasoner without its weights: enough to check the data, and to build the model on any rank."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from ds_latent.common.errors import UserError, first_line
from ds_latent.common.files import short_name
from ds_latent.config.schema import CHAT, Config
from ds_latent.data.seen import read_seen, write_seen
from ds_latent.model.architecture import keep_layers, rope_switch, text_config
from ds_latent.model.io.hub_cache import locate
from ds_latent.model.io.names import EXPLAINER, POLICY
from ds_latent.model.latents import GaussianHead, HiddenState
from ds_latent.model.part_records import require_parts
from ds_latent.model.parts import MODEL_KINDS, Latent, Part, StopRule
from ds_latent.model.settings import ModelSettings, PartRecord, RolloutLimits
from ds_latent.model.stop_rules import FixedCount, StopHead
from ds_latent.model.text import END_LATENT, LATENT_TOKENS, LMSpec


@dataclass(frozen=True)
class ModelSpec:
    settings: ModelSettings
    policy: LMSpec
    explainer: LMSpec | None
    seen: np.ndarray | None = field(default=None, compare=False)
    """The hashes of the questions that it was trained on; None if it kept no record."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """By kind, and not yet built: the model's parts that `settings.parts` names."""

    @property
    def latent(self) -> Latent:
        usual = GaussianHead if self.settings.heads else HiddenState
        return cast(Latent, self.parts["latent"] if "latent" in self.parts else usual())

    @property
    def stop_rule(self) -> StopRule:
        usual = StopHead if self.settings.heads else FixedCount
        return cast(StopRule, self.parts["stop_rule"] if "stop_rule" in self.parts else usual())

    @cached_property
    def stops_early(self) -> bool:
        return self.stop_rule.stops_early

    @property
    def has_density(self) -> bool:
        """A loop of its own draws each latent from other inputs than those that end up fed."""
        return self.latent.has_density and "loop" not in self.parts

    @property
    def spells_thoughts(self) -> bool:
        """It has no explainer, and its latents say which tokens they stand for."""
        return not self.explainer and self.latent.spells and "loop" not in self.parts

    def differing_parts(self, other: "ModelSpec") -> tuple[str, ...]:
        """The kinds of part that the two do not have in the same class with the same options."""

        def records(spec: ModelSpec) -> dict[str, PartRecord]:
            usual = {"latent": spec.latent.record(), "stop_rule": spec.stop_rule.record()}
            return usual | spec.settings.parts

        pairs = {kind: (records(self).get(kind), records(other).get(kind)) for kind in MODEL_KINDS}
        return tuple(
            k for k, (a, b) in pairs.items() if a != b and not (a and b and a.describes(b))
        )

    def with_explainer(self, source: str, layers: int | None) -> "ModelSpec":
        reader = read_lm_spec(source)
        keep_layers(reader.config, layers)
        return replace(self, explainer=reader)

    def with_recorded_parts(self, model: object, given: Iterable[Any]) -> "ModelSpec":
        """Refuses unless `given` holds the outside parts that the model was trained with."""
        return replace(self, parts=require_parts(model, self.settings.parts, given))

    @property
    def limits(self) -> RolloutLimits:
        return RolloutLimits(
            per_thought=self.settings.per_thought,
            thought_limit=self.settings.stage,
            max_tokens=self.settings.max_answer_tokens,
            end_latent=self.policy.token_id(END_LATENT),
            eos=self.policy.eos,
        )

    @property
    def rollout_length(self) -> int:
        """The most positions that follow a prompt."""
        return self.settings.per_thought * self.settings.stage + self.settings.max_answer_tokens

    def at_stage(self, stage: int) -> "ModelSpec":
        return replace(self, settings=replace(self.settings, stage=stage))

    def with_budget(self, max_thoughts: int | None) -> "ModelSpec":
        """With a caller's thought limit, if there is one."""
        if max_thoughts is not None and not (isinstance(max_thoughts, int) and max_thoughts >= 0):
            raise UserError(f"max_thoughts should be a whole number from 0, not {max_thoughts!r}")
        return self if max_thoughts is None else self.at_stage(max_thoughts)

    def prompts(self, questions: Sequence[str]) -> list[list[int]]:
        return self.policy.encode_prompts(questions, self.settings)

    def check_questions(self, origins: Sequence[str], questions: Sequence[str]) -> None:
        self.check_fit(origins, [len(ids) + self.rollout_length for ids in self.prompts(questions)])

    def check_fit(self, origins: Sequence[str], lengths: Sequence[int]) -> None:
        """Refuse problems that need more positions than the policy has."""
        limit = self.policy.context
        long = [(o, n) for o, n in zip(origins, lengths, strict=True) if limit and n > limit]
        if long:
            others = f" So do {len(long) - 1} more." if len(long) > 1 else ""
            why = " before its LongRoPE switches" * (limit == rope_switch(self.policy.config))
            raise UserError(
                f"{long[0][0]}: needs {long[0][1]} positions with its thoughts and answer, and the "
                f"model has {limit}{why}.{others} Shorten or remove it, or lower "
                f"prompt.max_answer_tokens ({self.settings.max_answer_tokens})."
            )

    def write(self, folder: Path) -> None:
        for name, lm_spec in ((POLICY, self.policy), (EXPLAINER, self.explainer)):
            if lm_spec:
                lm_spec.config.save_pretrained(folder / name)
                lm_spec.generation.to_json_file(folder / name / "generation_config.json")
                lm_spec.tokenizer.save_pretrained(folder / name, save_jinja_files=False)
        write_seen(folder, self.seen)

    @staticmethod
    def read(folder: Path, settings: ModelSettings) -> "ModelSpec":
        explainer = read_lm_spec(folder / EXPLAINER) if (folder / EXPLAINER).is_dir() else None
        return ModelSpec(settings, read_lm_spec(folder / POLICY), explainer, read_seen(folder))

    @staticmethod
    def of_language_models(
        policy: str, explainer: str | None, explainer_layers: int | None = None
    ) -> "ModelSpec":
        lm_spec = read_lm_spec(policy)
        lm_spec.tokenizer.add_tokens(LATENT_TOKENS, special_tokens=True)
        # Some models have spare rows already.
        lm_spec.config.vocab_size = max(lm_spec.config.vocab_size, len(lm_spec.tokenizer))
        settings = ModelSettings(
            base_model=short_name(policy), wraps_prompt=False, knows_all_seen=True
        )
        spec = ModelSpec(settings, lm_spec, None, seen=np.empty(0, np.int64))
        return spec.with_explainer(explainer, explainer_layers) if explainer else spec

    def configured(self, config: Config) -> "ModelSpec":
        """With the latent and prompt settings that the config gives."""
        given = config.latent.model_dump(exclude_none=True)
        given |= config.prompt.model_dump(exclude_none=True, exclude={"system"})
        if "template" in given:
            given["is_chat"] = given["template"] == CHAT
        if given.get("is_chat"):
            given["template"] = self.policy.render_chat(config.prompt.system)
        if given.get("template", self.settings.template) != self.settings.template:
            given["wraps_prompt"] = False
        settings = replace(self.settings, **given)
        return replace(self, settings=settings).at_stage(min(settings.stage, settings.max_thoughts))


def read_lm_spec(source: str | Path) -> LMSpec:
    source = locate(source)
    with loading(source):
        whole = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    config = text_config(whole)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not hasattr(config, "vocab_size"):
        raise UserError(f"{source} ({whole.model_type}) holds no causal language model")
    # Our weights are stored in fp32, and plain transformers loads the type that the config names.
    config.dtype = "float32"
    try:
        generation = GenerationConfig.from_pretrained(source)
    except OSError:  # The file is optional.
        generation = GenerationConfig.from_model_config(whole)
    return LMSpec(tokenizer, config, generation)


@contextmanager
def loading(source: str | Path) -> Iterator[None]:
    """transformers, the hub and safetensors each raise errors of their own for a bad source."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        kind = "" if Path(source).exists() else ", which is no folder here,"
        raise UserError(f"cannot load {source}{kind} as a model: {first_line(error)}") from None
