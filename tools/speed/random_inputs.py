"""Llama-3.2-1B's shape with random weights, and problems of random words, for no download."""

import random
from pathlib import Path

from ds_latent.common import files

_LLAMA = {"num_hidden_layers": 16, "tie_word_embeddings": True}
MODELS = {
    "random-1b": (128256, 2048, 32),
    # So narrow that a step's time is that of launching its operators.
    "random-narrow": (512, 32, 4),
}
"""Each one's vocabulary, width and heads."""
_WORDS = min(vocabulary for vocabulary, *_ in MODELS.values()) - 2


def write_random_model(name: str, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    vocabulary, width, heads = MODELS[name]
    words = ["<end>", "<<", *(f"w{n}" for n in range(2, vocabulary - 2)), "###", "1"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        bos_token_id=None,
        eos_token_id=0,
        **_LLAMA,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_random_problems(file: Path) -> None:
    """Of GSM8K's lengths."""
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(f"w{rng.randrange(2, _WORDS)}" for _ in range(rng.randint(least, most)))

    def problem() -> dict:
        steps = [f"{words(5, 7)} 1" for _ in range(rng.randint(2, 5))]
        return {"question": words(30, 80), "steps": steps, "answer": "1"}

    files.write_text(file, files.json_lines(problem() for _ in range(1319)))
