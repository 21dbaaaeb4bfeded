"""Read a number as people write it, exactly."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_LONGEST = 200
_QUANTITY = re.compile(
    rf"""(?:[a-z]\s*=\s*)?
    (?P<sign>[-+]?)(?:\\?[$€£]\s*)?(?P<inner_sign>-?)
    (?P<top>(?:{UNSIGNED})(?:e[-+]?\d{{1,2}})?)(?:\s*/\s*(?P<bottom>{UNSIGNED}))?
    \s*(?:(?P<percent>\\?%|(?<=\s)percent)|°|\^\{{?\\circ\}}?|[$€£]
        |(?<=\s)(?P<unit>[a-z][a-z/\ ]*))?""",
    re.VERBOSE,
)
# After a number, these change or hedge it; any other word is taken for a unit.
_NOT_UNITS = re.compile(
    r"""\b(?:
    (?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand|\w+illion
        |(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty
    )(?:th)?s?
    |(?:third|quarter|fifth|eighth|ninth|twelfth|dozen)s?|half|halves|zero
    |squared|cubed|factorial|pi|plus|minus|or|and|not|to|is|are|was|[abeiknxyz]
    )\b""",
    re.VERBOSE,
)
_MOST_UNIT_WORDS = 3


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    percent: bool = False
    unit: str = ""

    def equals(self, other: "Quantity") -> bool:
        """A unit or a percent sign may be left out, so 25% equals both 25 and 0.25."""
        if self.unit and other.unit and self.unit != other.unit:
            return False
        return self.value == other.value or self._share() == other._share()

    def _share(self) -> Fraction:
        return self.value / 100 if self.percent else self.value


@lru_cache(maxsize=4096)
def parse_quantity(text: str) -> Quantity | None:
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    found = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    unit = found["unit"] or "" if found else ""
    if not found or _NOT_UNITS.search(unit) or len(unit.split()) > _MOST_UNIT_WORDS:
        return None
    top, bottom = (Fraction((found[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0 or (found["sign"] and found["inner_sign"]):
        return None
    sign = -1 if "-" in found["sign"] + found["inner_sign"] else 1
    # A plural is the same unit, but `ms` is not `m`.
    unit = unit.removesuffix("s") if len(unit) > 2 else unit
    return Quantity(sign * top / bottom, bool(found["percent"]), unit)
