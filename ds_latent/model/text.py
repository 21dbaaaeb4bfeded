"""Text to tokens and back. Users' text never turns into special tokens."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from tokenizers.models import BPE
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from ds_latent.common.errors import UserError, first_line
from ds_latent.config.schema import QUESTION
from ds_latent.model.architecture import context_of
from ds_latent.model.settings import ModelSettings

START_LATENT, END_LATENT, LATENT = "<|start-latent|>", "<|end-latent|>", "<|latent|>"
LATENT_TOKENS = [START_LATENT, END_LATENT, LATENT]


def shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens the two begin alike with."""
    return sum(takewhile(bool, map(eq, one, other)))


class LMSpec:
    """A language model's description: everything but its weights."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        generation: GenerationConfig,
    ) -> None:
        self.tokenizer, self.config, self.generation = tokenizer, config, generation
        self.context = context_of(config)
        declared = [
            getattr(source, "eos_token_id", None) for source in (tokenizer, generation, config)
        ]
        ids = [i for d in declared for i in (d if isinstance(d, list) else [d]) if i is not None]
        if not ids:
            raise UserError(f"{config.name_or_path} declares no end-of-text token")
        self.eos = tuple(dict.fromkeys(ids))
        """Every id that ends a text; SFT teaches the first."""

    def token_id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.eos[0]] for ids in self._encode(texts, literal=True)]

    def encode_prompts(self, questions: Sequence[str], settings: ModelSettings) -> list[list[int]]:
        before, _, after = settings.template.partition(QUESTION)
        wrapped = settings.wraps_prompt and not settings.is_chat
        prompts = self._encode([before + q + after for q in questions], wrapped=wrapped)
        added = self.tokenizer.added_tokens_decoder
        special = {i: token.content for i, token in added.items() if token.special}
        for row, question in enumerate(questions):
            if any(special[i] in question for i in special.keys() & prompts[row]):
                prompts[row] = [
                    *self._encode([before], wrapped=wrapped)[0],
                    *self._encode([question], literal=True)[0],
                    *self._encode([after])[0],
                ]
        opening = [] if wrapped or settings.is_chat else self._opening(before)
        start = self.token_id(START_LATENT)
        return [[*opening, *prompt, start] for prompt in prompts]

    def decode(self, tokens: list[int]) -> str:
        """A special token other than the closing one stays visible, so it cannot pass a reward."""
        text = tokens[:-1] if self.is_finished(tokens) else tokens
        return self.tokenizer.decode(text, clean_up_tokenization_spaces=False)

    def respell(self, texts: Sequence[str]) -> list[str]:
        """What a model writes that has learnt these texts perfectly."""
        return [self.decode(tokens) for tokens in self.encode_targets(texts)]

    @property
    def rules(self) -> object:
        """All that decides how it encodes, as JSON data."""
        tokenizer = self.tokenizer
        own = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        return [type(tokenizer).__name__, own]

    @property
    def joins_letters(self) -> bool:
        """It needs no word in its vocabulary to write it."""
        return self.tokenizer.is_fast and isinstance(self.tokenizer.backend_tokenizer.model, BPE)

    def is_finished(self, tokens: list[int]) -> bool:
        return bool(tokens) and tokens[-1] in self.eos

    def render_chat(self, system: str | None) -> str:
        """Rendered once and stored, since some chat templates print today's date."""
        if not self.tokenizer.chat_template:
            raise UserError(f"prompt.template: {self.config.name_or_path} has no chat template")
        name = self.config.name_or_path
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": QUESTION})
        if system and QUESTION in system:
            raise UserError(f"prompt.system: {QUESTION} belongs to the user's message alone")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if system:
                self.render_chat(None)
            setting = "prompt.system" if system else "prompt.template"
            raise UserError(
                f"{setting}: the chat template of {name} fails: {first_line(error)}"
            ) from None
        if text.count(QUESTION) != 1:
            raise UserError(
                f"prompt.template: the chat template of {name} does not show the question once"
            )
        if system and system.strip() not in text and text == self.render_chat(None):
            raise UserError(f"prompt.system: the chat template of {name} drops system messages")
        return text

    def _opening(self, before: str) -> list[int]:
        """What the tokenizer puts in front of a text, unless the template begins with it."""
        start = self.token_id(START_LATENT)
        plain, own = self._encode([START_LATENT, before.lstrip()])
        (wrapped,) = self._encode([START_LATENT], wrapped=True)
        opening = wrapped[: wrapped.index(start) - plain.index(start)]
        return [] if own[:1] == opening[:1] else opening

    def _encode(
        self, texts: Sequence[str], literal: bool = False, wrapped: bool = False
    ) -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(
            list(texts),
            add_special_tokens=wrapped,
            split_special_tokens=literal,
            return_attention_mask=False,
        ).input_ids
