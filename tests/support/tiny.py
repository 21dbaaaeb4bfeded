"""Real models and data, as small as they come."""

import json

import torch
import transformers
from safetensors.torch import save_model

from ds_latent.config.loading import load_config
from ds_latent.model.spec import ModelSpec
from ds_latent.tasks.arithmetic import draw_problem
from ds_latent.tasks.task import deal
from ds_latent.tasks.tiny_models import word_tokenizer
from ds_latent.trainer.build import starting_reasoner

_LLAMA_LIKE = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": (transformers.GPT2Config, {}),
    "llama": (transformers.LlamaConfig, _LLAMA_LIKE),
    "qwen3": (transformers.Qwen3Config, _LLAMA_LIKE | {"tie_word_embeddings": True}),
    "windowed": (transformers.MistralConfig, _LLAMA_LIKE | {"sliding_window": 5}),
}


def write_lm(folder, architecture="llama", tokenizer=None, **changes):
    kind, options = ARCHITECTURES.get(architecture) or (architecture, _LLAMA_LIKE)
    tokenizer = tokenizer or word_tokenizer()
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 96,
        "initializer_range": 0.2,
        "bos_token_id": None,
        # Several ends, so that an untrained model's answers differ in length.
        "eos_token_id": [0, 1, 5, 8, 20, 21],
    }
    config = kind(**sizes | options | changes)
    torch.manual_seed(0)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_model(transformers.AutoModelForCausalLM.from_config(config), folder / "model.safetensors")
    return folder


def make_reasoner(base, explainer=None, **settings):
    config = load_config(
        "sft",
        {
            "model.path": str(base),
            "model.explainer": explainer and str(explainer),
            "model.initial_log_variance": -1,
            "data.train": "unused",
            "run.dir": "unused",
            "train.steps": 1,
            "latent.max_thoughts": 3,
            "prompt.max_answer_tokens": 6,
            "prompt.max_explanation_tokens": 5,
            **settings,
        },
    )
    spec = ModelSpec.of_language_models(str(base), str(explainer or base))
    return starting_reasoner(spec.configured(config), config)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def arithmetic(count):
    return deal(lambda rng, _: draw_problem(rng, 3), {"rows": count}, seed=1)["rows"]


def unseen(count):
    """Problems that the `data` fixture lacks."""
    known = {row["question"] for row in arithmetic(50)}
    return [row for row in arithmetic(count + 50) if row["question"] not in known][:count]
