"""The final answer and the steps in a worked solution."""

import re
from typing import Any, NamedTuple

from ds_latent.data.cells import as_text, unpack_cell

ANSWER_MARK = "###"
"""What the model writes before its answer."""

_GSM8K_MARK = "####"
_GSM8K_STEP = re.compile(r"<<[^<>]*>>")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_NUMBER_THEN_PROSE = re.compile(r"(\S*\d\S*) *\n\s*[^\W\d]{2}.*", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[(),]|\\text\{|\}|and|or|[a-z] ?=)*+")
_AROUND_A_BOX = re.compile(r"(?:[\s$.]|\\[()\[\]])*+")
_STATED = re.compile(
    r"(?:(?:the )?(?:final |correct )?answer is\**:|(?:^|final )\**answer\**:)[\s*]*+(.+)\Z"
    r"|<answer>\s*+([^\n]+?)\s*</answer>\Z",
    re.IGNORECASE | re.MULTILINE,
)
# `as` and `so` may belong to an answer (3 times as many), but not after a number or a comma.
_REASON = (
    r"(?:(?<=\S)(?:[,;:.]| [-\N{EN DASH}\N{EM DASH}])? \(?because"
    r"|(?:(?<=[\d$})%*])\.?|(?<=\b(?-i:[A-J]))|(?<=\S)[,;:]|(?<=\S) [-\N{EN DASH}\N{EM DASH}]) \(?"
    r"(?:since|as(?! well)|so|which|given|hence|thus|therefore|that is|i\.e\.)"
    r"|(?<=[a-z]) \(?since(?= .*(?:=|\b(?:is|are|was|has|have|it|we)\b))),? .+"
    r"|(?<=\d) \([\d .,$]+[-+*/x][^()=]+=[^()]+\)\.?$"
)
_IN_PASSING = re.compile(
    rf"the (?:final |correct )?answer is (?!not .* because)((?:\S+ ){{0,2}}\S+?)(?:{_REASON})?\Z",
    re.IGNORECASE,
)
_AFTER_THINKING = re.compile(r"</think>\s*((?:\S+ ){0,2}\S+)\Z")
_STEP_BREAK = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!Mrs\.)(?<!^\d\.)\s++(?=[A-Z])"
    r"|\n\s*+(?=[A-Z]|\d+\. |[-*] )",
    re.MULTILINE,
)
_MARKUP = re.compile(r"^#+ |</?think>", re.MULTILINE)
_CLOSING = re.compile(r"####[^#\n]*+(\nThe answer is.*+)?\s*+\Z")
_ENDING = 1000
"""The closing characters in which a stated answer is looked for."""


class Solution(NamedTuple):
    answer: str
    steps: tuple[str, ...] | None


def read_solution(text: str) -> Solution | None:
    """None where no final answer is marked, so that `text` may be the answer itself."""
    working, mark, rest = text.rpartition(_GSM8K_MARK)
    if mark and (digits := rest.strip()).isdigit():  # Nearly all of GSM8K, without a search.
        return Solution(digits, tuple(_GSM8K_STEP.findall(working)))
    begin = len(working + mark)
    ending = max(begin, len(text) - _ENDING)
    boxed, stated = _boxed(text, begin), _STATED.search(text, ending)
    if boxed and stated and boxed[2] > stated.start():
        stated = None
    if stated:
        answer, working = _plain(stated[1] or stated[2]), text[: stated.start()]
    elif boxed and not _AROUND_A_BOX.fullmatch(text[begin : boxed[1]] + text[boxed[2] :]):
        answer, working = as_text(boxed[0], r"the answer in \boxed{}"), text
    elif last := _IN_PASSING.search(text, ending) or _AFTER_THINKING.search(text, ending):
        answer, working = _plain(last[1]), text[: last.start()]
    elif mark:
        answer = as_text(rest, f"the answer after {_GSM8K_MARK}")
        answer = _without_reason(answer) if re.match(r"[-$]*\d", answer) else answer
        answer = number[1] if (number := _NUMBER_THEN_PROSE.fullmatch(answer)) else answer
        return Solution(_without_thousands(answer), tuple(_GSM8K_STEP.findall(working)))
    else:
        return None
    steps = _GSM8K_STEP.findall(working) or _sentences(working)
    return Solution(_without_thousands(answer) if mark else answer, tuple(steps) or None)


def read_steps(value: Any) -> tuple[str, ...] | None:
    """A list; or in a cell such a list, <<...>> marks in a row, or a step on each line."""
    if value is None:
        return None
    if isinstance(value, str):
        value = _steps_in_cell(value.strip())
    if not isinstance(value, list):
        raise ValueError(f"`steps` should be a list of texts, got {value!r:.60}")
    return tuple(as_text(step, f"step {number}") for number, step in enumerate(value, 1))


def _steps_in_cell(text: str) -> Any:
    if isinstance(listed := unpack_cell(text), list):
        return listed
    if re.fullmatch(r"""\[\s*['"].*""", text):  # A list that was cut short.
        return text
    text = _CLOSING.sub("", text)
    if not _GSM8K_STEP.sub("", text).strip(" \t\n[],"):
        return _GSM8K_STEP.findall(text)
    return list(filter(str.strip, text.split("\n")))


def _boxed(text: str, begin: int) -> tuple[str, int, int] | None:
    """The content, start and end of the last box, or of the last boxes that form a list."""
    contents: list[str] = []
    start = end = begin
    while box := _BOX.search(text, end):
        if (stop := box.end() if box[1] else _closing_brace(text, box.end())) is None:
            break
        if not contents or not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents, start = [], box.start()
        contents.append(box[1].rstrip(".,") if box[1] else text[box.end() : stop - 1].strip())
        end = stop
    return (", ".join(dict.fromkeys(contents)), start, end) if contents else None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return brace.end()
    return None


def _plain(answer: str) -> str:
    """Up to the end of its sentence, without its reason and Markdown's stars."""
    answer = _STEP_BREAK.split(answer)[0]
    answer = inner[1] if (inner := _IN_PASSING.search(answer)) else answer
    answer = _without_reason(answer).removesuffix(".").strip("*").removesuffix(".")
    return as_text(answer, "the final answer")


def _without_reason(answer: str) -> str:
    return re.split(_REASON, answer, maxsplit=1, flags=re.IGNORECASE)[0]


def _without_thousands(answer: str) -> str:
    return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer


def _sentences(working: str) -> list[str]:
    found = _STEP_BREAK.split(_MARKUP.sub("", _CLOSING.sub("", working)))
    # What stands before "the answer is" in its sentence, such as "So", is no step.
    return [step.strip() for step in found if not re.fullmatch(r"\W*+[A-Za-z]*+\W*+", step)]
