"""Which special tokens a prompt gets, and which tokenizers a run refuses."""

import json
import string

import pytest
from support import tiny
from support.runs import read_inputs
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import LlamaConfig, PreTrainedTokenizerFast

from ds_latent import LatentReasoner
from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_config
from ds_latent.tasks.tiny_models import word_tokenizer
from ds_latent.trainer.start import fresh_start

ROW = {"question": "7+5", "steps": ["<<7+5=12>>"], "answer": "12"}
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def wrapping(pattern):
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    ids = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "<|end|>")]
    wrap = processors.TemplateProcessing(single=pattern, special_tokens=ids)
    tokenizer.backend_tokenizer.post_processor = wrap
    return tokenizer


def letters(without="", unknown="?", decoder=None, normalizer=None):
    pieces = ["<|end|>", *(c for c in string.printable if c not in without)]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token=unknown))
    tokenizer.decoder, tokenizer.normalizer = decoder or decoders.Fuse(), normalizer
    if decoder:
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


@pytest.fixture
def start(tmp_path):
    """The spec of a run that passed every check before its weights load."""

    def describe(name, tokenizer, context):
        LlamaConfig(max_position_embeddings=context).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    def spec(tokenizer, command="sft", rows=(ROW,), explainer=None, room=512, **settings):
        settings |= {"model.path": describe("lm", tokenizer, 512), "run.dir": tmp_path / "run"}
        if explainer:
            settings["model.explainer"] = describe("explainer", explainer, room)
        data = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
        settings |= {"data.train": data, "train.steps": 99, "train.batch_size": 1}
        inputs = read_inputs(command, load_config(command, settings))
        return fresh_start(inputs, "fp32")[1]

    return spec


def prompt_of(spec, question="7+5"):
    return spec.policy.tokenizer.decode(spec.prompts([question])[0])


@pytest.mark.parametrize(
    ("pattern", "template", "expected"),
    [
        ("$A <|end|>", "{question}", "7+5"),
        ("<s> $A <|end|>", "{question}", "<s>7+5"),
        ("<s> $A", "<s>{question}", "<s>7+5"),
        ("<s> $A <|end|>", "<s>{question}<|end|>", "<s>7+5<|end|>"),
        ("<|end|> $A", "{question}", "<|end|>7+5"),
        ("$A", "<s>{question}", "<s>7+5"),
    ],
)
def test_a_prompt_has_one_bos_and_no_added_eos(start, pattern, template, expected):
    spec = start(wrapping(pattern), **{"prompt.template": template})
    assert prompt_of(spec) == expected + "<|start-latent|>"
    # A special token in a question is text, and changes nothing around it.
    before, after = expected.split("7+5")
    spelt = "<|unknown|>" * 3
    assert prompt_of(spec, "<s>") == f"{before}{spelt}{after}<|start-latent|>"


def test_a_folder_from_before_keeps_the_prompts_that_it_was_trained_with(tmp_path):
    base, folder = (
        tiny.write_lm(tmp_path / "a", tokenizer=wrapping("<s> $A <|end|>")),
        tmp_path / "b",
    )
    tiny.make_reasoner(base, **{"prompt.template": "<s>{question}"}).save_pretrained(folder)
    assert prompt_of(LatentReasoner.from_pretrained(folder).spec) == "<s>7+5<|start-latent|>"
    manifest = json.loads((folder / "ds_latent.json").read_text())
    del manifest["settings"]["wraps_prompt"]
    (folder / "ds_latent.json").write_text(json.dumps(manifest))
    old = LatentReasoner.from_pretrained(folder).spec
    assert prompt_of(old) == "<s><s>7+5<|end|><|start-latent|>"

    def with_template(template):
        settings = {"model.path": "a", "data.train": "a", "run.dir": "b", "train.steps": 1}
        return old.configured(load_config("rl", settings | {"prompt.template": template}))

    assert prompt_of(with_template("<s>{question}")) == prompt_of(old)
    assert prompt_of(with_template("{question}=")) == "<s>7+5=<|start-latent|>"


@pytest.mark.parametrize(
    ("chat", "complaint"),
    [
        (
            "{% if messages | length > 1 %}{{ raise_exception('No system') }}{% endif %}" + TURNS,
            "prompt.system: .* No system",
        ),
        ("{{ messages[-1].content }}", "prompt.system: .* drops system messages"),
        ("{% for %}", "prompt.template: .* fails"),
        ("{{ messages[0].content + 1 }}", "prompt.template: .* fails"),
        ("hello", "prompt.template: .* does not show the question"),
    ],
)
def test_a_chat_template_that_fails_names_the_setting(start, chat, complaint):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = chat
    with pytest.raises(UserError, match=complaint):
        start(tokenizer, **{"prompt.template": "chat", "prompt.system": "1"})


@pytest.mark.parametrize(
    ("command", "flaw", "complaint"),
    [
        ("sft", {"without": "#"}, "cannot spell ###"),
        ("rl", {"without": "#", "unknown": None}, "cannot spell ###"),
        ("sft", {"decoder": decoders.WordPiece()}, "cannot spell ###.*'# # # 1'"),
        ("sft", {"without": "2"}, r"rows.jsonl.*the answer: it turns '### 12' into '### 1\?'"),
        ("rl", {"without": "2", "unknown": None}, "cannot spell any answer"),
        ("sft", {"without": "<", "unknown": None}, "model's tokenizer cannot spell the steps"),
        ("sft", {"without": "+"}, "model's tokenizer cannot spell the steps"),
    ],
)
def test_a_tokenizer_that_cannot_spell_is_refused(start, command, flaw, complaint):
    with pytest.raises(UserError, match=complaint):
        start(letters(**flaw), command)


def test_the_explainer_must_spell_the_steps_and_have_room_for_them(start):
    with pytest.raises(UserError, match="explainer's tokenizer cannot spell the steps"):
        start(letters(), explainer=letters(without="="))
    with pytest.raises(UserError, match=r"max_explanation_tokens: .* room for 10"):
        start(letters(), explainer=letters(), room=12)
    with pytest.raises(UserError, match="stands for 11 tokens, and the explainer has room for 10"):
        start(letters(), explainer=letters(), room=12, **{"prompt.max_explanation_tokens": 4})


def test_losses_that_cost_no_accuracy_are_let_through(start):
    rows = [ROW, {"question": "é", "steps": ["So It Is"], "answer": "Yes"}]
    lossy = letters(without=" ", unknown=None, normalizer=normalizers.Lowercase())
    assert start(lossy, rows=rows).policy.respell(["### Yes"]) == ["###yes"]
    assert start(letters(without="Y"), "rl", rows).policy.respell(["Yes"]) == ["?es"]
