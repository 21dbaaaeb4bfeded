"""Tiny models of any family that transformers has."""

import torch
import transformers

from ds_latent.tasks.tiny_models import word_tokenizer

WINDOW = 16
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 96,
    "sliding_window": WINDOW,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 0,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}


def config_of(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    defaults = kind()
    return kind(**{k: v for k, v in SIZES.items() if hasattr(defaults, k)} | changes)


def eager(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation="eager").eval()


def saved(model, folder):
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def write_gemma(folder):
    """A multimodal Gemma 3, and its folder."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = config_of("gemma3_text", hidden_size=24, vocab_size=29, **MIXED)
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = eager(config, transformers.AutoModelForImageTextToText)
    return model, saved(model, folder)
