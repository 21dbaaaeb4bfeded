"""The engine's settings as DeepSpeed's JSON, with the user's own merged in."""

import json
from pathlib import Path
from typing import Any

from ds_latent.config import Config, Precision
from ds_latent.errors import UserError

# What the trainer decides, and the setting that decides it.
_OURS = {
    "optimizer": "train.lr and train.weight_decay",
    "scheduler": "train.lr_schedule",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "engine.token_budget",
    "gradient_accumulation_steps": "engine.token_budget",
    "managed_gradient_accumulation": "engine.token_budget",
    "gradient_clipping": "train.max_grad_norm",
    "fp16": "engine.precision",
    "bf16": "engine.precision",
    "torch_autocast": "engine.precision",
    "checkpoint": "checkpoint.every",
    "zero_optimization.stage": "engine.zero_stage",
    "zero_optimization.offload_optimizer": "engine.offload_optimizer",
}
_LARGEST_BUCKET = 50_000_000


def zero_config(
    config: Config, precision: Precision, trainable: bool, ranks: int
) -> dict[str, Any]:
    engine = config.engine
    # With no optimizer, or no second rank, stages 1 and 2 shard nothing and only make copies.
    shards_optimizer = trainable and (ranks > 1 or engine.offload_optimizer)
    stage = engine.zero_stage if shards_optimizer or engine.zero_stage == 3 else 0
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": _LARGEST_BUCKET,
        "allgather_bucket_size": _LARGEST_BUCKET,
        "overlap_comm": False,
        "stage3_param_persistence_threshold": 0,
    }
    if trainable and engine.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    ours = {
        # The trainer cuts micro-batches itself, and calls step() after any number of them.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.train.max_grad_norm,
        "bf16": {"enabled": precision == "bf16"},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    return _merge(ours, read_user_json(engine.deepspeed)) if engine.deepspeed else ours


def read_user_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"engine.deepspeed: cannot read {path} as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"engine.deepspeed: {path} should hold one JSON object")
    return _checked(content, path, prefix="")


def _checked(section: dict[str, Any], path: Path, prefix: str) -> dict[str, Any]:
    """Without the "auto" values of files written for transformers' Trainer."""
    kept = {}
    for key, value in section.items():
        if isinstance(value, dict):
            value = _checked(value, path, f"{prefix}{key}.")
        if value in ("auto", {}):
            continue
        if setting := _OURS.get(prefix + key):
            raise UserError(f"engine.deepspeed: remove {prefix}{key} from {path}; use {setting}")
        kept[key] = value
    return kept


def _merge(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    merged = base | extra
    for key in base.keys() & extra.keys():
        if isinstance(base[key], dict) and isinstance(extra[key], dict):
            merged[key] = _merge(base[key], extra[key])
    return merged
