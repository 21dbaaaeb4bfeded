"""The exact value of an expression in + - * / and brackets."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

from ds_latent.rewards.numerals import UNSIGNED

_NUMBER = re.compile(rf"({UNSIGNED})(%?)")
_SIGNS = str.maketrans(
    "xX\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DIVISION SIGN}\N{MINUS SIGN}\N{EN DASH}[]",
    "****/--()",
    "$€£ \t\n",
)
_ARITHMETIC = re.compile(r"[\d.,%+\-*/()]{1,200}", re.ASCII)
_IMPLIED_PRODUCT = re.compile(r"(?<=[n)])(?=\()|(?<=\))(?=n)")
_OPERATIONS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda top, bottom: Fraction(top // bottom),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def is_arithmetic(expression: str) -> bool:
    """Whether it is made of numbers, brackets and the four operations alone, well formed or not."""
    expression = expression.translate(_SIGNS)
    return bool(_ARITHMETIC.fullmatch(expression)) and "**" not in expression


def value_of(expression: str) -> Fraction | None:
    """None if it is malformed or divides by zero."""
    if not is_arithmetic(expression):
        return None
    expression = expression.translate(_SIGNS)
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

    # Python parses the structure alone, so that the numbers stay exact.
    structure = _IMPLIED_PRODUCT.sub("*", _NUMBER.sub("n", expression))
    try:
        return evaluate(ast.parse(structure, mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None
