"""Tiny models of many families: each computes what eager attention computes, or is refused."""

import copy

import pytest
import torch
import transformers
from support import tiny
from support.runs import metrics, train
from torch.testing import assert_close

from ds_latent import LatentReasoner
from ds_latent.common.errors import UserError
from ds_latent.model.admission import objection
from ds_latent.model.io.weights import blank_lm, load_lm
from ds_latent.model.kernels.attention import ATTENTION
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.policy import logits_of
from ds_latent.model.spec import read_lm_spec
from ds_latent.tasks.tiny_models import word_tokenizer

LENGTH, WINDOW = 40, 16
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
SLIDING = {"use_sliding_window": True} | MIXED
RIGHT = {
    **{
        family: {}
        for family in (
            "gemma",
            "gpt_neox",
            "mixtral",
            "olmo2",
            "phi",
            "phi3",
            "phimoe",
            "starcoder2",
        )
    },
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED,
    "gpt_oss": {},
    # It never reads this key.
    "llama": {"sliding_window": WINDOW},
    "ministral3": {},
    "qwen2": SLIDING,
    "qwen2_moe": SLIDING,
    "qwen3_moe": {"use_sliding_window": True},
}
REFUSED = {
    "bloom": ({}, "fails with"),
    "cohere": ({}, "logits differ"),
    "doge": ({}, "masks of their own"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "convolutional"),
    "mamba": ({}, "convolutional or recurrent"),
    "moshi": ({"ffn_dim": 32, "sliding_window": 50}, "past its sliding_window of 50"),
    "mpt": ({}, "attention that can be replaced"),
}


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


def tree_logits(lm, ids):
    """Half the positions as a trunk, and the others as its branch."""
    cache, inputs, half = TreeKVCache(lm, 1), lm.get_input_embeddings()(ids), len(ids) // 2
    position = torch.arange(half, len(ids))
    trunk = cache.extend(inputs[:half], trunks(torch.tensor([half])))
    branch = cache.extend(inputs[half:], Places(0 * position, 0 * position, position))
    return logits_of(lm, torch.cat([trunk, branch]))


@pytest.mark.parametrize("family", RIGHT)
def test_logits_and_gradients_equal_eager_attentions_past_the_window(family):
    plain = eager(config_of(family, **RIGHT[family]))
    for weight in plain.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    state = torch.get_rng_state()
    assert objection(plain) is None
    assert torch.equal(state, torch.get_rng_state())
    ours, ids = copy.deepcopy(plain), torch.randint(32, (LENGTH,))
    ours.config._attn_implementation = ATTENTION
    found, expected = tree_logits(ours, ids), plain(ids[None], use_cache=False).logits[0]
    assert_close(found, expected, rtol=1e-3, atol=1e-3)
    torch.autograd.backward([logits.square().mean() for logits in (found, expected)])
    gradients = ({name: w.grad for name, w in lm.named_parameters()} for lm in (ours, plain))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", REFUSED)
def test_what_trees_cannot_compute_is_refused_with_its_cause(family):
    changes, cause = REFUSED[family]
    assert cause in objection(eager(config_of(family, **changes)))


def test_the_explainer_is_checked_too(bases, tmp_path):
    with pytest.raises(UserError, match=r"\(cohere\) cannot run"):
        tiny.make_reasoner(bases["llama"], saved(eager(config_of("cohere")), tmp_path))


def test_longrope_runs_up_to_its_switch_and_no_further(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    config = config_of("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    reasoner = tiny.make_reasoner(saved(eager(config), tmp_path))
    assert len(reasoner.generate("1+" * 4 + "1")) == 1
    with pytest.raises(UserError, match=r"needs 25 positions .* 24 before its LongRoPE switches"):
        reasoner.generate("1+" * 5 + "1")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A multimodal Gemma 3, and its folder."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = config_of("gemma3_text", hidden_size=24, vocab_size=29, **MIXED)
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = eager(config, transformers.AutoModelForImageTextToText)
    return model, saved(model, tmp_path_factory.mktemp("gemma"))


def test_a_multimodal_models_language_model_gives_its_logits(gemma):
    (whole, folder), ids = gemma, torch.arange(LENGTH) % 29
    assert_close(tree_logits(load_lm(folder), ids), whole(ids[None]).logits[0])


def test_a_blank_model_in_bf16_has_the_buffers_of_a_loaded_one(gemma):
    blank, loaded = blank_lm(read_lm_spec(gemma[1]), torch.bfloat16), load_lm(gemma[1])
    assert {weight.dtype for weight in blank.parameters()} == {torch.bfloat16}
    assert_close(dict(blank.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)


def test_multimodal_gemma_trains_in_bf16_on_two_ranks(on_ranks, recipe, gemma, tmp_path):
    changes = {"model.path": str(gemma[1]), "engine.precision": "bf16", "train.steps": 1}
    changes |= {"latent.max_thoughts": 1, "prompt.max_answer_tokens": 4}
    on_ranks(2, train, "sft", recipe("sft", "run", changes))
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0
    trained = LatentReasoner.from_pretrained(tmp_path / "run/model")
    assert trained.policy.lm.config.model_type == "gemma3_text"


def test_a_config_without_a_language_model_is_refused(tmp_path):
    transformers.CLIPConfig().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"\(clip\) holds no causal language model"):
        read_lm_spec(tmp_path)
