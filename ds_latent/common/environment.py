"""What ds-latent reads and sets in its process: environment variables, and the allocator."""

import ctypes
import os
import platform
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
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Also the most that glibc chooses by itself.
_LARGEST_KEPT_BYTES = 2**25


def library_defaults() -> dict[str, str]:
    """This process's environment, with the defaults filled in."""
    return _DEFAULTS | dict(os.environ)


def keep_freed_memory() -> None:
    """glibc would hand each step's tensors back to the system, which zeroes them for the next."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)


def cache_folder() -> Path:
    return Path(os.environ.get("DS_LATENT_CACHE") or Path.home() / ".cache" / "ds-latent")
