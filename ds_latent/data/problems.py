"""Turn the rows of files, or rows in memory, into problems."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Columns
from ds_latent.data.cells import as_text, number_as_text, sole
from ds_latent.data.choices import label_answers
from ds_latent.data.columns import Layout, find_layout, has_question
from ds_latent.data.decimals import with_decimal_points
from ds_latent.data.solutions import ANSWER_MARK, read_solution, read_steps
from ds_latent.data.sources import Source, read_tables
from ds_latent.data.tables import LONGEST_ROW, Row, Table, from_memory

_MOST_ANSWER_WORDS = 8

Steps = tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Problem:
    index: int
    """The 0-based row in the data, counted on through all its files."""
    question: str
    steps: Steps
    answer: str | None
    origin: str = ""
    """The file and row, for messages."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The file's other columns, which reward functions receive."""


def read_problems(
    source: Source | Sequence[Source],
    need_steps: bool = False,
    need_answer: bool = True,
    columns: Columns | None = None,
    usual_split: str | None = None,
    setting: str = "--data.columns",
) -> list[Problem]:
    """The problems in one source or several: files, globs, folders or data sets on the hub.

    `usual_split` is read where a source names no split; "train" also keeps test files out.
    `setting` is where the user would name the columns.
    """
    given = columns or Columns()
    tables = read_tables(source, usual_split, lambda names: has_question(names, given))
    return _problems(tables, need_steps, need_answer, given, setting)


def problems_from_rows(
    rows: Iterable[Row],
    need_steps: bool = False,
    need_answer: bool = True,
    columns: Columns | None = None,
    name: str = "data",
    setting: str = "data.columns",
) -> list[Problem]:
    """The problems in a list of dicts, a `datasets.Dataset` or a DataFrame, as a file would give.

    `name` stands for the rows in messages.
    """
    if isinstance(rows, dict | str):
        kind = type(rows).__name__
        raise UserError(f"{name} should be a list of dicts or one data set's split, not a {kind}")
    table = from_memory(name, rows)
    if not table.rows:
        raise UserError(f"{name} holds no problems")
    return _problems([table], need_steps, need_answer, columns or Columns(), setting)


def fingerprint(problems: Sequence[Problem]) -> str:
    """Changes with the problems and their order, not with the file's name or white space."""
    digest, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True).encode
    for p in problems:
        digest.update(encode([p.question, p.steps, p.answer, p.columns]).encode())
    return f"{len(problems)} rows, sha256 {digest.hexdigest()[:16]}"


def _problems(
    tables: list[Table], need_steps: bool, need_answer: bool, columns: Columns, setting: str
) -> list[Problem]:
    """Each table has a layout of its own."""
    problems: list[Problem] = []
    for table in tables:
        with _Blame(table.name) as blame:
            layout = find_layout([row for _, row in table.rows], columns, setting, need_answer)
            answers = _answers(table, layout, setting)
            for (origin, row), answer in zip(table.rows, answers, strict=True):
                blame.origin = origin
                problem = _problem(len(problems), origin, row, layout, *answer)
                if need_answer and problem.answer is None:
                    hint = f"{setting}.answer names another column"
                    raise ValueError(f"no `answer` (it has {_names(row)}); {hint}")
                if need_steps and problem.steps is None:
                    raise ValueError(
                        "SFT needs `steps` (a list, which may be empty), or an `answer` that is a "
                        f"worked solution (it has {_names(row)}); {setting}.steps names a column"
                    )
                problems.append(problem)
    return problems


@dataclass
class _Blame:
    """Turns a ValueError into a refusal of what `origin` names by then."""

    origin: str

    def __enter__(self) -> "_Blame":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ValueError):
            raise UserError(f"{self.origin}: {error}") from None


def _answers(table: Table, layout: Layout, setting: str) -> Iterable[tuple[str | None, Steps]]:
    """Each row's final answer, and the steps of the solution that it was taken from."""
    as_typed = f"{setting}.answer '{{{layout.answer_column}}}'"
    answers, steps, options = [], [], []
    with _Blame(table.name) as blame:
        for origin, row in table.rows:
            blame.origin = origin
            value = number_as_text(sole(layout.answer(row)))
            text = None if value in (None, "") else as_text(value, "`answer`")
            _limit(len(text or ""))
            solution = read_solution(text) if text else None
            if (
                layout.is_worked
                and text
                and ("\n" in solution.answer if solution else _is_prose(text))
            ):
                raise ValueError(
                    f"`{layout.answer_column}` marks no final answer with ####, \\boxed{{}} or "
                    f"`The answer is`. To take all of it, name it with {setting}.answer."
                )
            answers.append(solution.answer if solution else text)
            steps.append(solution.steps if solution else None)
            options.append(layout.options(row))
        blame.origin = table.name
        answers = label_answers(answers, options, setting)
        if table.delimiter and layout.answer_column:
            answers = with_decimal_points(answers, table.delimiter, as_typed)
    return zip(answers, steps, strict=True)


def _problem(
    index: int, origin: str, row: Row, layout: Layout, answer: str | None, worked: Steps
) -> Problem:
    if (asked := layout.question(row)) is None:
        raise ValueError(f"no `question` (it has {_names(row)})")
    question, listed = as_text(asked, "`question`"), layout.steps(row)
    steps = worked if listed in (None, "") and worked is not None else read_steps(listed)
    texts = answer or "", *(steps or ())
    _limit(len(question) + sum(map(len, texts)))
    if ANSWER_MARK in " ".join(texts):
        raise ValueError(f"a step or answer holds {ANSWER_MARK}, which marks the model's answer")
    columns = {key: value for key, value in row.items() if key not in ("question", "answer")}
    return Problem(index, question, steps, answer, origin, columns)


def _limit(size: int) -> None:
    if size > LONGEST_ROW:
        raise ValueError(f"has {size:,} characters, and the limit is {LONGEST_ROW:,}")


def _is_prose(text: str) -> bool:
    return "\n" in text or len(text.split()) > _MOST_ANSWER_WORDS


def _names(row: dict[str, Any]) -> str:
    return (
        ", ".join(f"`{key}`" for key, value in row.items() if value not in (None, "")) or "nothing"
    )
