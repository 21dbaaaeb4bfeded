"""Build the reasoner that a run trains. Only rank 0 reads weights; the engine hands them on."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_latent.config import Config
from ds_latent.engine.checkpoints import FROZEN, Checkpoint
from ds_latent.engine.shards import Shards
from ds_latent.model.blueprint import EXPLAINER, POLICY, Blueprint
from ds_latent.model.explainer import Explainer
from ds_latent.model.folder import is_model_folder, read_explainer, read_policy
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.weights import assign_weights, blank_lm, load_lm, new_policy


def blank_reasoner(blueprint: Blueprint, dtype: torch.dtype) -> LatentReasoner:
    policy = Policy(blank_lm(blueprint.policy, dtype))
    codec = blueprint.explainer
    explainer = Explainer(blank_lm(codec, dtype), policy.width) if codec else None
    return LatentReasoner(blueprint, policy, explainer)


def starting_reasoner(blueprint: Blueprint, config: Config) -> LatentReasoner:
    model, explainer = config.model, None
    if is_model_folder(folder := Path(model.path)):
        policy = read_policy(folder)
        if blueprint.explainer:
            explainer = read_explainer(folder, policy.width)
    else:
        torch.manual_seed(config.run.seed)
        policy = new_policy(model.path, blueprint.policy, model.initial_log_variance)
        if blueprint.explainer:
            explainer = Explainer(load_lm(model.explainer or model.path), policy.width)
    return LatentReasoner(blueprint, policy, explainer)


def saved_reasoner(blueprint: Blueprint, saved: Checkpoint, shards: Shards) -> LatentReasoner:
    reasoner = blank_reasoner(blueprint, torch.float32)
    assign_weights(reasoner.policy, shards.weights(POLICY))
    if reasoner.explainer and EXPLAINER in shards.parts():
        assign_weights(reasoner.explainer, shards.weights(EXPLAINER))
    elif reasoner.explainer:
        reasoner.explainer = read_explainer(saved.folder / FROZEN, reasoner.policy.width)
    return reasoner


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
