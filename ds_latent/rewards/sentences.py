"""Find the equations in a sentence, such as "She sold 48 clips + 24 clips = 72 clips in all"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ds_latent.rewards.numerals import UNSIGNED

_MIXED_NUMBER = r"(\d+)\s(?:and\s)?(\d+/\d+)(?!\.?\d)"
_OPERAND_NEXT = r"(?=\s*(?:[(\[]|\s-)?[$€£]?\s?\.?\d)"
# A token's kind is one letter, so that a pattern over kinds can find a side of an equation.
_TOKEN = re.compile(
    rf"""(?P<v>\d+:\d\d|[<>!]=|=[>=]|\.\.\.|\d+,(?:\d\d?|\d{{4,}})(?!\d))
    |(?P<n>(?:[$€£]\s?)?(?:{_MIXED_NUMBER}|[1-9]\d{{0,2}}(?:\s\d{{3}})+(?!\d)|{UNSIGNED})
        (?:\s?%|[$€£])?)
    |(?P<o>(?:x|times|(?<=%\s)of|(?<=/\d\s)of|plus|minus|divided\sby){_OPERAND_NEXT}
        |[+*×·÷]|/(?!\s?[a-z]{{2}})|(?<![a-z])-(?![a-z]{{2}})|-(?![a-z]))
    |(?P<w>(?:/\s?|-)?[a-z]{{2,}}(?:['’][a-z]+|\.(?=\s*[-+*/=]|\sx\s))?
        |(?<=\s)a(?=\s[a-z]{{2}})|(?<=\d\s)[gml]\b)
    |(?P<b>[(\[])|(?P<d>[)\]])|(?P<e>=)|(?P<p>[.,;:!?"])|(?P<z>\S)""",  # noqa: RUF001
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# n number, o operator, w word, b and d brackets, e equals, p punctuation; v and z are unknown.
_TERM = r"b*(?:ob*)?nw{0,6}+(?:dw{0,6}+)*"
_SIDE = re.compile(rf"{_TERM}(?:(?:o|(?<=[nd])(?=b)|(?<=d)(?=n)){_TERM})*")
_MOST_TOKENS = 80
_OPERATORS = {"times": "*", "of": "*", "plus": "+", "minus": "-", "divided by": "/"}
# With these nearby, the digits do not tell the whole calculation.
_UNWRITTEN = re.compile(
    r"""\b(?:half|halves|twice|double|triple|thirds?|quarters?|dozens?|hundreds?|thousands?
    |\w+illion|percent|cents?|remain(?:der|ing)|left\sover|round\w*|approx\w*|squared|cubed|root)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_MEASURES = re.compile(
    r"\d (sec|min|hour|hr|day|week|month|year|inch|f[eo]+t|ft|yard|mile|[ck]m|meter|[ck]\w+meter"
    r"|ounce|oz|pound|lb|ton|gram|kg|kilo|cup|pint|quart|gallon|liter|ml)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Equation:
    lefts: list[str]
    rights: list[str]
    """The ways to read each side, as arithmetic."""
    is_whole: bool
    """False if something that is not arithmetic may belong to it, such as a variable."""


def equations_in_sentence(sentence: str) -> Iterator[Equation]:
    """One for each equals sign that has numbers on both sides and an operation on either."""
    found = list(_TOKEN.finditer(re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", sentence)))
    kinds = "".join(token.lastgroup or "" for token in found)
    for sign in re.finditer("e", kinds):
        at = sign.start()
        starts = range(max(0, at - _MOST_TOKENS), at)
        start = next((i for i in starts if _SIDE.fullmatch(kinds, i, at)), None)
        right = _SIDE.match(kinds, at + 1, at + _MOST_TOKENS)
        if start is None or not right or kinds[start : right.end()].count("n") < 3:
            continue
        end = right.end()
        # Words may end a side early, and so may the next link of 2 + 3 = 5 * 2 = 10.
        is_chained = kinds[end : end + 1] == "e"
        firsts = [start] + [i + 1 for i in range(start, at) if kinds[i - 1 : i + 1] == "wo"]
        inner = range(at + 2, end)
        lasts = [i for i in inner if is_chained or kinds[i] in "wb" or found[i][0] == "of"] + [end]
        firsts += [start + 1] * (kinds[start] in "ob")
        lefts = [text for i in firsts for text in _readings(found[i:at])]
        rights = [text for i in lasts for text in _readings(found[at + 1 : i])]
        # A number in a label: "the area of 4 rooms = 121 * 4 = 484".
        is_label = re.fullmatch("n|.*w" if is_chained else "nw+", kinds[start:at])
        yield Equation(lefts, rights, not is_label and _is_whole(found, kinds, start, end))


def _readings(tokens: list[re.Match[str]]) -> list[str]:
    """In 6 / 1/2 the fraction may be one number, and in 50 + 20% = 70% the sign a mere unit."""
    text, end = "", 0
    for token in tokens:
        if token.lastgroup != "w":
            word = _OPERATORS.get(token[0].lower(), token[0])
            text += " " * (token.start() > end) + re.sub(_MIXED_NUMBER, r"(\1+\2)", word)
        end = token.end()
    # A side may stand inside a bracket of the sentence.
    text = re.sub(r"[)\]]\s*$", "", text) if text.count(")") > text.count("(") else text
    texts = text, re.sub(r"[\d.,]+/[\d.,]+(?!/)", r"(\g<0>)", text)
    return list(dict.fromkeys([*texts, *(text.replace("%", "") for text in texts)]))


def _is_whole(tokens: list[re.Match[str]], kinds: str, start: int, end: int) -> bool:
    before, after = kinds[:start][-_MOST_TOKENS:], kinds[end : end + _MOST_TOKENS]
    if kinds[start] == "o" and before[-1:] not in ("", "e"):
        return False
    if re.search("(?:[nvzd]|ow*)$", before) or re.match("[ovzn]", after):
        return False
    near = " ".join(token[0].strip() for token in tokens[max(0, start - 2) : end + 4])
    # 1 hour + 30 minutes = 90 minutes
    measures = {unit.lower() for unit in _MEASURES.findall(near)}
    is_conversion = len(measures) > 1 and not re.search(r"[*/×÷]|\b(?:x|times)\b", near)  # noqa: RUF001
    return not (is_conversion or _UNWRITTEN.search(near))
