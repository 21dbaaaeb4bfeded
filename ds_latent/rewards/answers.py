"""Find the answer in an output, and compare it with the gold one."""

import re

from ds_latent.rewards.latex import latex_match
from ds_latent.rewards.quantities import parse_quantity

ANSWER_MARK = "###"

_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\$([^$]*)\$|\\\((.*)\\\)")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
_LATEX = re.compile(r"[\\^]")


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
    return bool(_LATEX.search(gold + prediction)) and latex_match(gold, prediction)


def _bare(answer: str) -> str:
    answer = " ".join(answer.split()).removesuffix(".")
    for _ in range(2):  # as in $\boxed{72}$
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = "".join(wrapped.groups(""))
    return " ".join(_LATEX_TEXT.sub(r" \1", answer).split())
