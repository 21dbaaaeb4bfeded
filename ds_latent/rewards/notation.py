"""One spelling for the many ways to write an answer."""

import re
import unicodedata

_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\$([^$]*)\$|\\\((.*)\\\)|\\\[(.*)\\\]|\*\*(.*)\*\*")
_LATEX_COMMA = re.compile(r"\{,\}|,\\!\s*")
_LATEX_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad\b|~(?<=\S~)")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_ROOT = re.compile(r"√\s*(?:\(([^()]*)\)|(\d+(?:\.\d+)?|[a-z]))")
_SIGNS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "≤": r"\le ",
    "≥": r"\ge ",
}
_IDLE_SPACE = re.compile(r"(?<![\w.]) | (?![\w.])")


def bare(answer: str) -> str:
    """Without wrappers and a final stop, with single spaces, and with signs as LaTeX has them."""
    if not answer.isascii():
        answer = _VULGAR_FRACTION.sub(r" \g<0>", answer)
        answer = _SUPERSCRIPT.sub(r"^{\g<0>}", answer)
        answer = _ROOT.sub(r"\\sqrt{\1\2}", answer)
        answer = unicodedata.normalize("NFKC", answer).translate(str.maketrans(_SIGNS))
    answer = _LATEX_SPACE.sub(" ", _LATEX_COMMA.sub(",", answer))
    answer = " ".join(answer.split()).removesuffix(".")
    for _ in range(2):  # as in $\boxed{72}$
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = "".join(wrapped.groups(""))
    return answer.strip()


def squeezed(answer: str) -> str:
    """Without case, and with only the spaces that part two words or numbers."""
    return _IDLE_SPACE.sub("", answer).casefold()
