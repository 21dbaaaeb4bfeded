"""Problems in a file that processes map, and so hold once between them."""

import mmap
import pickle
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from ds_latent.data.problems import Problem

_VALUES = attrgetter(*(field.name for field in fields(Problem)))


def write_problems(problems: Sequence[Problem], file: IO[bytes]) -> np.ndarray:
    """Returns [problems, 2]: where each one starts and ends."""
    edges = np.cumsum([0, *(file.write(pickle.dumps(_VALUES(problem))) for problem in problems)])
    file.flush()
    return np.stack([edges[:-1], edges[1:]], 1)


class MappedProblems(Sequence[Problem]):
    """It pickles as its file's name, and the receiver maps that file."""

    def __init__(self, path: str, spans: np.ndarray) -> None:
        self._path, self._spans = path, spans
        with Path(path).open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedProblems, (self._path, self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[row] for row in range(len(self))[place]]
        start, end = self._spans[place].tolist()
        return Problem(*pickle.loads(self._content[start:end]))
