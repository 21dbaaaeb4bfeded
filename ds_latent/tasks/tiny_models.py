"""Untrained Llama models with a word-level tokenizer, so that the demo downloads nothing."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ds_latent.tasks.arithmetic import LARGEST

_END, _UNKNOWN = "<|end|>", "<|unknown|>"
_WORDS = [_END, _UNKNOWN, "\n", "### ", "<<", ">>", "+", "-", "=", *map(str, range(LARGEST + 1))]


def word_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(_WORDS)}, _UNKNOWN))
    word = Regex(r"### |<<|>>|\d+|\n|\S")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, behavior="removed", invert=True)
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, unk_token=_UNKNOWN)


def write_tiny_llama(folder: Path, layers: int, width: int = 96) -> None:
    tokenizer = word_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(layers)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # Not the model's save_pretrained, which wakes DeepSpeed and its greeting.
    save_file(LlamaForCausalLM(config).state_dict(), folder / "model.safetensors")
