"""Turn a data set's rows into problems: Coconut's layout, raw GSM8K, or verl's."""

import ast
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Columns
from ds_latent.data.columns import Layout, find_layout, number_as_text
from ds_latent.data.sources import LONGEST_ROW, Row, read_rows
from ds_latent.rewards.answers import ANSWER_MARK

_GSM8K_MARK = "####"
_GSM8K_STEP = re.compile(r"<<[^<>]*>>")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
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


def read_problems(
    source: Path,
    need_steps: bool = False,
    need_answer: bool = True,
    columns: Columns | None = None,
    usual_split: str | None = None,
    setting: str = "--data.columns",
) -> list[Problem]:
    """`setting` is where the user would name the columns."""
    rows, problems = read_rows(source, usual_split), []
    try:
        layout = find_layout([row for _, row in rows], columns or Columns(), setting)
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    for index, (origin, row) in enumerate(rows):
        try:
            problem = _problem(index, origin, row, layout)
            if need_answer and problem.answer is None:
                hint = f"{setting}.answer names another column"
                raise ValueError(f"no `answer` (it has {_names(row)}); {hint}")
            if need_steps and problem.steps is None:
                raise ValueError(
                    "SFT needs `steps` (a list, which may be empty), or a GSM8K `answer` that ends "
                    f"in `#### n` (it has {_names(row)})"
                )
        except ValueError as error:
            raise UserError(f"{origin}: {error}") from None
        problems.append(problem)
    return problems


def fingerprint(problems: Sequence[Problem]) -> str:
    """Changes with the problems and their order, not with the file's name or white space."""
    digest = hashlib.sha256()
    for p in problems:
        digest.update(
            json.dumps([p.question, p.steps, p.answer, p.columns], sort_keys=True).encode()
        )
    return f"{len(problems)} rows, sha256 {digest.hexdigest()[:16]}"


def _problem(index: int, origin: str, row: Row, layout: Layout) -> Problem:
    if (asked := layout.question(row)) is None:
        raise ValueError(f"no `question` (it has {_names(row)})")
    question = _text(_chat(asked) if isinstance(asked, list) else asked, "`question`")
    steps, answer = _steps(layout.steps(row)), _answer(layout.answer(row))
    if (size := sum(map(len, (question, answer or "", *(steps or ()))))) > LONGEST_ROW:
        raise ValueError(f"has {size:,} characters, and the limit is {LONGEST_ROW:,}")
    if answer is not None and _GSM8K_MARK in answer:
        working, _, answer = answer.rpartition(_GSM8K_MARK)
        answer = _text(answer, f"the answer after {_GSM8K_MARK}")
        answer = answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer
        steps = tuple(_GSM8K_STEP.findall(working)) if layout.steps(row) in (None, "") else steps
    if any(ANSWER_MARK in text for text in (answer or "", *(steps or ()))):
        raise ValueError(f"a step or answer holds {ANSWER_MARK}, which marks the model's answer")
    columns = {key: value for key, value in row.items() if key not in ("question", "answer")}
    return Problem(index, question, steps, answer, origin, columns)


def _chat(messages: list[Any]) -> str:
    """verl's prompts. A system message becomes the start of the question."""
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    if roles not in (["user"], ["system", "user"]):
        raise ValueError(
            "the question should be text, or one user message after an optional system message; "
            f"got {messages!r:.60}"
        )
    return "\n\n".join(_text(message.get("content"), "a message") for message in messages)


def _steps(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        value = _steps_in_cell(value.strip())
    if not isinstance(value, list):
        raise ValueError(f"`steps` should be a list of texts, got {value!r:.60}")
    return tuple(_text(step, f"step {number}") for number, step in enumerate(value, 1))


def _steps_in_cell(text: str) -> Any:
    """A list as JSON, Python or NumPy writes it, <<...>> marks in a row, or a step on each line."""
    if not text.startswith("["):
        is_marks = not _GSM8K_STEP.sub("", text).strip()
        return _GSM8K_STEP.findall(text) if is_marks else list(filter(str.strip, text.split("\n")))
    # Item by item, since NumPy writes no commas and Python would join the items.
    if _QUOTED.sub("", text).strip("[], \n"):
        return text
    try:
        return [ast.literal_eval(item) for item in _QUOTED.findall(text)]
    except SyntaxError:
        return text


def _answer(value: Any) -> str | None:
    value = number_as_text(value)
    return None if value in (None, "") else _text(value, "`answer`")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} should be text, got {value!r:.60}")
    if not value.strip():
        raise ValueError(f"{name} is empty")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    value.encode()
    return value.strip()


def _names(row: dict[str, Any]) -> str:
    return (
        ", ".join(f"`{key}`" for key, value in row.items() if value not in (None, "")) or "nothing"
    )
