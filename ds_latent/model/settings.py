"""What a model needs to know, beyond its weights, to think and answer."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass as checked_dataclass

from ds_latent.common.files import short_name
from ds_latent.common.user_code import own_name
from ds_latent.config.schema import BUILT_IN


@checked_dataclass(frozen=True)
class PartRecord:
    """What is stored of a part, in place of its code."""

    name: str
    """`file.py:Name`, or just the name of one of ours."""
    options: dict[str, Any]
    """The arguments of its constructor."""
    attributes: dict[str, str]
    """Its public attributes before it was built, which tell whether those make it again."""

    def describes(self, other: "PartRecord") -> bool:
        """Its file may have moved, and its code may have gained or lost an option since."""
        pairs: Any = (self.options, other.options), (self.attributes, other.attributes)
        is_same = all(theirs.get(k, v) == v for ours, theirs in pairs for k, v in ours.items())
        return is_same and own_name(self.name) == own_name(other.name)


@checked_dataclass(frozen=True)
class ModelSettings:
    """Stored in the model folder."""

    per_thought: PositiveInt = 2
    max_thoughts: NonNegativeInt = 10
    stage: NonNegativeInt = 10
    """The curriculum stage reached. Decoding stops thinking there."""
    template: str = "{question}\n"
    is_chat: bool = False
    """The template is a rendered chat template, which brings its own special tokens."""
    wraps_prompt: bool = True
    """The tokenizer adds all its special tokens to a prompt, be it an EOS or a second BOS, as in
    the published code and in folders without this field. Otherwise it gets one BOS at most."""
    max_answer_tokens: PositiveInt = 128
    max_explanation_tokens: PositiveInt = 16
    heads: bool = True
    """A Gaussian head and a stop head. Otherwise the hidden state, and a fixed count."""
    parts: dict[str, PartRecord] = field(default_factory=dict)
    """By kind, those that replace the two above; and the last run's method and loss terms."""
    method: str | None = None
    """The preset that its last SFT named."""
    matcher: str | None = None
    """The name of the user's matcher that judged its answers."""
    base_model: str | None = None
    """The name of the LM that training began with."""
    knows_all_seen: bool = False
    """Every run that trained it recorded its questions. Otherwise those on record are a part."""
    hold_outs: dict[str, str] = field(default_factory=dict)
    """From format 2: how each data set that it was trained on was cut, by the set's fingerprint."""


def recorded_matcher(setting: str | None) -> str | None:
    """What `ModelSettings.matcher` holds for this value of reward.matcher."""
    return short_name(setting) if setting and setting != BUILT_IN else None


@dataclass(frozen=True)
class RolloutLimits:
    """The shape of a rollout, in the terms that the latent loop uses."""

    per_thought: int
    thought_limit: int
    """The curriculum's present stage, or the caller's budget."""
    max_tokens: int
    end_latent: int
    """The id of the token that ends the thinking."""
    eos: tuple[int, ...]

    @property
    def max_latents(self) -> int:
        return self.per_thought * self.thought_limit
