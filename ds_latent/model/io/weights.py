"""Give a spec weights: pretrained ones, a model folder's, or blank ones to be filled."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights
from transformers.utils import logging

from ds_latent.common.errors import UserError
from ds_latent.config.schema import ModelConfig
from ds_latent.model.admission import objection
from ds_latent.model.architecture import keep_layers, text_config
from ds_latent.model.io.hub_cache import locate
from ds_latent.model.kernels.attention import ATTENTION
from ds_latent.model.kernels.head import tune_head
from ds_latent.model.kernels.linear import tune_linear_layers
from ds_latent.model.policy import Policy
from ds_latent.model.spec import ModelSpec, loading
from ds_latent.model.text import LATENT_TOKENS, LMSpec

T = TypeVar("T")

HEADS = "heads.safetensors"
LM_PREFIX = "lm."
_DESCRIPTIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".yaml")
_NOTICES = ("LICENSE", "NOTICE", "README")


def starting_lm(source: str, layers: int | None = None, as_stored: bool = False) -> PreTrainedModel:
    """The LM that a run begins with: `source`'s weights, or random ones if it has none.

    Weights `as_stored` keep their type and stay mapped from their files, for an engine to cast.
    """
    pretrained = partial(_pretrained, as_stored=as_stored)
    return load_lm(source, layers, _untrained if has_no_weights(source) else pretrained)


def has_no_weights(source: str) -> bool:
    """Whether it is a folder of a config and a tokenizer alone, and no download that broke off."""
    if not Path(source).is_dir():
        return False
    return all(
        (entry.suffix in _DESCRIPTIONS or entry.name in _NOTICES)
        and not entry.name.endswith(".index.json")
        for entry in Path(source).iterdir()
        if not entry.name.startswith(".") or entry.name == ".cache"
    )


def _untrained(source: str | Path, config: PreTrainedConfig) -> PreTrainedModel:
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_config(text_config(config), **options).eval()


def _pretrained(
    source: str | Path, config: PreTrainedConfig, as_stored: bool = False
) -> PreTrainedModel:
    # With none, "auto" goes by the files, which a config may misdescribe.
    config.dtype = None
    is_nested = text_config(config) is not config
    kind = AutoModelForImageTextToText if is_nested else AutoModelForCausalLM
    lm, report = kind.from_pretrained(
        locate(source),
        config=config,
        dtype="auto" if as_stored else torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise UserError(f"{source} lacks the weight {min(report['missing_keys'])}")
    lm = _language_model_of(lm) if is_nested else lm
    if lm.dtype != torch.float32:
        # Buffers must be those of a blank model, as on the other ranks.
        stored = lm.state_dict()
        for name, usual in _unfilled(lm.config).named_buffers():
            lm.get_buffer(name).data = stored[name].to(usual.dtype) if name in stored else usual
    return lm


def load_lm(
    source: str | Path,
    layers: int | None = None,
    make: Callable[[str | Path, PreTrainedConfig], PreTrainedModel] = _pretrained,
) -> PreTrainedModel:
    """By default in fp32. Perhaps its first `layers` only. Of a multimodal model, the LM alone."""
    with loading(source), _without_progress_bar():
        config = AutoConfig.from_pretrained(locate(source), trust_remote_code=False)
        keep_layers(text_config(config), layers)
        lm = make(source, config)
    if cause := objection(lm):
        raise UserError(
            f"{source} ({config.model_type}) cannot run on ds-latent's attention: {cause}. "
            "Supported are models with softmax attention in every layer and a linear output head."
        )
    lm.config._attn_implementation = ATTENTION
    return _tuned(lm)


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    """A script that imported transformers before us would get a bar for every model."""
    before = logging.set_tqdm_hook(
        lambda make, args, options: make(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _language_model_of(multimodal: PreTrainedModel) -> PreTrainedModel:
    lm = _unfilled(text_config(multimodal.config))
    lm.base_model.load_state_dict(multimodal.get_decoder().state_dict(), assign=True)
    head = multimodal.get_output_embeddings().state_dict()
    lm.get_output_embeddings().load_state_dict(head, assign=True)
    lm.tie_weights()
    return lm


def blank_lm(lm_spec: LMSpec, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Its pages are never touched, so it takes no memory until weights arrive.

    Only the weights are of `dtype`. Buffers are those of a loaded model, as on rank 0.
    """
    lm = _unfilled(lm_spec.config)
    for weight in lm.parameters():
        weight.data = torch.empty_like(weight, dtype=dtype)
    return _tuned(lm)


