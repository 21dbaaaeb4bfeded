"""The engine's settings as DeepSpeed's JSON, with the user's own merged in."""

import json
import re
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config, EngineConfig, Precision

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
# Other ZeRO options, and other gradient types, change how shards lie in a checkpoint.
_SUPPORTED_ZERO = re.compile(
    "stage3_.*|.*_bucket_size|overlap_comm|contiguous_gradients|reduce_scatter|sub_group_size"
    "|allgather_partitions|round_robin_gradients|offload_param|memory_efficient_linear"
)
MOST_LIVE = "stage3_max_live_parameters"
_ZERO = "zero_optimization"
_LARGEST_BUCKET = 50_000_000


def zero_config(
    config: Config, precision: Precision, trainable: bool, ranks: int, gathered: int
) -> dict[str, Any]:
    """At stage 3, so many parameters may be `gathered` at once."""
    engine = config.engine
    # With no optimizer, or no second rank, stages 1 and 2 shard nothing and only make copies.
    shards_optimizer = trainable and (ranks > 1 or engine.offload_optimizer)
    stage = engine.zero_stage if shards_optimizer or engine.zero_stage == 3 else 0
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": _LARGEST_BUCKET,
        "allgather_bucket_size": _LARGEST_BUCKET,
        "overlap_comm": False,
        # Stage 2 all-reduces either way, and under this name it first copies the bucket.
        "reduce_scatter": stage != 2,
        "stage3_param_persistence_threshold": 0,
        MOST_LIVE: gathered,
    }
    if trainable and engine.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    ours = {
        # The trainer cuts micro-batches itself, and calls step() after any number of them.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        # Stage 0 clips in `UnshardedStep`.
        "gradient_clipping": config.train.max_grad_norm if stage else 0,
        "bf16": {"enabled": precision == "bf16"},
        "zero_force_ds_cpu_optimizer": False,
    }
    extra = read_user_json(engine)
    return ours | extra | {_ZERO: zero | extra.get(_ZERO, {})}


def read_user_json(engine: EngineConfig) -> dict[str, Any]:
    """Without what it leaves to the trainer, or says just as the settings do."""
    if not (path := engine.deepspeed):
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"engine.deepspeed: cannot read {path} as JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get(_ZERO, {}), dict):
        raise UserError(f"engine.deepspeed: {path} should hold DeepSpeed's JSON object")
    zero = content.pop(_ZERO, {})
    top, zero = (
        {k: v for k, v in d.items() if not _is_open(k, v, engine)} for d in (content, zero)
    )
    keys = [*top, *(f"{_ZERO}.{key}" for key in zero)]
    refused = [key for key in keys if key in _OURS or _is_unsupported(key)]
    faults = [
        f"{key} (use {_OURS[key]})" if key in _OURS else f"{key} (not supported)" for key in refused
    ]
    if faults:
        raise UserError(f"engine.deepspeed: remove from {path}: {', '.join(faults)}")
    return top | {_ZERO: zero}


def _is_unsupported(key: str) -> bool:
    if key.startswith(f"{_ZERO}."):
        return not _SUPPORTED_ZERO.fullmatch(key.partition(".")[2])
    return key.startswith("data_types")


def _is_open(key: str, value: Any, engine: EngineConfig) -> bool:
    """Files written for transformers' Trainer say "auto" for what the trainer decides."""
    if not isinstance(value, dict):
        return value == "auto" or (key, value) == ("stage", engine.zero_stage)
    if key in ("optimizer", "scheduler"):
        return all(item == "auto" for item in value.get("params", {}).values())
    if key == "offload_optimizer":
        return value.get("device", "none") == ("cpu" if engine.offload_optimizer else "none")
    if key in ("fp16", "bf16"):
        enabled = value.get("enabled", False)
        return enabled in ("auto", key == engine.precision)
    return False
