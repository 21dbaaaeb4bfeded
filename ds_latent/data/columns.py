"""Which columns of a data set hold the question, the options, the answer and the steps."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from string import ascii_lowercase
from typing import Any

from ds_latent.config.schema import Columns
from ds_latent.data.cells import number_as_text, unpack_cell
from ds_latent.data.chat import as_messages, question_in, reply_in
from ds_latent.data.choices import Options, is_label, may_choose, read_options, show, with_options
from ds_latent.data.tables import Row

_USUAL = {
    "question": ("question", "problem", "prompt"),
    "answer": ("answer", "target", "reward_model.ground_truth"),
    "steps": ("steps",),
}
# Where no usual name is found, the first of these that is.
_OTHER_QUESTIONS = ("query", "instruction", "messages", "conversations", "conversation", "input")
_OTHER_ANSWERS = ("final_answer", "ground_truth", "correct_answer")
_CHOSEN = ("answerkey", "answer_key", "answer_idx", "answer_index", "correct", "label", "cop")
_SOLUTIONS = ("solution", "response", "completion", "output")

_LISTS = "choices|options|endings|candidates|alternatives"
_OPTIONS = re.compile(
    rf"question\.choices|(?:answer[ _-]?)?(?:{_LISTS}|opts)|(?:candidate|possible)[ _-]?answers"
)
_NAMES_OPTIONS = re.compile(rf"{_LISTS}|opts|choice|(?:candidate|possible).?answers", re.IGNORECASE)
_WRONG_OPTIONS = re.compile(r"(?:distractor|(?:incorrect|wrong)[ _-]?answer)s?[ _-]?\d?")
_ONE_OPTION = re.compile(
    r"(?:(option|choice|opt?|answer|ans|ending|candidate|alternative|sol)[ _-]?)?"
    r"\(?([a-j]|(?(1)\d\d?|(?!)))[.)]?"
)
_FIGURE = re.compile(r"[-+\d.,/ e]*")
# Beside a question, these may hold a part of it, or something that the model must not see.
_PARTS_OF_A_QUESTION = ("context", "passage", "story", "premise", "instruction", "input")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

Path = tuple[str, ...]
"""A column, or a key inside one."""
Reader = Callable[[Row], Any]


@dataclass(frozen=True)
class Layout:
    question: Reader
    options: Callable[[Row], Options | None]
    """Those that the question shows."""
    answer: Reader
    steps: Reader
    answer_column: str | None
    """None for a template."""
    is_worked: bool
    """The answer was found in a column of solutions, which is not to be taken whole."""


def has_question(names: Iterable[str], given: Columns) -> bool:
    """Whether a header or an object has the question's column."""
    wanted = [*_USUAL["question"], *_OTHER_QUESTIONS]
    if given.question is not None:
        wanted = _PLACEHOLDER.findall(given.question) or [given.question]
    tops = {name.partition(".")[0] for name in wanted}
    return not {name.casefold() for name in (*wanted, *tops)}.isdisjoint(map(str.casefold, names))


def find_layout(rows: Sequence[Row], given: Columns, setting: str, need_answer: bool) -> Layout:
    """Raises ValueError where the columns leave a doubt."""
    header = _Header(rows, setting)
    answer = header.column("answer", given.answer)
    asked: Path | None = None
    if given.question is None:
        asked = header.usual("question") or header.first(_OTHER_QUESTIONS)
        question, options = _usual_question(header, asked, answer)
    elif _PLACEHOLDER.search(given.question):
        question, options = header.template("question", given.question)
    else:
        asked = header.named("question", given.question)
        question, options = _reader(asked, question_in), lambda _: None
    is_worked = False
    if given.answer is None and not answer and need_answer:
        answer = header.first((*_OTHER_ANSWERS, *(_CHOSEN if options(rows[0]) else ())))
        if is_worked := not answer:
            is_chat = asked and as_messages(_at(rows[0], asked))
            answer = header.first(_SOLUTIONS) or (asked if is_chat else None)

    def reader(role: str, text: str | None, path: Path | None) -> Reader:
        return header.template(role, text)[0] if text and not path else _reader(path, reply_in)

    return Layout(
        question,
        options,
        reader("answer", given.answer, answer),
        reader("steps", given.steps, header.column("steps", given.steps)),
        ".".join(answer) if answer else None,
        is_worked,
    )


