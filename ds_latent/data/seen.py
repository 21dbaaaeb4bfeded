"""Which questions a model was trained on, kept as 64-bit hashes."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem

SEEN = "seen.safetensors"
_SIGN = re.compile(r"([^\w\s])")


def hashes(problems: Iterable[Problem]) -> np.ndarray:
    """int64 [problems]. Copies of a question have one, whatever their case and spacing."""
    gists = (" ".join(" ".join(_SIGN.split(p.question.casefold())).split()) for p in problems)
    return np.frombuffer(b"".join(hashlib.sha256(g.encode()).digest()[:8] for g in gists), "<i8")


def union(*known: np.ndarray | None) -> np.ndarray | None:
    """None stands for a model that kept no record."""
    present = [part for part in known if part is not None]
    return np.unique(np.concatenate(present)) if present else None


def are_seen(problems: Sequence[Problem], seen: np.ndarray) -> list[bool]:
    return np.isin(hashes(problems), seen).tolist()


def write_seen(folder: Path, seen: np.ndarray | None) -> None:
    if seen is not None:
        (folder / SEEN).write_bytes(save({"questions": seen}))


def read_seen(folder: Path) -> np.ndarray | None:
    try:
        return load_file(folder / SEEN)["questions"] if (folder / SEEN).exists() else None
    except (SafetensorError, KeyError) as error:
        raise UserError(f"{folder / SEEN} is damaged: {error}") from None
