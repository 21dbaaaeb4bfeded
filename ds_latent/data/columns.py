"""Which columns of a data set hold the question, the answer and the steps."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ds_latent.config.schema import Columns
from ds_latent.data.sources import Row

_USUAL = {
    "question": ("question", "problem", "prompt"),
    "answer": ("answer", "target", "reward_model.ground_truth"),
    "steps": ("steps",),
}
# Beside a question, these hold a part of it: SVAMP's Body, for one.
_PARTS_OF_A_QUESTION = (
    "body",
    "context",
    "passage",
    "story",
    "premise",
    "instruction",
    "input",
    "choices",
    "options",
)
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

Path = tuple[str, ...]
"""A column, or a key inside one."""


@dataclass(frozen=True)
class Layout:
    question: Callable[[Row], Any]
    answer: Callable[[Row], Any]
    steps: Callable[[Row], Any]


def find_layout(rows: Sequence[Row], given: Columns, setting: str) -> Layout:
    """Raises ValueError where the columns leave a doubt."""
    paths: dict[Path, None] = {}
    for row in rows:
        for name, value in row.items():
            inner = value if isinstance(value, dict) else ()
            paths |= dict.fromkeys([(name,), *((name, key) for key in inner)])
    listing = ", ".join(f"`{path[0]}`" for path in paths if len(path) == 1) or "nothing"

    def matching(*names: str) -> list[Path]:
        return [path for path in paths if ".".join(path).casefold() in names]

    def exactly(name: str) -> list[Path]:
        return [path for path in paths if ".".join(path) == name][:1]

    def named(role: str, name: str) -> Path:
        if len(found := exactly(name) or matching(name.casefold())) != 1:
            raise ValueError(f"the {role} is to come from `{name}`, but the columns are {listing}")
        return found[0]

    def reader(role: str) -> Callable[[Row], Any]:
        if (text := getattr(given, role)) is None:
            # ProsQA has a `target` beside its `answer`; two question columns may be its halves.
            found = (exactly(role) if role != "question" else []) or matching(*_USUAL[role])
            _refuse_doubt(
                role, found, matching(*_PARTS_OF_A_QUESTION), listing, f"{setting}.{role}"
            )
            return lambda row: _at(row, found[0]) if found else None
        if not (used := {name: named(role, name) for name in _PLACEHOLDER.findall(text)}):
            path = named(role, text)
            return lambda row: _at(row, path)
        return lambda row: _PLACEHOLDER.sub(lambda name: _cell(row, used[name[1]]), text)

    return Layout(reader("question"), reader("answer"), reader("steps"))


def _refuse_doubt(
    role: str, found: list[Path], parts: list[Path], listing: str, setting: str
) -> None:
    names = [".".join(path) for path in found]
    if len(names) > 1:
        raise ValueError(
            f"`{names[0]}` or `{names[1]}` could be the {role} (the columns are {listing}). "
            f"Choose one with {setting}, or join them there in a template."
        )
    if role == "question" and not names:
        raise ValueError(f"no `question` (the columns are {listing}). Name it with {setting}.")
    if role == "question" and parts:
        raise ValueError(
            f"`{parts[0][0]}` may be a part of the question (the columns are {listing}). Say which "
            f"you mean: {setting} '{{{parts[0][0]}}} {{{names[0]}}}', or {setting} {names[0]}."
        )


def _at(row: Row, path: Path) -> Any:
    value: Any = row
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(row: Row, path: Path) -> str:
    if not isinstance(value := number_as_text(_at(row, path)), str):
        raise ValueError(f"`{'.'.join(path)}` should be text or a number, got {value!r:.60}")
    return value.strip()


def number_as_text(value: Any) -> Any:
    """51.0 is 51. Anything but a number stays as it is."""
    if isinstance(value, float) and math.isfinite(value):
        return f"{Decimal(repr(value)).normalize():f}"
    return str(value) if isinstance(value, int) else value
