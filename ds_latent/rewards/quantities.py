"""Read a number as people write it, exactly."""

import re
from dataclasses import dataclass
from fractions import Fraction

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
    r"""\b(?:(?:hundred|thousand|million|billion|trillion|ten)(?:th)?s?|dozens?|half|halves|
    thirds?|fourths?|fifths?|squared|cubed|factorial|pi|plus|minus|or|and|not|to|[abeiknxyz]|
    zero|one|two|three|four|five|six|seven|eight|nine)\b""",
    re.VERBOSE,
)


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


def parse_quantity(text: str) -> Quantity | None:
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    found = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if not found or _NOT_UNITS.search(found["unit"] or ""):
        return None
    top, bottom = (Fraction((found[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0 or (found["sign"] and found["inner_sign"]):
        return None
    sign = -1 if "-" in found["sign"] + found["inner_sign"] else 1
    unit = (found["unit"] or "").removesuffix("s")
    return Quantity(sign * top / bottom, bool(found["percent"]), unit)
