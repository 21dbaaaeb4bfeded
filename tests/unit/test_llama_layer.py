"""The layer with its own backward pass, against transformers' with eager attention."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support.families import MIXED, config_of, eager, saved
from support.runs import REPOSITORY
from torch.testing import assert_close

from ds_latent.distributed.memory import position_bytes
from ds_latent.model.admission import objection
from ds_latent.model.io.weights import load_lm
from ds_latent.model.kernels import llama
from ds_latent.model.kernels.linear import pooled_gradients
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks

LENGTH = 24
FAMILIES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "wide": ("llama", {"hidden_size": 288, "head_dim": 64, "intermediate_size": 512}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True} | MIXED),
    "qwen3": ("qwen3", {"num_key_value_heads": 1}),
    "left alone": ("llama", {"hidden_act": "gelu"}),
}


def in_three_calls(lm, inputs):
    """[trees, positions, width], likewise."""
    cache, found = TreeKVCache(lm, len(inputs)), []
    for positions in torch.arange(LENGTH).tensor_split([LENGTH - 5, LENGTH - 1]):
        tree, position = torch.cartesian_prod(torch.arange(len(inputs)), positions).T
        hidden = cache.extend(inputs[tree, position], Places(tree, tree, position))
        found.append(hidden.unflatten(0, (len(inputs), -1)))
    return torch.cat(found, 1)


def pair(name, folder):
    family, changes = FAMILIES[name]
    plain = eager(config_of(family, **changes))
    for weight in plain.parameters():
        weight.data += torch.randn_like(weight) / weight.shape[-1] ** 0.5
    return load_lm(saved(plain, folder)), plain


def outcome(lm, run, context=nullcontext):
    torch.manual_seed(0)
    inputs = torch.randn(4, LENGTH, lm.config.hidden_size).to(lm.dtype).requires_grad_()
    with context():
        hidden = run(inputs).float()
    weights = [inputs, *lm.model.layers.parameters(), lm.model.norm.weight]
    return hidden, *torch.autograd.grad((hidden * torch.randn_like(hidden)).sum(), weights)


@pytest.mark.parametrize("context", [nullcontext, pooled_gradients])
@pytest.mark.parametrize("name", FAMILIES)
def test_states_and_gradients_are_transformers(tmp_path, name, context):
    ours, plain = pair(name, tmp_path)
    assert_close(
        outcome(ours, partial(in_three_calls, ours), context),
        outcome(plain, lambda inputs: plain.model(inputs_embeds=inputs).last_hidden_state),
        rtol=1e-3,
        atol=1e-3,
    )


def test_bf16_rounds_alike_without_gradients_and_keeps_close_to_fp32(tmp_path):
    lm, _ = pair("qwen3", tmp_path)
    run = partial(in_three_calls, lm)
    exact = outcome(lm, run)
    for weight in lm.parameters():
        weight.data = weight.data.bfloat16()
    pooled = outcome(lm, run, pooled_gradients)
    torch.manual_seed(0)
    with torch.no_grad():
        assert torch.equal(pooled[0], run(torch.randn(4, LENGTH, 32).bfloat16()).float())
    for found, expected in zip(pooled, exact, strict=True):
        assert (found.float() - expected).norm() < 0.1 * expected.norm()


def test_a_call_of_16_layers_has_at_most_470_operators(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    from speed.answering import operators_of_a_call, untrained
    from speed.random_inputs import write_random_model

    write_random_model("random-narrow", tmp_path)
    assert 16 * 7 < operators_of_a_call(untrained(str(tmp_path))) <= 470


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_token_budget_s_estimate_covers_what_a_pass_keeps(tmp_path, family):
    sizes = {"hidden_size": 64, "head_dim": 16}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 256}
    lm, kept = load_lm(saved(eager(config_of(family, **sizes)), tmp_path)), {}
    weights = {weight.untyped_storage().data_ptr() for weight in lm.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    inputs = torch.randn(8 * LENGTH, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), pooled_gradients():
        TreeKVCache(lm, 8).extend(inputs, trunks(torch.full((8,), LENGTH)))
    used = sum(storage.nbytes() for at, storage in kept.items() if at not in weights)
    assert 0.25 < used / len(inputs) / position_bytes(lm) < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_load_check_covers_these_layers(monkeypatch, dtype):
    lm = eager(config_of("llama", num_hidden_layers=3, initializer_range=0.2)).to(dtype)
    assert objection(lm) is None
    monkeypatch.setattr(llama._Layer, "_rotate", lambda self, heads, *_: heads)
    assert "logits differ" in objection(lm)
