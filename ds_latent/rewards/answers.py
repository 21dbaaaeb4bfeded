"""Find the answer in an output, and compare it with the gold one."""

import re
import threading

from ds_latent.rewards.quantities import parse_quantity

ANSWER_MARK = "###"

_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\$([^$]*)\$|\\\((.*)\\\)")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
_LATEX = re.compile(r"[\\^]")
# Towers, long exponents and factorials: SymPy would compute them to the last digit.
_EXPLOSIVE = re.compile(r"\^\s*[{(][^})]*\^|\^\w+\^|\^\s*[{(]?\d{4}|\d{4}\s*!|![)}]*!")
_LONGEST_LATEX = 200
_LATEX_SECONDS = 2


def extract_answer(output: str) -> str | None:
    """The text after the output's one answer mark; None where it has none or several."""
    _, mark, answer = output.partition(ANSWER_MARK)
    return answer.strip() if mark and ANSWER_MARK not in answer else None


def is_well_formed(output: str) -> bool:
    return output.lstrip().startswith(ANSWER_MARK) and bool(extract_answer(output))


def answers_match(gold: str, prediction: str | None) -> bool:
    """Numbers compare by value, LaTeX by meaning, and other text without case or final stop."""
    gold, prediction = _bare(gold), _bare(prediction or "")
    if not gold or not prediction:
        return False
    if gold.casefold() == prediction.casefold():
        return True
    gold_number, predicted_number = parse_quantity(gold), parse_quantity(prediction)
    if gold_number and predicted_number:
        return gold_number.equals(predicted_number)
    return bool(_LATEX.search(gold + prediction)) and _latex_match(gold, prediction)


def _bare(answer: str) -> str:
    answer = " ".join(answer.split()).removesuffix(".")
    for _ in range(2):  # as in $\boxed{72}$
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = "".join(wrapped.groups(""))
    return " ".join(_LATEX_TEXT.sub(r" \1", answer).split())


def _latex_match(gold: str, prediction: str) -> bool:
    if any(len(text) > _LONGEST_LATEX or _EXPLOSIVE.search(text) for text in (gold, prediction)):
        return False
    from math_verify import LatexExtractionConfig, parse, verify

    # math-verify's time-out is a signal, which only the main thread may set.
    seconds = _LATEX_SECONDS if threading.current_thread() is threading.main_thread() else None
    parsed = [
        parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=seconds)
        for text in (gold, prediction)
    ]
    return bool(verify(*parsed, timeout_seconds=seconds))
