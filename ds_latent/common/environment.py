"""What ds-latent reads and sets in its process: environment variables, and the allocator."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# Libraries read these when they are imported.
_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    # Huge pages for large tensors: on a CPU, page faults otherwise slow every update.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN keeps the code for so many shapes of a product, at most of a megabyte each.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Also the most that glibc chooses by itself.
_LARGEST_KEPT_BYTES = 2**25


def library_defaults() -> dict[str, str]:
    """This process's environment, with the defaults filled in."""
    return _DEFAULTS | dict(os.environ)


@contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables, or unset them with None, for the time being.

    Those that libraries set meanwhile are put back too.
    """

    def become(wanted: Mapping[str, str | None]) -> None:
        for name in os.environ.keys() | wanted.keys():
            if (value := wanted.get(name)) != os.environ.get(name):
                os.environ.pop(name) if value is None else os.environ.update({name: value})

    before = dict(os.environ)
    become({**before, **values})
    try:
        yield
    finally:
        become(before)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc would hand each step's tensors back to the system, which zeroes them for the next."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
    try:
        yield
    finally:
        # What glibc pairs with that threshold by itself.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BYTES)
        libc.malloc_trim(0)


@contextmanager
def sparing_old_objects() -> Iterator[None]:
    """The garbage collector would walk the libraries and all the data every few steps."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes millions of objects and no cycles, which the collector would rewalk."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_folder() -> Path:
    return Path(os.environ.get("DS_LATENT_CACHE") or Path.home() / ".cache" / "ds-latent")