def _unfilled(config: PreTrainedConfig) -> PreTrainedModel:
    with no_init_weights():
        lm = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=ATTENTION
        )
    lm.tie_weights()
    return lm.eval()


def _tuned(lm: PreTrainedModel) -> PreTrainedModel:
    """The same function and gradients, for less work."""
    # A tied table gets a dense gradient from the output head; the lookup need not build a second.
    table = lm.get_input_embeddings()
    table.sparse = table.weight is lm.get_output_embeddings().weight
    for name, module in list(lm.named_modules()):
        if isinstance(module, NewGELUActivation):  # Spelt out in eight kernels.
            lm.set_submodule(name, nn.GELU(approximate="tanh"))
    tune_linear_layers(lm)
    tune_head(lm.get_output_embeddings())
    return lm


@torch.no_grad()
def new_policy(spec: ModelSpec, model: ModelConfig, as_stored: bool = False) -> Policy:
    """A pretrained LM with the latent tokens and new heads."""
    lm, lm_spec = starting_lm(model.path, None, as_stored), spec.policy
    lm.resize_token_embeddings(lm_spec.config.vocab_size, mean_resizing=False)
    # That puts a new layer in the place of an untied head.
    _tuned(lm)
    for token in LATENT_TOKENS:
        # LoRA never trains these rows, and copies of `<<` would share its probability for good.
        like = token[1:-1] if model.lora_rank else "<<"
        pieces = lm_spec.tokenizer.encode(like, add_special_tokens=False)
        for table in (lm.get_input_embeddings().weight, lm.get_output_embeddings().weight):
            table[lm_spec.token_id(token)] = (table[pieces] if pieces else table).mean(0)
    return Policy(lm, spec).eval()


def load_heads(network: nn.Module, folder: Path, replaced: tuple[str, ...] = ()) -> None:
    """Fill in what a policy or an explainer has beside its LM.

    Weights whose names start as in `replaced` belong to a new part, which takes those that fit.
    """
    wanted = heads_of(network.state_dict())
    kept = {name for name in wanted if not name.startswith(replaced)}
    if not kept and not (folder / HEADS).exists():
        return
    with loading(folder / HEADS):
        found = load_file(folder / HEADS)
        if odd := kept ^ {name for name in found if not name.startswith(replaced)}:
            raise ValueError(f"{min(odd)} is missing or unknown")
        load_fitting(network, found)
        network.load_state_dict({name: found[name] for name in kept}, strict=False)


def load_fitting(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Copy in those of `weights` that the module has, by name and shape."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    fitting = {name: tensor for name, tensor in weights.items() if shapes.get(name) == tensor.shape}
    module.load_state_dict(fitting, strict=False)


def assign_weights(part: nn.Module, weights: dict[str, Tensor]) -> None:
    """Use these very tensors, without a copy. The inverse of `distinct_weights`."""
    own = part.state_dict(keep_vars=True)
    for name in distinct_weights(part):
        own[name].data = weights[name]


def heads_of(state: Mapping[str, T]) -> dict[str, T]:
    return {name: tensor for name, tensor in state.items() if not name.startswith(LM_PREFIX)}


def distinct_weights(part: nn.Module) -> dict[str, Tensor]:
    """The state dict with a tied weight under its first name only, as transformers stores it."""
    every = dict(part.named_parameters(remove_duplicate=False))
    aliases = every.keys() - dict(part.named_parameters()).keys()
    return {name: tensor for name, tensor in part.state_dict().items() if name not in aliases}
