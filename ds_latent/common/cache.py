"""Keep what a pass over all the data found, so that the next start can skip the pass."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ds_latent.common import files
from ds_latent.common.environment import cache_folder

T = TypeVar("T")


def cached(recipe: object, compute: Callable[[], T]) -> T:
    """`recipe` is all that the result depends on. Both are JSON data."""
    name = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    file = cache_folder() / f"{name}.json"
    with suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    result = compute()
    # A read-only home only costs time.
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(file, json.dumps(result))
    return result
