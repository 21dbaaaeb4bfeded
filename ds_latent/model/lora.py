"""LoRA through peft, on every linear layer of an LM but its output head."""

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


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


def merge_adapters(lm: PreTrainedModel) -> None:
    from peft.tuners.lora import LoraLayer

    for name, module in list(lm.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            lm.set_submodule(name, module.get_base_layer())
