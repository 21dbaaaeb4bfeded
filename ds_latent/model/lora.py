"""LoRA through peft, on every linear layer of an LM but its output head."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ds_latent.model.io.saving import Deferred


def add_adapters(lm: PreTrainedModel, rank: int, alpha: float | None) -> None:
    """In place. The LM's own weights are frozen."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
    )
    inject_adapter_in_model(config, lm)


def remove_adapters(lm: PreTrainedModel) -> dict[str, Deferred]:
    """Returns the weights that had one, with it merged in."""
    from peft.tuners.lora import LoraLayer

    def merged(layer: Any, weight: Tensor) -> Tensor:
        # peft merges in place, which would keep every mapped weight in memory.
        stored, weight.data = weight.data, weight.data.clone()
        layer.merge()
        found, weight.data = weight.data, stored
        return found

    weights = {}
    # From the inside out: a layer of experts has a wrapper for each of its weights.
    for name, module in reversed(list(lm.named_modules())):
        if isinstance(module, LoraLayer):
            lm.set_submodule(name, base := module.get_base_layer())
            weight = getattr(base, key := getattr(module, "parameter_name", "weight"))
            path = f"{name.replace('.base_layer', '')}.{key}"
            weights[path] = Deferred(weight.shape, partial(merged, module, weight))
    return weights
