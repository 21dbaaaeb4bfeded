"""The environment variables that ds-latent reads and sets."""

import os
from pathlib import Path

# Libraries read these when they are imported.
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


def cache_folder() -> Path:
    return Path(os.environ.get("DS_LATENT_CACHE") or Path.home() / ".cache" / "ds-latent")
