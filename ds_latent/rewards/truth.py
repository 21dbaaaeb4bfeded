"""Whether the equations in decoded thoughts hold."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache

from ds_latent.rewards.equations import equations_in
from ds_latent.rewards.quantities import UNSIGNED, parse_quantity

_LONGEST = 200
_NUMBER = re.compile(rf"({UNSIGNED})(%?)")
_SIGNS = str.maketrans(
    "x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}", "**/-", "$€£ \t\n"
)
_ARITHMETIC = re.compile(r"[\d.,%+\-*/()]+", re.ASCII)
_OPERATIONS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def verdicts(thoughts: Sequence[str]) -> list[bool]:
    """One for each equation. A thought that is something else counts as a false one."""
    found = (equations_in(thought) or [("", "")] for thought in thoughts if thought.strip())
    return [holds(left, right) for equations in found for left, right in equations]


@lru_cache(maxsize=4096)
def holds(left: str, right: str) -> bool:
    """A result with decimals may be rounded, as in 10/3=3.33."""
    value, result = _value(left), parse_quantity(right)
    if value is None or result is None:
        return False
    decimals = re.search(r"\.(\d+)", right)
    slack = Fraction(1, 2 * 10 ** len(decimals[1])) if decimals else 0
    readings = (value, 100 * value) if result.percent else (value,)
    return any(abs(reading - result.value) <= slack for reading in readings)


def _value(expression: str) -> Fraction | None:
    expression = expression.translate(_SIGNS)
    if len(expression) > _LONGEST or not _ARITHMETIC.fullmatch(expression):
        return None
    numbers = iter(
        Fraction(digits.replace(",", "")) / (100 if percent else 1)
        for digits, percent in _NUMBER.findall(expression)
    )

    def evaluate(node: ast.expr) -> Fraction:
        match node:
            case ast.Name(id="n"):
                return next(numbers)
            case ast.UnaryOp():
                return _OPERATIONS[type(node.op)](evaluate(node.operand))
            case ast.BinOp():
                return _OPERATIONS[type(node.op)](evaluate(node.left), evaluate(node.right))
        raise SyntaxError

    try:
        # Python parses the structure alone, so that the numbers stay exact.
        return evaluate(ast.parse(_NUMBER.sub("n", expression), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None
