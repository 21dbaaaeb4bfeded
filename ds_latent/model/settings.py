"""What a model needs to know, beyond its weights, to think and answer."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass as checked_dataclass


@checked_dataclass(frozen=True)
class PartRecord:
    """What is stored of a part, in place of its code."""

    name: str
    """`file.py:Name`, or just the name of one of ours."""
    options: dict[str, Any]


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
    matcher: str | None = None
    """The name of the user's matcher that judged its answers."""
    base_model: str | None = None
    """The name of the LM that training began with."""
    hold_outs: dict[str, str] = field(default_factory=dict)
    """From format 2: how each data set that it was trained on was cut, by the set's fingerprint."""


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
