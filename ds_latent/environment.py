"""Defaults that libraries read when they are imported. A variable that is set already wins."""

import os

_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    # Huge pages for large tensors: on a CPU, page faults otherwise slow every update.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def library_defaults() -> dict[str, str]:
    """This process's environment, with the defaults filled in."""
    return _DEFAULTS | dict(os.environ)
