"""Untrained models with a word-level tokenizer, so that a task needs no download."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ds_latent.tasks.arithmetic import WORDS
from ds_latent.tasks.task import Shape

_END, _UNKNOWN = "<|end|>", "<|unknown|>"


def word_tokenizer(words: Sequence[str] = WORDS) -> PreTrainedTokenizerFast:
    """A number is one token, with its sign if `words` has such. Spaces are dropped."""
    vocabulary = {word: i for i, word in enumerate([_END, _UNKNOWN, "\n", "### ", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, _UNKNOWN))
    sign = "-?" * any(re.fullmatch(r"-\d+", word) for word in words)
    english = "[A-Za-z]+|" * any(map(str.isalpha, words))
    word = Regex(rf"### |<<|>>|{sign}\d+|{english}\n|\S")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, behavior="removed", invert=True)
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, unk_token=_UNKNOWN)


def write_tiny_model(folder: Path, words: Sequence[str], shape: Shape, seed: int) -> None:
    tokenizer = word_tokenizer(words)
    config = AutoConfig.for_model(
        shape.family,
        vocab_size=len(tokenizer),
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **({"intermediate_size": 2 * shape.width} if shape.family == "llama" else {}),
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        # Not the model's save_pretrained, which wakes DeepSpeed and its greeting.
        save_model(AutoModelForCausalLM.from_config(config), str(folder / "model.safetensors"))
