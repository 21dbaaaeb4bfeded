"""Build the networks that a run trains. Only rank 0 reads weights; the engine hands them on."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_latent.config.schema import Config
from ds_latent.distributed.shards import Shards
from ds_latent.distributed.zero import DTYPES
from ds_latent.model.explainer import Explainer
from ds_latent.model.io.folder import (
    explainer_source,
    is_model_folder,
    read_explainer,
    read_policy,
    write_weights,
)
from ds_latent.model.io.names import EXPLAINER, METHOD_WEIGHTS, POLICY
from ds_latent.model.io.saving import realised, save_weights
from ds_latent.model.io.weights import (
    assign_weights,
    blank_lm,
    distinct_weights,
    load_fitting,
    new_policy,
    starting_lm,
)
from ds_latent.model.latents import GaussianHead
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.spec import ModelSpec
from ds_latent.runs.checkpoints import START
from ds_latent.runs.restore import METHOD, adapt, fill_from_checkpoint, fill_from_start, start_file
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.method import Method
from ds_latent.trainer.start import Start


def build_networks(
    inputs: Inputs, start: Start, frozen: Path, shards: Shards | None, is_first: bool
) -> tuple[LatentReasoner, Method, Policy | None]:
    """The reasoner, the method, and the starting policy if the method needs it."""
    spec, config, dtype = start.read_spec(inputs, frozen), start.config, DTYPES[start.precision]
    is_fresh = is_first and not shards
    if is_fresh:
        reasoner = starting_reasoner(spec, config, start.replaced)
    else:
        reasoner = blank_reasoner(spec, dtype)
    method = inputs.new_method(reasoner.policy.width)
    if is_fresh:
        _freeze(reasoner, method, config, frozen)
        if (file := Path(config.model.path) / METHOD_WEIGHTS).is_file():
            load_fitting(method, load_file(file))
    if is_first and shards:
        _restore(reasoner, method, config, frozen, shards, dtype)
    else:
        for network in trained_networks(reasoner, method).values():
            adapt(network, config.model)
    reference = (
        Policy(blank_lm(spec.policy, dtype), spec).eval() if method.needs_reference else None
    )
    if reference and is_first:
        fill_from_start(reference, POLICY, frozen)
    return reasoner, method, reference


def blank_reasoner(spec: ModelSpec, dtype: torch.dtype) -> LatentReasoner:
    policy = Policy(blank_lm(spec.policy, dtype), spec)
    explainer = Explainer(blank_lm(spec.explainer, dtype), policy.width) if spec.explainer else None
    return LatentReasoner(spec, policy, explainer)


def starting_reasoner(
    spec: ModelSpec, config: Config, replaced: Collection[str] = ()
) -> LatentReasoner:
    model, explainer, as_stored = config.model, None, config.engine.precision == "bf16"
    torch.manual_seed(config.run.seed)
    is_trained = is_model_folder(folder := Path(model.path))
    policy = (
        read_policy(folder, spec, replaced) if is_trained else new_policy(spec, model, as_stored)
    )
    if isinstance(head := policy.latent_head, GaussianHead) and (
        "latent" in replaced or not is_trained
    ):
        nn.init.constant_(head.log_var.bias, model.initial_log_variance)
    if spec.explainer and is_trained and (folder / EXPLAINER).is_dir():
        explainer = read_explainer(folder, policy.width)
    elif spec.explainer:
        lm = starting_lm(explainer_source(model), model.explainer_layers, as_stored)
        explainer = Explainer(lm, policy.width)
    return LatentReasoner(spec, policy, explainer)


def trained_networks(reasoner: LatentReasoner, method: Method) -> dict[str, nn.Module]:
    if method.trains_explainer and reasoner.explainer:
        return {POLICY: reasoner.policy, EXPLAINER: reasoner.explainer}
    return {POLICY: reasoner.policy}


def _freeze(reasoner: LatentReasoner, method: Method, config: Config, frozen: Path) -> None:
    """Store the weights that the run needs and will not train."""
    if reasoner.explainer and not method.trains_explainer:
        write_weights(frozen / EXPLAINER, distinct_weights(reasoner.explainer))
    if config.model.lora_rank or method.needs_reference:
        (frozen / START).mkdir()
        for name, network in trained_networks(reasoner, method).items():
            save_weights(distinct_weights(network), start_file(frozen, name))


def _restore(
    reasoner: LatentReasoner,
    method: Method,
    config: Config,
    frozen: Path,
    shards: Shards,
    dtype: torch.dtype,
) -> None:
    for name, network in trained_networks(reasoner, method).items():
        fill_from_checkpoint(network, name, frozen, shards, config.model, dtype)
    assign_weights(method, realised(shards.weights(METHOD)))
    if reasoner.explainer and not method.trains_explainer:
        reasoner.explainer = read_explainer(frozen, reasoner.policy.width)


def recompute_layers(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own needs train mode, which turns dropout on."""

    def wrap(layer: nn.Module) -> None:
        plain = layer.forward

        def forward(*args: object, **kwargs: object) -> object:
            if not torch.is_grad_enabled():
                return plain(*args, **kwargs)
            return checkpoint(plain, *args, use_reentrant=False, **kwargs)  # type: ignore[arg-type]

        layer.forward = forward

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            wrap(module)
