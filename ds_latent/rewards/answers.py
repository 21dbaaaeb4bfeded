"""Find the answer in an output, and compare it with the gold one."""

import re

from ds_latent.data.solutions import ANSWER_MARK
from ds_latent.rewards.latex import latex_match
from ds_latent.rewards.quantities import parse_quantity

_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\$([^$]*)\$|\\\((.*)\\\)")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
_LATEX = re.compile(r"[\\^]")
_FORMULA = re.compile(r"[+=(\[]|[a-z]\s*[-*/]|[-*/]\s*\d*[a-z]")
_WORD = re.compile(r"[^\W\d]{3}")
_ASSIGNMENT = re.compile(r"^\\?[A-Za-z]+ ?=")
_CHOICE = re.compile(r"^\(([A-Za-z])\)$")


def extract_answer(output: str) -> str | None:
    """The text after the output's one answer mark; None where it has none or several."""
    _, mark, answer = output.partition(ANSWER_MARK)
    return answer.strip() if mark and ANSWER_MARK not in answer else None


def is_well_formed(output: str) -> bool:
    return output.lstrip().startswith(ANSWER_MARK) and bool(extract_answer(output))


def answers_match(gold: str, prediction: str | None) -> bool:
    """Numbers compare by value, LaTeX by meaning, and other text without case or final stop."""
    return bool(compare_answers(gold, prediction))


def compare_answers(gold: str, prediction: str | None) -> bool | None:
    """As `answers_match`, but None where LaTeX is too costly to decide."""
    gold, prediction = _bare(gold), _bare(prediction or "")
    if not gold or not prediction:
        return False
    if gold.casefold() == prediction.casefold():
        return True
    gold_number, predicted_number = parse_quantity(gold), parse_quantity(prediction)
    if gold_number and predicted_number:
        return gold_number.equals(predicted_number)
    is_formula = not gold_number and _FORMULA.search(gold) and not _WORD.search(gold)
    if not (is_formula or _LATEX.search(gold + prediction)):
        return False
    if gold.replace(" ", "") == prediction.replace(" ", ""):
        return True
    # math-verify would take x^2=5 for 5.
    if "=" not in gold and "=" in _ASSIGNMENT.sub("", prediction):
        return False
    return latex_match(gold, prediction)


def _bare(answer: str) -> str:
    answer = " ".join(answer.split()).removesuffix(".")
    for _ in range(2):  # as in $\boxed{72}$
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = "".join(wrapped.groups(""))
    return _CHOICE.sub(r"\1", " ".join(_LATEX_TEXT.sub(r" \1", answer).split()))