class _Header:
    """The columns of a table, looked up in any letter case."""

    def __init__(self, rows: Sequence[Row], setting: str) -> None:
        self.rows, self.setting = rows, setting
        self.paths: dict[Path, None] = {}
        for row in rows:
            for name, value in row.items():
                self.paths[name,] = None
                if isinstance(value, dict):
                    self.paths |= dict.fromkeys((name, key) for key in value)
        names = ", ".join(f"`{path[0]}`" for path in self.paths if len(path) == 1)
        self.listing = f"the columns are {names or 'nothing'}"

    def matching(self, *names: str) -> list[Path]:
        return [path for path in self.paths if ".".join(path).casefold() in names]

    def exactly(self, name: str) -> list[Path]:
        return [path for path in self.paths if ".".join(path) == name][:1]

    def first(self, names: Iterable[str]) -> Path | None:
        return next((path for name in names for path in self.matching(name)), None)

    def named(self, role: str, name: str) -> Path:
        if len(found := self.exactly(name) or self.matching(name.casefold())) != 1:
            raise ValueError(f"the {role} is to come from `{name}`, but {self.listing}")
        return found[0]

    def usual(self, role: str) -> Path | None:
        # ProsQA has a `target` beside its `answer`; two question columns may be its halves.
        found = (self.exactly(role) if role != "question" else []) or self.matching(*_USUAL[role])
        if len(found) > 1:
            raise ValueError(
                f"`{'.'.join(found[0])}` or `{'.'.join(found[1])}` could be the {role} "
                f"({self.listing}). Choose one with {self.setting}.{role}, or join them there in "
                "a template."
            )
        return found[0] if found else None

    def column(self, role: str, given: str | None) -> Path | None:
        """The one that was named, or else the usual one. None for a template."""
        if given is None:
            return self.usual(role)
        return None if _PLACEHOLDER.search(given) else self.named(role, given)

    def template(self, role: str, text: str) -> tuple[Reader, Reader]:
        """The filled template, and the options that it shows."""
        used = {name: self.named(role, name) for name in _PLACEHOLDER.findall(text)}

        def options(row: Row) -> Options | None:
            found = (_listed_options(row, path) for path in used.values())
            return next(filter(None, found), None)

        return lambda row: _PLACEHOLDER.sub(lambda name: _cell(row, used[name[1]]), text), options


def _usual_question(
    header: _Header, asked: Path | None, answer: Path | None
) -> tuple[Reader, Reader]:
    """The whole question, with its body and options, and those options."""
    setting = f"{header.setting}.question"
    if asked is None:
        raise ValueError(f"no `question` ({header.listing}). Name it with {setting}.")
    name = asked[0]
    asked = header.first([f"{name.casefold()}.stem"]) or asked
    body = header.first(["body"])
    # Alpaca's `input` is what its `instruction` speaks of.
    detail = header.first(["input"]) if name.casefold() == "instruction" else None
    doubtful = [p for p in header.matching(*_PARTS_OF_A_QUESTION) if p not in (asked, detail)]
    listed, unread = _option_lists(header)
    doubtful += unread
    if doubtful:
        part = ".".join(doubtful[0])
        raise ValueError(
            f"`{part}` may be a part of the question ({header.listing}). Say which you "
            f"mean: {setting} '{{{part}}} {{{name}}}', or {setting} {name}."
        )
    options = _reader(listed, read_options) if listed else _option_columns(header, name, answer)

    def question(row: Row) -> Any:
        if not isinstance(text := question_in(_at(row, asked)), str) or not text.strip():
            return text
        text = text.strip()
        if body and _at(row, body) and not text.startswith(before := _cell(row, body)):
            text = f"{before} {text}"
        if detail and _at(row, detail):
            text = f"{text}\n\n{_cell(row, detail)}"
        return with_options(text.strip(), options(row))

    return question, options


