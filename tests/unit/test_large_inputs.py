"""Large data sets are checked by their doubtful rows, and large models are sized by formula."""

import hashlib
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import tiny
from support.runs import flags
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ds_latent.config.schema import EngineConfig
from ds_latent.data.problems import Problem
from ds_latent.data.seen import hashes
from ds_latent.distributed.memory import token_budget
from ds_latent.model.io.saving import Deferred, save_weights
from ds_latent.model.text import LMSpec

ROWS = 12_000
GIB = 2**30


@pytest.fixture
def dry_run(tmp_path, cli):
    """dry_run(row, status), with that row near the end of many. A token is a letter, or ten."""
    pieces = ["<end>", *(chr(n) for n in range(10, 127) if chr(n) != "~")]
    letters = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], unk_token="?"))
    letters.decoder = decoders.Fuse()
    letters.add_tokens(["x" * 10])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    model = tiny.write_lm(tmp_path / "lm", "llama", tokenizer, max_position_embeddings=256)

    def run(row, status, usual="7+5"):
        rows = [
            {"question": f"{usual} {n}", "steps": ["<<7+5=12>>"], "answer": "12"}
            for n in range(ROWS)
        ]
        rows[-2] |= row
        settings = {"model.path": model, "data.train": tiny.write_rows(tmp_path / "a.jsonl", rows)}
        settings |= {"run.dir": tmp_path / "run", "train.steps": 1, "prompt.max_answer_tokens": 8}
        return cli("sft", *flags(settings), "--dry-run", status=status)

    return run


def test_most_rows_are_never_tokenised(dry_run, monkeypatch):
    encode, counts = LMSpec._encode, []

    def counting(self, texts, *given, **options):
        counts.append(sum(text.startswith("7+5") for text in texts))
        return encode(self, texts, *given, **options)

    monkeypatch.setattr(LMSpec, "_encode", counting)
    # The question, a line break, two markers, 30 latents, and `<<7+5=12>>`, a break and `### 12`.
    assert "The longest problem takes 150 positions" in dry_run({"question": "1" * 100}, 0)
    assert 4000 < sum(counts) < ROWS / 2


@pytest.mark.parametrize("usual", ["7+5", "x" * 400])
def test_a_row_that_is_too_long_is_found_even_among_rows_of_more_letters(dry_run, usual):
    assert f"line {ROWS - 1}: needs 350 positions" in dry_run({"question": "1" * 300}, 2, usual)


@pytest.mark.parametrize("row", [{"steps": ["<<7~5=12>>"]}, {"answer": "a~b"}])
def test_a_late_letter_that_the_tokenizer_lacks_is_found(dry_run, row):
    assert f"line {ROWS - 1}: the model's tokenizer cannot spell" in dry_run(row, 2)


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from(" a1,_\n")))
def test_a_questions_hash_is_of_its_words_and_signs(question):
    gist = " ".join(re.findall(r"\w+|\S", question.casefold()))
    assert (
        hashes([Problem(0, question, (), "1")]).tobytes()
        == hashlib.sha256(gist.encode()).digest()[:8]
    )


def test_the_token_budget_follows_the_device_and_what_it_holds():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = LlamaConfig(
        vocab_size=128_256, num_key_value_heads=8, tie_word_embeddings=True, **sizes
    )
    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def budget(gib, ranks=1, **engine):
        return token_budget(gib * GIB, ranks, EngineConfig(**engine), [lm], lm)

    assert [budget(gib) for gib in (24, 40, 80, 1000)] == [1024, 3072, 14336, 65536]
    assert budget(80) < budget(80, 8) <= budget(80, 8, offload_optimizer=True)
    assert token_budget(80 * GIB, 1, EngineConfig(), [lm], lm, passes=2) == 7168
    assert budget(24, gradient_checkpointing=True) == 4096


def test_safetensors_reads_what_is_saved_a_weight_at_a_time(tmp_path):
    exact = {"a": torch.tensor([True]), "b": torch.tensor(3), "c": torch.randn(3, 5).T}
    exact |= {"empty": torch.zeros(0, 2), "é": torch.randn(3).double()}
    others = {"narrow": torch.ones(3).bfloat16(), "late": Deferred((2,), lambda: torch.ones(2))}
    save_weights(exact | others, tmp_path / "file")
    expected = exact | {"narrow": torch.ones(3), "late": torch.ones(2)}
    torch.testing.assert_close(load_file(tmp_path / "file"), expected, rtol=0, atol=0)
