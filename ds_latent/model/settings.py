"""What a model needs to know, beyond its weights, to think and answer."""

from dataclasses import dataclass, field

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass as checked_dataclass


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
    """Without them, a latent is the hidden state itself and every rollout has `stage` thoughts."""
    base_model: str | None = None
    """The name of the LM that training began with."""
    hold_outs: dict[str, str] = field(default_factory=dict)
    """How each data set that it was trained on was first cut, by the set's fingerprint."""


@dataclass(frozen=True)
class RolloutLimits:
    """The shape of a rollout, in the terms that the latent loop uses."""

    per_thought: int
    thought_limit: int
    max_tokens: int
    end_latent: int
    eos: tuple[int, ...]

    @property
    def max_latents(self) -> int:
        return self.per_thought * self.thought_limit