def _option_lists(header: _Header) -> tuple[Path | None, list[Path]]:
    """The column that lists the options, and the columns that may hold some too."""
    listed, doubtful = None, []
    for path in header.paths:
        name = ".".join(path).casefold()
        is_usual, is_wrong = _OPTIONS.fullmatch(name), _WRONG_OPTIONS.fullmatch(name)
        if not (is_usual or is_wrong or _NAMES_OPTIONS.search(path[-1])):
            continue
        cells = [cell for row in header.rows if (cell := unpack_cell(_at(row, path)))]
        if cells and is_usual and not listed and not any(map(_is_unlisted, cells)):
            listed = path
        elif cells and (is_usual or is_wrong or any(isinstance(c, list | dict) for c in cells)):
            doubtful.append(path)
    # Beside options that are shown, only a second usual list leaves a doubt.
    return listed, [p for p in doubtful if not listed or _OPTIONS.fullmatch(".".join(p).casefold())]


def _option_columns(header: _Header, asked: str, answer: Path | None) -> Reader:
    """Options that each have a column: A, B, C; option_a, option_b; choice1, choice2."""
    groups: dict[str, dict[str, Path]] = {}
    for path in header.paths:
        if found := _ONE_OPTION.fullmatch(".".join(path).casefold()):
            groups.setdefault(found[1] or "", {})[found[2]] = path
    runs = {prefix: _leading_run(group) for prefix, group in groups.items()}
    prefix = max(runs, key=lambda prefix: len(runs[prefix]), default="")
    if len(columns := runs.get(prefix, {})) < 2:
        return lambda _: None

    def options(row: Row) -> Options | None:
        return read_options({key.upper(): _at(row, path) for key, path in columns.items()})

    answer = answer or header.first((*_OTHER_ANSWERS, *_CHOSEN))
    cells = [{k: str(number_as_text(_at(r, p))) for k, p in columns.items()} for r in header.rows]
    chosen = [
        str(number_as_text(_at(row, answer))).strip() if answer else "" for row in header.rows
    ]
    is_clear = prefix in ("option", "choice", "op", "opt") or any(map(is_label, chosen, cells))
    is_text = not all(_FIGURE.fullmatch(cell) for row in cells for cell in row.values())
    fits = 2 * sum(map(may_choose, chosen, cells)) > len(cells)
    if is_clear or (is_text and fits):
        return options
    # `a` and `b` may as well be a sum's operands.
    if prefix or fits or (len(columns) > 2 and (is_text or columns["a"] != ("a",))):
        names = ", ".join(f"`{path[0]}`" for path in columns.values())
        raise ValueError(
            f"{names} may be the question's options. To show them, rename them `option_a`, "
            f"`option_b` and so on; to leave them out, give {header.setting}.question {asked}."
        )
    return lambda _: None


def _leading_run(columns: dict[str, Path]) -> dict[str, Path]:
    """From a, 0 or 1 on, for a column `i` beside A to D is no option."""
    keys = ascii_lowercase if "a" in columns else map(str, count(0 if "0" in columns else 1))
    return {key: columns[key] for key in takewhile(columns.__contains__, keys)}


def _is_unlisted(value: Any) -> bool:
    return read_options(value) is None


def _listed_options(row: Row, path: Path) -> Options | None:
    value = _at(row, path)
    is_listed = isinstance(value, list | dict) and _NAMES_OPTIONS.search(".".join(path))
    return read_options(value) if is_listed else None


def _reader(path: Path | None, convert: Callable[[Any], Any]) -> Reader:
    return lambda row: convert(_at(row, path)) if path else None


def _at(row: Row, path: Path) -> Any:
    value: Any = row
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(row: Row, path: Path) -> str:
    if options := _listed_options(row, path):
        return show(options)
    value = question_in(_at(row, path))
    items = [number_as_text(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"`{'.'.join(path)}` should be text or a number, got {value!r:.60}")
    return ", ".join(item.strip() for item in items)
