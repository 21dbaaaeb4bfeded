"""Build the reasoner that a run trains. Only rank 0 reads weights; the engine hands them on."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_latent.config.schema import Command, Config, ModelConfig
from ds_latent.distributed.shards import Shards
from ds_latent.model.explainer import Explainer
from ds_latent.model.io.folder import (
    is_model_folder,
    read_explainer,
    read_policy,
    save_weights,
    write_weights,
)
from ds_latent.model.io.weights import (
    assign_weights,
    blank_lm,
    distinct_weights,
    load_lm,
    new_policy,
)
from ds_latent.model.lora import add_adapters
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.spec import EXPLAINER, POLICY, ModelSpec
from ds_latent.runs.checkpoints import START

Part = Policy | Explainer


def blank_policy(spec: ModelSpec, dtype: torch.dtype) -> Policy:
    return Policy(blank_lm(spec.policy, dtype), spec.settings.heads)


def blank_reasoner(spec: ModelSpec, dtype: torch.dtype) -> LatentReasoner:
    policy, lm_spec = blank_policy(spec, dtype), spec.explainer
    explainer = Explainer(blank_lm(lm_spec, dtype), policy.width) if lm_spec else None
    return LatentReasoner(spec, policy, explainer)


def starting_reasoner(spec: ModelSpec, config: Config) -> LatentReasoner:
    model, heads, explainer = config.model, spec.settings.heads, None
    torch.manual_seed(config.run.seed)
    if is_model_folder(folder := Path(model.path)):
        policy = read_policy(folder, heads)
        if spec.explainer:
            explainer = read_explainer(folder, policy.width)
    else:
        policy = new_policy(spec, model)
        if spec.explainer:
            explainer = Explainer(load_lm(model.explainer or model.path), policy.width)
    return LatentReasoner(spec, policy, explainer)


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
