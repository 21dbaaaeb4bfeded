"""Build the reasoner that a run trains. Only rank 0 reads weights; the engine hands them on."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_latent.config import Command, Config, ModelConfig
from ds_latent.engine.checkpoints import START
from ds_latent.engine.shards import Shards
from ds_latent.model.blueprint import EXPLAINER, POLICY, Blueprint
from ds_latent.model.explainer import Explainer
from ds_latent.model.folder import (
    is_model_folder,
    read_explainer,
    read_policy,
    save_weights,
    write_weights,
)
from ds_latent.model.lora import add_adapters
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.weights import assign_weights, blank_lm, distinct_weights, load_lm, new_policy

Part = Policy | Explainer


def blank_policy(blueprint: Blueprint, dtype: torch.dtype) -> Policy:
    return Policy(blank_lm(blueprint.policy, dtype), blueprint.settings.heads)


def blank_reasoner(blueprint: Blueprint, dtype: torch.dtype) -> LatentReasoner:
    policy, codec = blank_policy(blueprint, dtype), blueprint.explainer
    explainer = Explainer(blank_lm(codec, dtype), policy.width) if codec else None
    return LatentReasoner(blueprint, policy, explainer)


def starting_reasoner(blueprint: Blueprint, config: Config) -> LatentReasoner:
    model, heads, explainer = config.model, blueprint.settings.heads, None
    torch.manual_seed(config.run.seed)
    if is_model_folder(folder := Path(model.path)):
        policy = read_policy(folder, heads)
        if blueprint.explainer:
            explainer = read_explainer(folder, policy.width)
    else:
        policy = new_policy(blueprint, model)
        if blueprint.explainer:
            explainer = Explainer(load_lm(model.explainer or model.path), policy.width)
    return LatentReasoner(blueprint, policy, explainer)


def trained_parts(reasoner: LatentReasoner, command: Command) -> dict[str, Part]:
    if command == "sft" and reasoner.explainer:
        return {POLICY: reasoner.policy, EXPLAINER: reasoner.explainer}
    return {POLICY: reasoner.policy}


def freeze(reasoner: LatentReasoner, command: Command, config: Config, frozen: Path) -> None:
    """Store the weights that the run needs and will not train."""
    if command == "rl" and reasoner.explainer:
        write_weights(frozen / EXPLAINER, distinct_weights(reasoner.explainer))
    if config.model.lora_rank or (command == "rl" and config.rl.kl_weight):
        (frozen / START).mkdir()
        for name, part in trained_parts(reasoner, command).items():
            file = _start_file(frozen, name)
            save_weights(distinct_weights(part), file, like=frozen / POLICY / "config.json")


def adapt(part: Part, model: ModelConfig) -> None:
    if model.lora_rank:
        add_adapters(part.lm, model.lora_rank, model.lora_alpha)


def fill_from_start(part: Part, name: str, frozen: Path) -> None:
    assign_weights(part, load_file(_start_file(frozen, name)))


def fill_from_checkpoint(
    part: Part, name: str, frozen: Path, shards: Shards, model: ModelConfig
) -> None:
    """Under LoRA, the shards hold only the adapters and the heads."""
    weights = shards.weights(name)
    if model.lora_rank:
        fill_from_start(part, name, frozen)
        adapt(part, model)
        weights = distinct_weights(part) | weights
    assign_weights(part, weights)


def _start_file(frozen: Path, part: str) -> Path:
    return frozen / START / f"{part}.safetensors"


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
