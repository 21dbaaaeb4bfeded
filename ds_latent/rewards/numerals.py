"""Read a number as people write it, exactly."""

import re
from dataclasses import dataclass
from fractions import Fraction

UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMERAL = re.compile(
    rf"""(?:[a-z]\s*=\s*)?
    (?P<sign>[-+]?)\s*(?:\\?[$€£¥₹]\s*)?(?P<inner_sign>-?)
    (?:(?P<whole>\d+)\s(?=\d+\s*/\s*\d+(?![.,\d]))|)
    (?P<top>[1-9]\d{{0,2}}(?:\s\d{{3}})+(?:\.\d+)?|{UNSIGNED})
    (?:(?:e|\s*(?:[x*]|\\times|\\cdot)\s*10\s*\^\s*(?P<brace>[{{(])?)
        (?P<exponent>[-+]?\d{{1,3}})(?(brace)[}})]))?
    (?:\s*/\s*(?P<bottom>{UNSIGNED}))?
    \s*(?:(?P<percent>\\?%|(?<=\s)per\s?cent)|°|\^\{{?\\circ\}}?|[$€£¥₹¢])?""",
    re.VERBOSE | re.IGNORECASE,
)
# A program prints a float with up to 17 digits, and its arithmetic spoils the last few.
_FLOAT_DIGITS, _NOISY_DIGITS = 15, 4


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    percent: bool = False
    noise: Fraction = Fraction(0)
    """How far a printed float, such as 0.30000000000000004, may be from the number meant."""

    def equals(self, other: "Numeral") -> bool:
        """A percent sign may be left out, so 25% equals both 25 and 0.25."""
        return self._is_near(other) or self._share()._is_near(other._share())

    def _is_near(self, other: "Numeral") -> bool:
        if self.noise or other.noise:
            return abs(self.value - other.value) <= max(self.noise, other.noise)
        return self.value == other.value

    def _share(self) -> "Numeral":
        return Numeral(self.value / 100, noise=self.noise / 100) if self.percent else self


def parse_numeral(text: str) -> Numeral | None:
    if text.isdecimal():  # Most answers, and several times faster.
        return Numeral(Fraction(int(text)))
    if not (found := _NUMERAL.fullmatch(text.replace("\N{MINUS SIGN}", "-"))):
        return None
    top, bottom = (re.sub(r"[,\s]", "", found[part] or "1") for part in ("top", "bottom"))
    if Fraction(bottom) == 0 or (found["sign"] and found["inner_sign"]):
        return None
    scale = Fraction(10) ** int(found["exponent"] or 0) / Fraction(bottom)
    value = int(found["whole"] or 0) + Fraction(top) * scale
    is_negative = "-" in found["sign"] + found["inner_sign"]
    return Numeral(-value if is_negative else value, bool(found["percent"]), _noise(top) * scale)


def _noise(decimal: str) -> Fraction:
    whole, _, decimals = decimal.partition(".")
    decimals = decimals.rstrip("0")
    if len(decimals) <= _NOISY_DIGITS or len((whole + decimals).lstrip("0")) < _FLOAT_DIGITS:
        return Fraction(0)
    return Fraction(10**_NOISY_DIGITS, 2 * 10 ** len(decimals))
