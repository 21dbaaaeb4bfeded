"""Coherence: whether decoded thoughts feed one another and the answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from ds_latent.rewards.answers import answers_match
from ds_latent.rewards.numerals import UNSIGNED
from ds_latent.rewards.quantities import parse_quantity

_BRACKETED = re.compile(r"<<([^<>]*)>>")
# A minus is a sign only where no operand stands before it.
_OPERAND = re.compile(rf"(?:(?<![\d)%])-)?(?:{UNSIGNED})")


@dataclass(frozen=True)
class _Thought:
    text: str
    operands: frozenset[Fraction | None]
    result: str
    value: Fraction | None


def coherence(thoughts: Sequence[str], answer: str) -> float:
    """The share of thoughts whose result is used. The arithmetic is not checked."""
    return sum(used_thoughts(thoughts, answer)) / len(thoughts) if thoughts else 0.0


def used_thoughts(thoughts: Sequence[str], answer: str) -> list[bool]:
    parsed = [_parse(thought) for thought in thoughts]
    return [_is_used(thought, parsed[i + 1 :], answer) for i, thought in enumerate(parsed)]


def _is_used(thought: _Thought, later: list[_Thought], answer: str) -> bool:
    if thought.value is None or any(thought.text == other.text for other in later):
        return False
    if not later:
        return answers_match(thought.result, answer)
    return any(thought.value in other.operands for other in later)


def equations_in(thought: str) -> list[tuple[str, str]]:
    """Each one's left side and result."""
    equations = _BRACKETED.findall(thought) if "<<" in thought else thought.splitlines()
    sides = (equation.rpartition("=") for equation in equations if "=" in equation)
    return [(left, right.strip().removesuffix(".")) for left, _, right in sides]


@lru_cache(maxsize=4096)  # A group's rollouts share most of their thoughts.
def _parse(thought: str) -> _Thought:
    """A thought may hold several equations; its result is that of the last."""
    sides = equations_in(thought)
    lefts = ["".join(left.split()).replace("\N{MINUS SIGN}", "-") for left, _ in sides]
    operands = frozenset(_value(n) for left in lefts for n in _OPERAND.findall(left))
    result = sides[-1][1] if sides else ""
    return _Thought("".join(thought.split()), operands, result, _value(result))


def _value(text: str) -> Fraction | None:
    number = parse_quantity(text).number
    return number.value if number else None
