"""Answers that a spreadsheet wrote with a decimal comma."""

import re
from typing import Any

_COMMA_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?[$€£]?(\d{1,3}([.' \xa0\u202f]\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?"
    r"(?=\s*[%$€£°]?$|\s+\(?[^\W\d][^\d]*$)"
)
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2},\d{3}")
_POINT = re.compile(r"[-+]?\d*\.\d+")
_LIST = re.compile(r"-?\d+(,-?\d+){2,}|-?\d+,-\d+")


def with_decimal_points(answers: list[Any], delimiter: str, setting: str) -> list[Any]:
    """A CSV file's answers, with `2,5` as `2.5` if the comma is its decimal sign.

    Raises ValueError where it may as well be a list of 2 and 5.
    """
    texts = [(answer or "").strip() for answer in answers]
    numbers = [_COMMA_NUMBER.match(text) for text in texts]
    decimals = [n[0] for n in numbers if n and n[3] and not _THOUSANDS.fullmatch(n[0])]
    others = [text for text, number in zip(texts, numbers, strict=True) if text and not number]
    # Spreadsheets write semicolons where the comma is the decimal sign.
    if not decimals or any(map(_LIST.fullmatch, others)) or (delimiter != ";" and others):
        return answers
    if delimiter != ";" or any(map(_POINT.fullmatch, others)):
        raise ValueError(
            f"the answer `{decimals[0]}` may have a decimal comma, or be a list. Write numbers "
            f"with a decimal point, or keep the answers as typed with {setting}."
        )
    return [
        re.sub(r"[.'\s]", "", number[0]).replace(",", ".") + text[number.end() :]
        if number
        else text
        for text, number in zip(texts, numbers, strict=True)
    ]
