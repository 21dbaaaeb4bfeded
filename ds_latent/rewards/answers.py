"""Find the answer in an output, and compare it with the gold one."""

import re

from ds_latent.data.outputs import extract_answer
from ds_latent.data.solutions import ANSWER_MARK
from ds_latent.rewards.latex import latex_match
from ds_latent.rewards.notation import bare, squeezed
from ds_latent.rewards.quantities import Quantity, parse_quantity, without_typesetting

_LATEX = re.compile(r"[\\^]")
_FORMULA = re.compile(r"[+=(\[]|[a-z]\s*[-*/]|[-*/]\s*\d*[a-z]")
_WORD = re.compile(r"[^\W\d]{3}")
_ASSIGNMENT = re.compile(r"^\\?[A-Za-z]+ ?=")
_VARIABLE = re.compile(r"(\\[a-z]+|[a-z])(_?\d|_[a-z]|_\{\w+\})? ?=([^=]*)")
_LETTER = re.compile(r"(?:option |choice )?[(\[]? ?([a-z]) ?[)\]]?", re.IGNORECASE)
# (B) before that option's text, if it names no second one.
_OPTION = re.compile(r"\(?([A-J])\) (?!.*\b(?:[A-J]|or)\b)[\w$\\].*")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) (\d+)/(\d+)(?![.\d])")


def is_well_formed(output: str) -> bool:
    return output.lstrip().startswith(ANSWER_MARK) and bool(extract_answer(output))


def answers_match(gold: str, prediction: str | None) -> bool:
    """Numbers compare by value, LaTeX by meaning, and other text without case or final stop."""
    return bool(compare_answers(gold, prediction))


def compare_answers(gold: str, prediction: str | None) -> bool | None:
    """As `answers_match`, but None where LaTeX is too costly to decide."""
    gold, prediction = bare(gold), bare(prediction or "")
    ours, theirs = parse_quantity(gold), parse_quantity(prediction)
    if not ours.amount or not theirs.amount:
        return False
    if gold.casefold() == prediction.casefold():
        return True
    if (ours.unit or ours.currency) and not ours.may_be_in_unit_of(theirs):
        return False
    if "=" in gold and _is_other_variable(gold, prediction):
        return False
    if ours.number and theirs.number:
        return ours.number.equals(theirs.number)
    gold, prediction = without_typesetting(gold), without_typesetting(prediction)
    if squeezed(gold) == squeezed(prediction) or squeezed(ours.amount) == squeezed(theirs.amount):
        return True
    if _is_same_choice(gold, prediction) or _is_same_choice(prediction, gold):
        return True
    return _is_same_list(ours.amount, theirs.amount) or _compare_formulas(ours, theirs)


def _is_other_variable(gold: str, prediction: str) -> bool:
    """As x=5 and y=5, but not y=2x and x=y/2."""
    ours, theirs = (_VARIABLE.fullmatch(text.lower()) for text in (gold, prediction))
    if not ours or not theirs:
        return False
    names = {found[1] + (found[2] or "").strip("_{}") for found in (ours, theirs)}
    return len(names) > 1 and ours[1] not in re.findall(r"\\[a-z]+|[a-z]", theirs[3])


def _is_same_choice(letter: str, answer: str) -> bool:
    ours, theirs = _LETTER.fullmatch(letter), _LETTER.fullmatch(answer) or _OPTION.fullmatch(answer)
    return bool(ours and theirs and ours[1].lower() == theirs[1].lower())


def _is_same_list(gold: str, prediction: str) -> bool:
    """The same numbers in the same order."""
    ours, theirs = (re.split(r"; ?|, |,(?!\d{3})", text) for text in (gold, prediction))
    if len(ours) == 1 or len(ours) != len(theirs):
        return False
    are_numbers = all(parse_quantity(item.strip()).number for item in ours + theirs)
    return are_numbers and all(map(answers_match, ours, theirs))


def _compare_formulas(ours: Quantity, theirs: Quantity) -> bool | None:
    gold, prediction = ours.amount, theirs.amount
    is_formula = not ours.number and _FORMULA.search(gold) and not _WORD.search(gold)
    if not (is_formula or _LATEX.search(gold + prediction)):
        return False
    gold, prediction = _as_latex(ours), _as_latex(theirs)
    if gold.replace(" ", "") == prediction.replace(" ", ""):
        return True
    # math-verify would take x^2=5 for 5.
    if "=" not in gold and "=" in _ASSIGNMENT.sub("", prediction):
        return False
    return latex_match(gold, prediction)


def _as_latex(quantity: Quantity) -> str:
    """math-verify misreads 1 3/4, 12 500 and 2e-7."""
    text = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", quantity.amount)
    if quantity.number:
        text = re.sub(r"(?<=\d) (?=\d)", "", text)
        text = re.sub(r"(?<=\d)[eE]\+?(-?\d+)", r"\\times10^{\1}", text)
    return text
