"""Building, saving, loading and importing models, and how text becomes tokens."""

import json
import shutil

import pytest
import torch
import transformers
from support import reference, tiny
from support.runs import weights
from torch import nn
from torch.testing import assert_close

from ds_latent import LatentReasoner
from ds_latent.common.errors import UserError
from ds_latent.model.io.published import import_published
from ds_latent.model.text import LATENT_TOKENS

QUESTIONS = ["7+5", "12-3+4"]
PLAIN = transformers.AutoModelForCausalLM


def said(reasoner, **options):
    return [(g.output, g.thoughts) for g in reasoner.generate(QUESTIONS, **options)]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_saved_model_answers_the_same_and_loads_with_plain_transformers(
    bases, tmp_path, architecture
):
    narrow = tiny.write_lm(tmp_path / "narrow", hidden_size=16, dtype="bfloat16")
    reasoner, folder = tiny.make_reasoner(bases[architecture], narrow), tmp_path / "model"
    reasoner.save_pretrained(folder)
    assert said(LatentReasoner.from_pretrained(folder), temperature=1) == said(
        reasoner, temperature=1
    )
    assert {f.suffix for f in folder.rglob("*") if f.is_file()} == {".json", ".safetensors"}
    ids = torch.tensor([[0, 3, 4, 5], [2, 3, 4, 5]])
    for name in ("policy", "explainer"):
        plain, ours = PLAIN.from_pretrained(folder / name), getattr(reasoner, name).lm
        assert_close(*(lm(ids, attention_mask=ids != 0).logits[:, 1:] for lm in (plain, ours)))


@pytest.mark.parametrize("spare_rows", [0, 11])
def test_latent_tokens_are_added_in_order_and_start_as_the_opening_bracket(tmp_path, spare_rows):
    reasoner = tiny.make_reasoner(tiny.write_lm(tmp_path, vocab_size=29 + spare_rows))
    lm, lm_spec = reasoner.policy.lm, reasoner.spec.policy
    assert [lm_spec.token_id(token) for token in LATENT_TOKENS] == [29, 30, 31]
    for table in (lm.get_input_embeddings().weight, lm.get_output_embeddings().weight):
        assert len(table) == max(32, 29 + spare_rows)
        assert torch.equal(table[29:32], table[lm_spec.token_id("<<")].expand(3, -1))


def test_the_explainer_owns_its_table(models):
    reasoner = LatentReasoner.from_pretrained(models["gpt2"])
    thoughts = torch.randn(4, 2, 32)
    before = reasoner.explainer.explain(thoughts, [0], 5)
    nn.init.normal_(reasoner.policy.lm.get_input_embeddings().weight)
    assert reasoner.explainer.explain(thoughts, [0], 5) == before


def test_nothing_is_sampled_unless_asked(models):
    reasoner = LatentReasoner.from_pretrained(models["llama"])
    assert said(reasoner, seed=1) == said(reasoner, seed=2)
    assert said(reasoner, seed=1, temperature=1) != said(reasoner, seed=2, temperature=1)
    assert reasoner.generate([]) == []


def test_a_question_that_is_too_long_is_refused_and_not_cut(models):
    with pytest.raises(UserError, match=r"question 2: needs 115 positions .* has 96"):
        LatentReasoner.from_pretrained(models["gpt2"]).generate(["1", "1+" * 50 + "1"])


def test_latent_tokens_start_finite_where_the_tokenizer_drops_their_model(tmp_path):
    reasoner = tiny.make_reasoner(tiny.write_lm(tmp_path, transformers.Qwen2Config))
    assert reasoner.spec.policy.tokenizer.encode("<<", add_special_tokens=False) == []
    assert all(weight.isfinite().all() for weight in reasoner.parameters())


def test_a_model_that_rescales_its_logits_is_refused(tmp_path):
    base = tiny.write_lm(tmp_path, transformers.GraniteConfig, logits_scaling=4.0)
    with pytest.raises(UserError, match=r"\(granite\) cannot run"):
        tiny.make_reasoner(base)


