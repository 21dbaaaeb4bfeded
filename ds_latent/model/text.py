"""Text to tokens and back. Users' text never turns into special tokens."""

from collections.abc import Sequence

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from ds_latent.common.errors import UserError
from ds_latent.config.schema import QUESTION

START_LATENT, END_LATENT = "<|start-latent|>", "<|end-latent|>"
LATENT_TOKENS = [START_LATENT, END_LATENT, "<|latent|>"]


class LMSpec:
    """A language model's description: everything but its weights."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        generation: GenerationConfig,
    ) -> None:
        self.tokenizer, self.config, self.generation = tokenizer, config, generation
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        declared = [source.eos_token_id for source in (tokenizer, generation, config)]
        ids = [i for d in declared for i in (d if isinstance(d, list) else [d]) if i is not None]
        if not ids:
            raise UserError(f"{config.name_or_path} declares no end-of-text token")
        self.eos = tuple(dict.fromkeys(ids))
        """Every id that ends a text; SFT teaches the first."""

    def token_id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.eos[0]] for ids in self._encode(texts, literal=True)]

    def encode_prompts(
        self, questions: Sequence[str], template: str, is_chat: bool
    ) -> list[list[int]]:
        before, _, after = template.partition(QUESTION)
        prompts = self._encode([before + q + after for q in questions], opening=not is_chat)
        added = self.tokenizer.added_tokens_decoder
        special = {i: token.content for i, token in added.items() if token.special}
        for row, question in enumerate(questions):
            if any(special[i] in question for i in special.keys() & prompts[row]):
                prompts[row] = [
                    *self._encode([before], opening=not is_chat)[0],
                    *self._encode([question], literal=True)[0],
                    *self._encode([after])[0],
                ]
        start = self.token_id(START_LATENT)
        return [[*prompt, start] for prompt in prompts]

    def decode(self, tokens: list[int]) -> str:
        """A special token other than the closing one stays visible, so it cannot pass a reward."""
        text = tokens[:-1] if self.is_finished(tokens) else tokens
        return self.tokenizer.decode(text, clean_up_tokenization_spaces=False)

    def is_finished(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.eos

    def render_chat(self, system: str | None) -> str:
        """Rendered once and stored, since some chat templates print today's date."""
        if not self.tokenizer.chat_template:
            raise UserError(f"prompt.template: {self.config.name_or_path} has no chat template")
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": QUESTION})
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        if text.count(QUESTION) != 1:
            raise UserError(f"prompt.system: {QUESTION} belongs to the user's message alone")
        return text

    def _encode(
        self, texts: Sequence[str], literal: bool = False, opening: bool = False
    ) -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(
            list(texts),
            add_special_tokens=opening,
            split_special_tokens=literal,
            return_attention_mask=False,
        ).input_ids
