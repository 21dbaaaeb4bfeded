"""One value of a row: text, a number, or a list that was written out as text."""

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

# The closing quote is optional, or an open one would be scanned to the end again and again.
_QUOTED = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_ARRAY = re.compile(rf"({_QUOTED})|\barray\(|,\s*dtype=[\w'<]+\)")
_MISSING_COMMA = re.compile(rf"({_QUOTED}|\}})(\s+(?=['\"{{]))?")


def number_as_text(value: Any) -> Any:
    """51.0 is 51. Anything but a number stays as it is."""
    if isinstance(value, float) and math.isfinite(value):
        return f"{Decimal(repr(value)).normalize():f}"
    return str(value) if isinstance(value, int) else value


def as_text(value: Any, name: str) -> str:
    """Raises ValueError unless `value` is text with more than white space in it."""
    if not isinstance(value, str):
        raise ValueError(f"{name} should be text, got {value!r:.60}")
    if not value.strip():
        raise ValueError(f"{name} is empty")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    value.encode()
    return value.strip()


def unpack_cell(value: Any) -> Any:
    """The list or dict in a cell, as JSON, Python or NumPy writes it. Any other value stays."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    # NumPy writes no commas, and Python would join the items.
    python = _ARRAY.sub(lambda found: found[1] or "", value.strip())
    python = _MISSING_COMMA.sub(lambda found: found[1] + ("," if found[2] else ""), python)
    for parse, text in ((json.loads, value), (ast.literal_eval, python)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text), list | dict):
                return found
    return value


def sole(value: Any) -> Any:
    """The item of a list that holds only one. Any other value stays as it is."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
