"""Multiple choice: the options go under the question, and the answer is an option's label."""

import re
from string import ascii_uppercase
from typing import Any

from ds_latent.data.cells import as_text, number_as_text, unpack_cell

Options = dict[str, str]
"""Each option's text by its label."""

_LABELLED = re.compile(r"\s*\(?([A-Za-z]) ?(?:\)|[.:](?=\s))\s*(.*)", re.DOTALL)
_LABEL = re.compile(r"\(?(\w+)[.)]?")


def read_options(value: Any) -> Options | None:
    """From a list, a dict, or text such as `a) 9, b) 11`. None where `value` is none of these."""
    value = unpack_cell(value)
    if isinstance(value, str):
        value = re.split(r"(?:\s*[,;]\s*|\s+)(?=\(?[A-Za-z] ?\))|\n", value.strip())
        return _labelled(value) if len(value) > 1 else None
    if not value or not isinstance(value, list | dict):
        return None
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        pairs = list(zip(value.get("label") or ascii_uppercase, value["text"], strict=False))
    elif isinstance(value, dict):
        pairs = [(label, text) for label, text in value.items() if text not in (None, "")]
    elif len(value) > len(ascii_uppercase):
        raise ValueError(f"has {len(value)} options, and the limit is {len(ascii_uppercase)}")
    elif all(isinstance(option, dict) for option in value):
        pairs = [
            (
                option.get("label", option.get("key", letter)),
                option.get("text", option.get("value")),
            )
            for letter, option in zip(ascii_uppercase, value, strict=False)
        ]
    elif labelled := _labelled(value):
        return labelled
    else:
        pairs = list(zip(ascii_uppercase, value, strict=False))
    return {str(label): as_text(number_as_text(text), f"option {label}") for label, text in pairs}


def show(options: Options) -> str:
    return "\n".join(f"{label}) {text}" for label, text in options.items())


def with_options(question: str, options: Options | None) -> str:
    """The question, followed by the options unless it lists them already."""
    if not options or all(
        re.search(rf"\b{re.escape(label)} ?[).:]\s*{re.escape(text)}", question, re.IGNORECASE)
        for label, text in options.items()
    ):
        return question
    return f"{question}\n{show(options)}"


def label_answers(answers: list[Any], options: list[Options | None], setting: str) -> list[Any]:
    """Each answer as its option's label, read in the one way that fits the whole table.

    Raises ValueError where none does, or two do. Answers without options stay as they are.
    """
    asked = {
        place: (str(number_as_text(answer)).strip(), choice)
        for place, (answer, choice) in enumerate(zip(answers, options, strict=True))
        if choice and answer not in (None, "")
    }
    readings = (
        {place: _by_label(*pair) for place, pair in asked.items()},
        {place: _by_text(*pair) for place, pair in asked.items()},
        {place: _by_index(*pair, first=0) for place, pair in asked.items()},
        {place: _by_index(*pair, first=1) for place, pair in asked.items()},
    )
    by_text, fitting = readings[1], [reading for reading in readings if all(reading.values())]
    if not fitting:
        best = max(readings, key=lambda reading: sum(map(bool, reading.values())))
        place = next(place for place, label in best.items() if not label)
        raise ValueError(
            f"the answer `{asked[place][0]:.60}` of row {place + 1} is none of its options "
            f"{show(asked[place][1])!r:.200}. If they are no options, name the question's column "
            f"with {setting}.question."
        )
    if fitting[0] is by_text and fitting[1:] and fitting[1] != by_text:
        raise ValueError("the answers may be the options' texts or their positions; give letters")
    return [fitting[0].get(place, answer) for place, answer in enumerate(answers)]


def is_label(answer: str, options: Options) -> bool:
    return bool(_by_label(answer, options))


def may_choose(answer: str, options: Options) -> bool:
    """Whether the answer is an option's text or position."""
    return bool(_by_text(answer, options)) or answer in map(str, range(len(options) + 1))


def _labelled(texts: list[Any]) -> Options | None:
    """Options that carry their letters, from A on."""
    found = [_LABELLED.fullmatch(str(text)) for text in texts]
    options = {option[1]: option[2].strip() for option in found if option}
    is_whole = all(found) and "".join(options).upper() == ascii_uppercase[: len(texts)]
    return options if is_whole else None


def _by_label(answer: str, options: Options) -> str | None:
    """`B`, `(b)` or `B) 11`."""
    found = _LABEL.fullmatch(answer) or _LABELLED.fullmatch(answer)
    given = found[1].casefold() if found else answer.casefold()
    return next((label for label in options if label.casefold() == given), None)


def _by_text(answer: str, options: Options) -> str | None:
    exact = [label for label, text in options.items() if text == answer]
    alike = (label for label, text in options.items() if text.casefold() == answer.casefold())
    return exact[0] if exact else next(alike, None)


def _by_index(answer: str, options: Options, first: int) -> str | None:
    return {str(index): label for index, label in enumerate(options, first)}.get(answer)
