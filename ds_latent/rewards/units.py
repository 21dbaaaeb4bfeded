"""One spelling for each unit, and whether two units may be the same."""

import re

CURRENCY_SIGNS = "$€£¥₹¢"

# Each group is the singular names of one unit.
_MONEY = "dollar $ usd buck, euro € eur, pound £ gbp lb, yen ¥ jpy, rupee ₹ inr, cent ¢, penny"
_MEASURES = """inch in, foot ft, yard yd, mile mi, meter metre m, kilometer kilometre km,
    centimeter centimetre cm, millimeter millimetre mm, gram g, kilogram kilo kg, milligram mg,
    ounce oz, ton, liter litre l, milliliter millilitre ml, gallon gal, quart qt, pint pt,
    teaspoon tsp, tablespoon tbsp, millisecond ms, second sec s, minute min, hour hr h, day,
    week wk, month mo, year yr, celsius c, fahrenheit f, kelvin k, newton n, joule j, watt w"""
_NAMES = {
    name: group.split()[0] for group in f"{_MONEY},{_MEASURES}".split(",") for name in group.split()
}
_CURRENCIES = {group.split()[0] for group in _MONEY.split(",")}
_IRREGULAR = {"feet": "foot", "pence": "penny", "people": "person", "children": "child"}
_IRREGULAR |= {"men": "man", "women": "woman", "teeth": "tooth", "mice": "mouse", "geese": "goose"}
_IRREGULAR |= {"leaves": "leaf", "loaves": "loaf", "shelves": "shelf", "knives": "knife"}
# Before a unit, these make another unit of it.
_CHANGING = {"light", "nautical", "fluid", "fl", "metric", "milli", "centi", "mega", "non", "/"}
_REWRITES = [
    (r"[{}^.°]|^degrees?\b|\b(?:(?:in )?total|in all|altogether|each|apiece)$", ""),
    (r"\bmph\b", "mi/h"),
    (r"\bkph\b", "km/h"),
    (r"\b(?:per|an?|each|every) ", "/"),
    (r"\b(?:square|sq) (\w+)", r"\1 2"),
    (r"\b(?:cubic|cu) (\w+)", r"\1 3"),
]

Unit = tuple[str, ...]


def read_unit(text: str) -> Unit:
    """`sq cm` and `centimetres^{2}` are both ("centimeter", "2")."""
    text = text.lower()
    for pattern, plain in _REWRITES:
        text = re.sub(pattern, plain, text)
    return tuple(map(_name, re.findall(r"[^\W\d]+|-?\d|[^\s'-]", text)))


def read_currency(amount: str, unit: Unit) -> str:
    """The one that the unit names, or else the amount's sign. A pair of $ is LaTeX."""
    signs = [_NAMES[sign] for sign in CURRENCY_SIGNS if amount.count(sign) == 1]
    return next((name for name in (*unit[:2], *signs) if name in _CURRENCIES), "")


def is_same_unit(ours: Unit, theirs: Unit) -> bool:
    """What describes the things may be left out: `toy cars` are `cars`."""
    short, long = sorted((ours, theirs), key=len)
    if not short or "".join(short) == "".join(long) or long[: len(short) + 1] == (*short, "of"):
        return True
    described = long[: -len(short)]
    is_changed = any(
        word in _CHANGING or word in _NAMES or word[-1].isdigit() for word in described
    )
    return long[-len(short) :] == short and not is_changed


def _name(word: str) -> str:
    word = _IRREGULAR.get(word, word)
    # A plural is the same unit, but `ms` is not `m`.
    singular = re.sub(r"(?<=\w[^\Ws])s$", "", word)
    # `boxes` and `pennies` leave `boxe` and `pennie`.
    stem = re.sub(r"(?<=\w\w)ie$", "y", re.sub(r"(?:(?<=[sxzo])|(?<=[cs]h))e$", "", singular))
    return _NAMES.get(singular) or _NAMES.get(stem, stem)
