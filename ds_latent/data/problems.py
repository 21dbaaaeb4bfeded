"""Read problems from JSON or JSON Lines, in Coconut's layout or as raw GSM8K."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from ds_latent.errors import UserError
from ds_latent.rewards.answers import ANSWER_MARK

_GSM8K_MARK = "####"
_GSM8K_STEP = re.compile(r"<<[^<>]*>>")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Problem:
    index: int
    """The 0-based row in the data."""
    question: str
    steps: tuple[str, ...] | None
    answer: str | None
    origin: str = ""
    """The file and row, for messages."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The file's other columns, which reward functions receive."""


def read_problems(path: Path, need_steps: bool = False, need_answer: bool = True) -> list[Problem]:
    problems = []
    for index, (origin, row) in enumerate(_rows(path)):
        try:
            problem = _problem(index, origin, row)
            if need_answer and problem.answer is None:
                raise ValueError(f"no `answer` (it has {_names(row)})")
            if need_steps and problem.steps is None:
                raise ValueError(
                    "SFT needs `steps` (a list, which may be empty), or a GSM8K `answer` that ends "
                    f"in `#### n` (it has {_names(row)})"
                )
        except ValueError as error:
            raise UserError(f"{origin}: {error}") from None
        problems.append(problem)
    if not problems:
        raise UserError(f"{path} holds no problems")
    return problems


def fingerprint(problems: Sequence[Problem]) -> str:
    """Changes with the problems and their order, not with the file's name or white space."""
    digest = hashlib.sha256()
    for p in problems:
        digest.update(
            json.dumps([p.question, p.steps, p.answer, p.columns], sort_keys=True).encode()
        )
    return f"{len(problems)} rows, sha256 {digest.hexdigest()[:16]}"


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if text.lstrip().startswith("["):
        for number, row in enumerate(_parse(text, path, first_line=1), 1):
            yield f"{path}, row {number}", row
        return
    # Not splitlines(), which also cuts at separators that JSON allows inside a string.
    for number, content in enumerate(text.split("\n"), 1):
        if content.strip():
            yield f"{path}, line {number}", _parse(content, path, first_line=number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Expected one array of objects, or one object a line."
        ) from None


def _problem(index: int, origin: str, row: Any) -> Problem:
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with a `question`, got {row!r:.60}")
    if "question" not in row:
        raise ValueError(f"no `question` (it has {_names(row)})")
    question = _text(row["question"], "`question`")
    steps, answer = _steps(row.get("steps")), _answer(row.get("answer"))
    if answer is not None and _GSM8K_MARK in answer:
        working, _, answer = answer.rpartition(_GSM8K_MARK)
        answer = _text(answer, f"the answer after {_GSM8K_MARK}")
        answer = answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer
        steps = tuple(_GSM8K_STEP.findall(working)) if steps is None else steps
    if any(ANSWER_MARK in text for text in (answer or "", *(steps or ()))):
        raise ValueError(f"a step or answer holds {ANSWER_MARK}, which marks the model's answer")
    columns = {key: value for key, value in row.items() if key not in ("question", "answer")}
    return Problem(index, question, steps, answer, origin, columns)


def _steps(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list):
        raise ValueError(f"`steps` should be a list of texts, got {value!r:.60}")
    return tuple(_text(step, f"step {number}") for number, step in enumerate(value, 1))


def _answer(value: Any) -> str | None:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return f"{Decimal(repr(value)).normalize():f}"
    return None if value is None else _text(value, "`answer`")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} should be text, got {value!r:.60}")
    if not value.strip():
        raise ValueError(f"{name} is empty")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    value.encode()
    return value.strip()


def _names(row: dict[str, Any]) -> str:
    return ", ".join(f"`{key}`" for key, value in row.items() if value is not None) or "nothing"
