"""The load check: does a model compute on trees what it does with transformers' eager attention?"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ds_latent.common.errors import first_line
from ds_latent.model.architecture import keep_layers, rope_switch, ropes
from ds_latent.model.kernels.attention import ATTENTION
from ds_latent.model.kernels.indices import integers
from ds_latent.model.kernels.llama import llama_stack
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.policy import logits_of

# Config keys for a length past which a model attends in another way.
_REACHES = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "keep_window_size",
    "index_topk",
    "floor_scale",
    "original_max_position_embeddings",
)
_SHORT_REACH = 4
_TRUNK_LENGTH, _LENGTH = 6, 12
_TOLERANCE = 1e-3
_WIDENED_LAYERS = 2
"""A model of no more is put into fp32 whole."""


def objection(lm: PreTrainedModel) -> str | None:
    """Why the model cannot run on trees; None if it can.

    The check runs on its own weights with every window cut to a few positions, so that a dozen
    tokens pass them all.
    """
    if any(isinstance(module, nn.Conv1d) for module in lm.modules()):
        return "it has convolutional or recurrent layers"
    short = copy.deepcopy(lm.config)
    reaches = dict(_shorten(short))
    if (fault := _fault(lm, short)) and reaches and not _fault(lm, lm.config):
        return f"{fault} past its " + " or ".join(f"{key} of {n}" for key, n in reaches.items())
    if not fault and lm.dtype != torch.float32 and llama_stack(lm):
        # Weights that are widened only while in use go through the modules, and not the stack.
        keep_layers(short, _WIDENED_LAYERS)
        return _fault(lm, short)
    return fault


def _shorten(config: PreTrainedConfig) -> Iterator[tuple[str, int]]:
    """Yields what it replaces. Nothing runs past a rope switch, so that stays where it is."""
    keys = _REACHES[:-1] if rope_switch(config) else _REACHES
    for values in (vars(config), *ropes(config)):
        for key in keys:
            if isinstance(reach := values.get(key), int) and reach > _SHORT_REACH:
                values[key] = _SHORT_REACH
                yield key, reach


@torch.no_grad()
def _fault(lm: PreTrainedModel, config: PreTrainedConfig) -> str | None:
    """Two trees, the first with two branches."""
    draws = torch.Generator().manual_seed(0)
    rows = torch.randint(lm.get_input_embeddings().num_embeddings, (3, _LENGTH), generator=draws)
    rows[1, :_TRUNK_LENGTH] = rows[0, :_TRUNK_LENGTH]
    weights = lm.state_dict()
    for name, weight in lm.named_parameters():
        # A gate that is still 0 would hide what it lets through once it is trained.
        if weight.dim() == 1 and not weight.any():
            weights[name] = 0.1 * torch.randn(weight.shape, generator=draws)
    try:
        eager = _twin(weights, config, "eager")(input_ids=rows, use_cache=False)
        expected = eager.logits[:, _TRUNK_LENGTH:]
        found = _branch_logits(_twin(weights, config, ATTENTION), rows)
    except NotImplementedError as error:
        return first_line(error)
    except Exception as error:  # An architecture may raise anything at inputs it does not expect.
        return f"it fails with {type(error).__name__}: {first_line(error)}"
    if (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        return None
    return "its logits differ from those of transformers' eager attention"


def _twin(weights: dict[str, Tensor], config: PreTrainedConfig, attention: str) -> PreTrainedModel:
    """A model made of these very tensors, without a copy. It computes in fp32."""
    with no_init_weights(), torch.random.fork_rng(devices=[]):
        twin = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention
        )
    twin.load_state_dict({name: weights[name] for name in twin.state_dict()}, assign=True)
    is_small = getattr(config, "num_hidden_layers", 1) <= _WIDENED_LAYERS
    # The model's type is that of its first weight. The others are widened only while in use.
    for name, weight in list(twin.named_parameters(remove_duplicate=False)):
        if is_small or twin.dtype != torch.float32:
            weight.data = weight.data.float()
        elif weight.dtype != torch.float32:
            owner, _, key = name.rpartition(".")
            register_parametrization(twin.get_submodule(owner), key, _Widened(), unsafe=True)
    return twin.eval()


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _branch_logits(lm: PreTrainedModel, rows: Tensor) -> Tensor:
    """[rows, positions after the trunk, vocabulary]. The last position has a call of its own."""
    cache, inputs = TreeKVCache(lm, 2), lm.get_input_embeddings()(rows)
    cache.extend(inputs[1:, :_TRUNK_LENGTH].flatten(0, 1), trunks(integers([_TRUNK_LENGTH] * 2)))
    if cache.layers < getattr(lm.config, "num_hidden_layers", 1):
        raise NotImplementedError("not all its layers use an attention that can be replaced")
    hidden = []
    for positions in torch.arange(_TRUNK_LENGTH, _LENGTH).tensor_split([-1]):
        branch, position = torch.cartesian_prod(torch.arange(len(rows)), positions).T
        places = Places(branch // 2, branch, position)
        hidden.append(cache.extend(inputs[branch, position], places).unflatten(0, (len(rows), -1)))
    return logits_of(lm, torch.cat(hidden, 1))
