"""Put a network's weights back together from a checkpoint's shards and starting weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from ds_latent.config.schema import ModelConfig
from ds_latent.distributed.shards import Shards
from ds_latent.model.io.saving import realised
from ds_latent.model.io.weights import assign_weights, distinct_weights
from ds_latent.model.lora import add_adapters
from ds_latent.runs.checkpoints import START

METHOD = "method"
"""Beside the policy and the explainer: the weights of the method and its loss terms."""


def start_file(frozen: Path, name: str) -> Path:
    return frozen / START / f"{name}.safetensors"


def adapt(network: Any, model: ModelConfig) -> None:
    if model.lora_rank:
        add_adapters(network.lm, model.lora_rank, model.lora_alpha)


def fill_from_start(network: nn.Module, name: str, frozen: Path) -> None:
    assign_weights(network, load_file(start_file(frozen, name)))


def fill_from_checkpoint(
    network: nn.Module,
    name: str,
    frozen: Path,
    shards: Shards,
    model: ModelConfig,
    dtype: torch.dtype,
) -> None:
    """Under LoRA, the shards hold only the adapters and the heads."""
    weights = realised(shards.weights(name), dtype)
    if model.lora_rank:
        fill_from_start(network, name, frozen)
        adapt(network, model)
        weights = distinct_weights(network) | weights
    assign_weights(network, weights)