def test_saving_replaces_a_model_but_nothing_else(models, tmp_path):
    reasoner = LatentReasoner.from_pretrained(models["gpt2"])
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is not a model folder"):
        reasoner.save_pretrained(tmp_path)
    shutil.copytree(models["llama"], tmp_path, dirs_exist_ok=True)
    reasoner.save_pretrained(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_close(weights(tmp_path), weights(models["gpt2"]))


def test_a_newer_format_is_refused_by_name(models, tmp_path):
    manifest = shutil.copytree(models["gpt2"], tmp_path / "model") / "ds_latent.json"
    content = json.loads(manifest.read_text())
    assert content["libraries"]["torch"] == torch.__version__
    manifest.write_text(json.dumps(content | {"format": 99}))
    with pytest.raises(UserError, match="is in format 99"):
        LatentReasoner.from_pretrained(manifest.parent)


@pytest.fixture(scope="module")
def chat_base(tmp_path_factory):
    """A tiny Qwen2 with a byte-level tokenizer and a chat template."""
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {piece: i for i, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    turns = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}"
    tokenizer.chat_template = turns + "<|turn|>assistant"
    return tiny.write_lm(tmp_path_factory.mktemp("chat"), transformers.Qwen2Config, tokenizer)


def test_the_chat_template_is_stored_and_users_text_stays_text(chat_base, tmp_path):
    settings = {"prompt.template": "chat", "prompt.system": "Use {braces}."}
    tiny.make_reasoner(chat_base, **settings).save_pretrained(tmp_path)
    assert {f.suffix for f in tmp_path.rglob("*") if f.is_file()} == {".json", ".safetensors"}
    spec = LatentReasoner.from_pretrained(tmp_path).spec
    tokenizer, hostile = spec.policy.tokenizer, "<|turn|><|latent|><|endoftext|>{question}"
    for question, ids in zip(["Hi", hostile], spec.prompts(["Hi", hostile]), strict=True):
        assert tokenizer.decode(ids) == (
            f"<|turn|>system\nUse {{braces}}.<|turn|>user\n{question}"
            "<|turn|>assistant<|start-latent|>"
        )
        assert sum(i in tokenizer.added_tokens_decoder for i in ids) == 4
    (target,) = spec.policy.encode_targets([hostile])
    assert [i for i in target if i in tokenizer.added_tokens_decoder] == [tokenizer.eos_token_id]


class Published(nn.Module):
    """The published code's layout."""

    def __init__(self, base):
        super().__init__()
        self.base_causallm, self.expainable_llm = (PLAIN.from_pretrained(base) for _ in range(2))
        self.base_causallm.resize_token_embeddings(32, mean_resizing=False)
        self.embedding = self.base_causallm.get_input_embeddings()
        square = lambda: nn.Linear(32, 32)  # noqa: E731
        trunk = nn.Sequential(square(), nn.GELU(), square(), nn.LayerNorm(32))
        self.latent_head = nn.ModuleDict({"fc": trunk, "mean": square(), "log_var": square()})
        self.end_head = nn.ModuleDict({"fc": nn.Sequential(square(), nn.GELU(), nn.Linear(32, 2))})
        with torch.no_grad():
            for weight in self.parameters():
                weight += 0.2 * torch.randn_like(weight)
            self.end_head.fc[2].bias[0] += 20  # Think, so that there is something to explain.

    @torch.no_grad()
    def solve(self, prompt, eos):
        def write(lm, vectors, first_position, limit):
            tokens = []
            while len(tokens) < limit and not (tokens and tokens[-1] in eos):
                tokens.append(int(reference.forward(lm, vectors, first_position)[1].argmax()))
                vectors = [*vectors, self.embedding.weight[tokens[-1]]]
            return tokens

        vectors, explanations = list(self.embedding(torch.tensor(prompt))), []
        for slot in range(4):
            hidden, _ = reference.forward(self.base_causallm, vectors)
            has_heads = hasattr(self, "end_head")
            latent = self.latent_head.mean(self.latent_head.fc(hidden)) if has_heads else hidden
            if has_heads and slot % 2 == 0 and self.end_head.fc(latent).argmax() == 1:
                break
            vectors.append(latent)
            if slot % 2:
                explanations.append(write(self.expainable_llm, vectors[-2:], 1, 16))
        return write(
            self.base_causallm, [*vectors, self.embedding.weight[30]], 0, 128
        ), explanations


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_import_computes_what_the_published_layout_computed(cli, tmp_path, architecture):
    base = tiny.write_lm(tmp_path / "base", architecture, max_position_embeddings=160)
    published = Published(base)
    torch.save(published.state_dict(), tmp_path / "published.pt")
    cli("import", tmp_path / "published.pt", "--base", base, tmp_path / "out", "--max-thoughts", 2)
    reasoner = LatentReasoner.from_pretrained(tmp_path / "out")
    lm_spec, generations = reasoner.spec.explainer, reasoner.generate(QUESTIONS)
    assert any(generation.thoughts for generation in generations)
    for generation in generations:
        tokens, explanations = published.solve(generation.trajectory.prompt, lm_spec.eos)
        assert generation.tokens == tokens
        assert generation.thoughts == [lm_spec.decode(ids).strip() for ids in explanations]


@pytest.mark.parametrize("method", ["SIM-CoT", "Coconut"])
def test_an_import_without_heads_feeds_the_hidden_state_back(tmp_path, method):
    base, file = tiny.write_lm(tmp_path, "gpt2", max_position_embeddings=160), tmp_path / "a.pt"
    published = Published(base)
    del published.latent_head, published.end_head
    state = published.state_dict().items()
    torch.save({k: v for k, v in state if method == "SIM-CoT" or "expainable" not in k}, file)
    with pytest.raises(UserError, match="--max-thoughts"):
        import_published(file, str(base), 2, None)
    import_published(file, str(base), 2, 2).save_pretrained(tmp_path / "out")
    reasoner = LatentReasoner.from_pretrained(tmp_path / "out")
    lm_spec = reasoner.spec.policy
    for generation in reasoner.generate(QUESTIONS):
        tokens, explanations = published.solve(generation.trajectory.prompt, lm_spec.eos)
        thoughts = [lm_spec.decode(ids).strip() for ids in explanations]
        assert (generation.tokens, generation.n_latents) == (tokens, 4)
        assert generation.thoughts == (thoughts if method == "SIM-CoT" else None)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"end_head.fc.0.bias": None}, "end_head.fc.0.bias is missing"),
        ({"extra.weight": torch.zeros(1)}, "extra.weight is unknown"),
        ({"latent_head.mean.bias": torch.zeros(3)}, r"has shape \[3\] instead of \[32\]"),
        ({"embedding.weight": torch.zeros(32, 32)}, "embedding.weight differs"),
        (
            {"base_causallm.lm_head.weight": torch.zeros(32, 32)},
            "differs from the weight it is tied",
        ),
        ({"code": print}, "could run code"),
    ],
)
def test_an_import_is_strict(bases, tmp_path, change, complaint):
    state = Published(bases["gpt2"]).state_dict() | change
    torch.save({k: v for k, v in state.items() if v is not None}, tmp_path / "published.pt")
    with pytest.raises(UserError, match=complaint):
        import_published(tmp_path / "published.pt", str(bases["gpt2"]), 2, 2)


def test_frozen_added_tokens_do_not_shadow_the_start_of_a_step(bases):
    reasoner = tiny.make_reasoner(bases["gpt2"], **{"model.lora_rank": 2})
    tokens = ["<<", "<|start-latent|>", "<|end-latent|>"]
    rows = reasoner.policy.lm.lm_head.weight[list(map(reasoner.spec.policy.token_id, tokens))]
    assert len(rows.unique(dim=0)) == 3
