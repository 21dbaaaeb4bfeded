"""CSV as spreadsheets save it: any separator, a title above the header, a total below the rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from io import StringIO

from ds_latent.common.errors import UserError
from ds_latent.data.tables import LONGEST_ROW, Table

HasQuestion = Callable[[Iterable[str]], bool]
"""Whether these column names include the question's."""

_MOST_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n?', re.IGNORECASE)
# Only these words, for `Total legs on a spider` is a question.
_TALLIED = r"(points?|pts|scores?|marks?|rows|problems|questions|items|answers|count|sum|correct)"
_TOTAL = re.compile(
    rf"((grand|sub|overall)[ -]?)?totals?(( number| no\.?)?( of)?( possible)? \(?{_TALLIED}\)?)?"
    rf"( possible)?( ?:? ?\(?\d+( {_TALLIED})?\)?)?",
    re.I,
)
_STATISTIC = re.compile(r"sum|average|mean|count|summe|gesamt|totale|totaal|итого|合计|合計", re.I)
_FIGURE = re.compile(
    rf"[-+$€£ ]*[\d.,' \xa0\u202f]*([%$€£]|{_TALLIED})?|=[a-z]+\(.*\)|#?n/?a|nan|none|null|\W+",
    re.I,
)


def read_csv(text: str, name: str, has_question: HasQuestion, keep_unnamed: bool) -> Table:
    """Every cell stays text, as it was typed."""
    csv.field_size_limit(LONGEST_ROW)
    lines = StringIO(text).readlines()
    skipped, delimiter = _find_header(lines, has_question)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, strict=True)
    try:
        records = [(skipped + reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        line = skipped + reader.line_num
        raise UserError(f"{name}, line {line}: not valid CSV ({error})") from None
    names = _stripped(records[0][1]) if records else []
    if repeated := [column for column, count in Counter(names).items() if column and count > 1]:
        raise UserError(f"{name} has two columns named `{repeated[0]}`")
    keys = [key or (f"Unnamed: {place}" if keep_unnamed else "") for place, key in enumerate(names)]
    rows = []
    # Beside a `body`, `Total points` is a question.
    asks_first = has_question(names[:1]) and not has_question(names[1:])
    asks_first = asks_first and "body" not in map(str.casefold, names)
    for line, cells in _without_summaries(records[1:], asks_first):
        if len(cells) != len(names):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells, but the header {names!r:.200} has "
                f"{len(names)}. The separator is {delimiter!r}; a cell that holds it needs quotes."
            )
        if _stripped(cells) != names:  # Files that were joined repeat their header.
            row = {column: cell for column, cell in zip(keys, cells, strict=True) if column}
            rows.append((f"{name}, line {line}", row))
    return Table(name, rows, delimiter)


def _find_header(lines: list[str], has_question: HasQuestion) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    stated = _SEP_LINE.fullmatch(lines[0]) if lines else None
    guesses = []
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        if line.strip() and not (stated and number == 0):
            line = line[:LONGEST_ROW]
            delimiter = stated[1] if stated else max(_DELIMITERS, key=line.count)
            names = list(filter(None, _stripped(next(csv.reader([line], delimiter=delimiter)))))
            guesses.append((has_question(names), len(names) > 1, -number, delimiter))
    # The first line that names the question among other columns, or the nearest thing to it.
    *_, above, delimiter = max(guesses, default=(False, False, -len(lines), ","))
    return -above, delimiter


def _without_summaries(
    records: list[tuple[int, list[str]]], asks_first: bool
) -> list[tuple[int, list[str]]]:
    """Drops the rows that hold only a label such as Total, and figures.

    A last row with a Total in place of its question is dropped whatever else it holds.
    """
    filled = [list(filter(None, _stripped(cells))) for _, cells in records]
    labels = Counter(cells[0] for cells in filled)

    def is_summary(label: str, *others: str) -> bool:
        # `sum` may also be a category or an operation, but then it comes more than once.
        word = label.rstrip(": ")
        is_label = _TOTAL.fullmatch(word) or (_STATISTIC.fullmatch(word) and labels[label] == 1)
        return bool(is_label) and all(map(_FIGURE.fullmatch, others))

    def asks_nothing(cells: list[str]) -> bool:
        return asks_first and bool(_TOTAL.fullmatch(cells[0].strip().rstrip(": ")))

    return [
        record
        for record, cells in zip(records, filled, strict=True)
        if not (is_summary(*cells) or (record is records[-1] and asks_nothing(record[1])))
    ]


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]
