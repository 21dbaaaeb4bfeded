"""Whether the equations in decoded thoughts hold."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from ds_latent.rewards.arithmetic import is_arithmetic, value_of
from ds_latent.rewards.equations import equations_in
from ds_latent.rewards.numerals import Numeral
from ds_latent.rewards.quantities import parse_quantity
from ds_latent.rewards.sentences import Equation, equations_in_sentence

# Between two operands it is a times sign.
_VARIABLE_X = re.compile(r"(?:^|[-+*/(=])\s*x|x\s*(?:$|[-+*/)=])", re.IGNORECASE)


def verdicts(thoughts: Sequence[str]) -> list[bool]:
    """One for each equation that can be judged, so none for a thought of words or algebra."""
    return [found for thought in thoughts for found in _judge(thought) if found is not None]


@lru_cache(maxsize=4096)  # A group's rollouts share most of their thoughts.
def _judge(thought: str) -> tuple[bool | None, ...]:
    if "<<" in thought:
        return tuple(_judge_mark(left, right) for left, right in equations_in(thought))
    lines = (line for line in thought.splitlines() if "=" in line)
    return tuple(_judge_words(found) for line in lines for found in equations_in_sentence(line))


def _judge_words(equation: Equation) -> bool | None:
    """True if some reading holds, and False only if nothing in the sentence could explain it."""
    if any(holds(left, right) for left in equation.lefts for right in equation.rights):
        return True
    sides = (equation.lefts, equation.rights)
    has_values = all(any(value_of(text) is not None for text in side) for side in sides)
    return False if equation.is_whole and has_values else None


def _judge_mark(left: str, right: str) -> bool | None:
    sides = left.split("=")
    if _VARIABLE_X.search(left) or not all(map(is_arithmetic, sides)):
        return None
    return all(holds(side, right) for side in sides)


def holds(left: str, right: str) -> bool:
    """A result with decimals may be rounded, as in 10/3=3.33."""
    value, result = value_of(left), parse_quantity(right.strip()).number
    if result is None and (worked_out := value_of(right)) is not None:
        result = Numeral(worked_out)
    if value is None or result is None:
        return False
    decimals = re.search(r"\.(\d+)", right)
    slack = max(Fraction(1, 2 * 10 ** len(decimals[1])), result.noise) if decimals else 0
    readings = (value, 100 * value) if result.percent else (value,)
    return any(abs(reading - result.value) <= slack for reading in readings)
