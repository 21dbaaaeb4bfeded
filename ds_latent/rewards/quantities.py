"""Tell a number or a formula from the unit after it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from ds_latent.rewards.numerals import Numeral, parse_numeral
from ds_latent.rewards.units import CURRENCY_SIGNS, Unit, is_same_unit, read_currency, read_unit

LONGEST = 200
LATEX_TEXT = re.compile(r"\\(?:text|textbf|textrm|textit|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")

_POWER = r"\^\{?-?\d\}?"
_SYMBOLS = r"[kcdmn]m|[km]g|m[ls]|km/h|m/s|mph|kph|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|sq|cu|[ap]m"
_TYPESET = re.compile(rf"(.*?[^\s/])\s*((?:{LATEX_TEXT.pattern}(?:{_POWER})?[\s/]*)+)")
_BRACKETED = re.compile(r"(.*\S)\s*\(([^()]+)\)")
_KNOWN = re.compile(rf"(?:{_SYMBOLS}|°[CF])(?:{_POWER}|[23])?(?![^\W_])", re.IGNORECASE)
_LONG_WORD = re.compile(r"(?=[a-z]*[aeiou])[a-z]{3}", re.IGNORECASE)
_VARIABLES = re.compile(
    r"(?:[a-fi-kn-rt-zABDEIKO-RTUXYZ]|[xyz]+|a?bcd?|a[bcx]|mn|pq|[br]h|mgh|lwh?"
    r"|alpha|beta|gamma|theta|lambda|omega)(?:\^.*)?"
)
_BOUNDS = re.compile(
    r"\b(?:at (?:the )?(?:very )?(?:most|least|best|worst|min)|max|maximum|minimum"
    r"|perhaps|possibly|probably)\b",
    re.IGNORECASE,
)
# After a number, these change or hedge it.
_HEDGES = re.compile(
    r"\b(?:or|not|maybe|squared|cubed|factorial|pi|plus|minus|sqrt|sin|cos|tan|log|ln|[ei]$)\b",
    re.IGNORECASE,
)
# So do these, except in brackets, where they say what is counted: 3 (quarters).
_NUMBER_WORDS = re.compile(
    r"""\b(?:
    (?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand|\w+illion
        |(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty
    )(?:th)?s?
    |(?:third|quarter|fifth|eighth|ninth|twelfth|dozen)s?|half|halves|zero|and|to|is|are|was
    |(?:lakh|crore)s?|bn|[mb]ln|(?:grand|gross|mil|thou)(?=$|\s(?:dollars|each|per|an?|in)\b)
    )\b""",
    re.VERBOSE | re.IGNORECASE,
)
_MOST_UNIT_WORDS = 3


@dataclass(frozen=True)
class Quantity:
    amount: str
    """The text without its unit."""
    number: Numeral | None
    """None where the amount is a formula or words."""
    unit: Unit = ()
    currency: str = ""

    def may_be_in_unit_of(self, other: "Quantity") -> bool:
        if self.currency != other.currency:
            money, rest = (self, other) if self.currency else (other, self)
            # `$5` may be `5 per hour`, but not `5 cents` or `5 hours`.
            if rest.currency or (
                rest.unit[:1] not in ((), ("/",), ("money",)) and rest.unit != money.unit
            ):
                return False
        ours, theirs = (tuple(w for w in q.unit if w != q.currency) for q in (self, other))
        return is_same_unit(ours, theirs)


@lru_cache(maxsize=4096)
def parse_quantity(text: str) -> Quantity:
    if len(text) > LONGEST:
        return Quantity(without_typesetting(text), None)
    if number := parse_numeral(text):
        return Quantity(text, number, (), "" if text.isdecimal() else read_currency(text, ()))
    amount, unit = _typeset_unit(text) or ("", "")
    text = without_typesetting(text)
    if not unit and not parse_numeral(text):
        amount, unit = _bracketed_unit(text) or _trailing_unit(text) or ("", "")
    if unit.lower() in ("%", r"\%", "percent"):
        amount, unit = rf"{amount}\%", ""
    amount = without_typesetting(amount) or text
    number, words = parse_numeral(amount), read_unit(unit)
    return Quantity(amount, number, words, read_currency(amount if number else "", words))


def without_typesetting(text: str) -> str:
    return " ".join(LATEX_TEXT.sub(r" \1", text).split())


def _typeset_unit(text: str) -> tuple[str, str] | None:
    """As in 5\\text{ N}, where even one letter is no variable."""
    if not (found := _TYPESET.fullmatch(text)) or not re.search(r"(?:[\d})]|\\pi|circ)$", found[1]):
        return None
    unit = without_typesetting(found[2])
    return (found[1], unit) if _is_words(unit) and not LATEX_TEXT.match(text) else None


def _bracketed_unit(text: str) -> tuple[str, str] | None:
    """As in 11 (toy cars)."""
    if not (found := _BRACKETED.fullmatch(text)):
        return None
    amount, unit = found[1], found[2].strip()
    is_label = _LONG_WORD.search(unit) and not re.search(r"[\\+=]|\b\d+\b(?<!\^\d)(?!-)", unit)
    if is_label and parse_numeral(amount) and not _VARIABLES.fullmatch(unit):
        return None if _HEDGES.match(unit) or _BOUNDS.search(unit) else (amount, unit)
    is_unit = unit in ("%", *CURRENCY_SIGNS) or _is_unit_of(amount, unit)
    return (amount, unit) if is_unit and re.search(r"\d", amount) else None


def _trailing_unit(text: str) -> tuple[str, str] | None:
    """As in 18 dollars or 5cm, but not in 2m."""
    for start in re.finditer(r"(?:[\d})%]|\\pi|\\circ)(\s*)(?=°|/?[^\W\d_])", text):
        amount, unit = text[: start.start(1)], text[start.end() :]
        is_apart = start[1] or _KNOWN.match(unit) or re.match(r"/?[^\W\d_]{4}", unit)
        if is_apart and _is_unit_of(amount, unit):
            return amount, unit
    return None


def _is_unit_of(amount: str, unit: str) -> bool:
    if not _is_words(unit) or any(map(_VARIABLES.fullmatch, unit.split())):
        return False
    if parse_numeral(amount):
        return True
    # A name has no unit: Apollo 11 mission. After a formula, short words are variables.
    is_name = re.match(r"[^\W\d_][\w ]*$", amount)
    return not is_name and bool(_KNOWN.match(unit) or _LONG_WORD.match(unit))


def _is_words(unit: str) -> bool:
    words = unit.split()
    is_changed = any(kind.search(unit) for kind in (_HEDGES, _BOUNDS, _NUMBER_WORDS))
    if is_changed or not 0 < len(words) <= _MOST_UNIT_WORDS:
        return False
    return all(re.fullmatch(rf"[°/]?(?:[^\W\d_]|[.'/-]|{_POWER}|(?<=m)[23])*", w) for w in words)
