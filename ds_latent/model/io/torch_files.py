"""Read what torch.save wrote, without running any code in it."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from ds_latent.common.errors import UserError, first_line

# DeepSpeed pickles these beside the tensors. Nothing here needs them, so they load as blanks.
_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


def load_tensors(path: Path) -> Any:
    """A torch.save file that holds tensors and plain data. Tensors are read only when used."""
    blanks = [(_blank_class(), name) for name in _DEEPSPEED_CLASSES]
    try:
        with torch.serialization.safe_globals(blanks):  # type: ignore[arg-type]
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        raise UserError(f"{path} holds more than tensors, and could run code: refused") from None
    except (RuntimeError, OSError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from None


def _blank_class() -> type:
    return type("Blank", (), {"__init__": lambda self, *_: None})
