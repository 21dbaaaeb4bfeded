"""Tiny models of many families: each computes what eager attention computes, or is refused."""

import copy

import pytest
import torch
import transformers
from support import tiny
from support.families import MIXED, WINDOW, config_of, eager, saved, write_gemma
from torch.testing import assert_close

from ds_latent.common.errors import UserError
from ds_latent.model.admission import objection
from ds_latent.model.io.weights import blank_lm, load_lm
from ds_latent.model.kernels.attention import ATTENTION
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.policy import logits_of
from ds_latent.model.spec import read_lm_spec
from ds_latent.tasks.tiny_models import word_tokenizer

LENGTH = 40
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
    return write_gemma(tmp_path_factory.mktemp("gemma"))


def test_a_multimodal_models_language_model_gives_its_logits(gemma):
    (whole, folder), ids = gemma, torch.arange(LENGTH) % 29
    assert_close(tree_logits(load_lm(folder), ids), whole(ids[None]).logits[0])


def test_a_blank_model_in_bf16_has_the_buffers_of_a_loaded_one(gemma):
    blank, loaded = blank_lm(read_lm_spec(gemma[1]), torch.bfloat16), load_lm(gemma[1])
    assert {weight.dtype for weight in blank.parameters()} == {torch.bfloat16}
    assert_close(dict(blank.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)


def test_a_config_without_a_language_model_is_refused(tmp_path):
    transformers.CLIPConfig().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"\(clip\) holds no causal language model"):
        read_lm_spec(tmp_path)
