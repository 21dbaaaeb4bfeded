"""Rows from a file, a data set's folder or the hub, each with where it came from."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError, first_line
from ds_latent.common.files import may_be_hub_name

LONGEST_ROW = 1_000_000
"""In characters."""

Row = dict[str, Any]
Located = Iterator[tuple[str, Any]]

_TABLES = (".csv", ".tsv")
_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".txt", *_TABLES)
_AUG_MARK = "||"


def read_rows(source: Path, usual_split: str | None = None) -> list[tuple[str, Row]]:
    rows = []
    for origin, row in _rows(source, usual_split):
        if not isinstance(row, dict):
            raise UserError(f"{origin}: expected an object with a `question`, got {row!r:.60}")
        rows.append((origin, row))
    if not rows:
        raise UserError(f"{source} holds no problems")
    return rows


def _rows(source: Path, usual_split: str | None) -> Located:
    suffix = source.suffix.lower()
    if _is_data_set(source):
        return _numbered(source, _data_set(str(source), usual_split))
    if suffix == ".parquet":
        return _numbered(source, _parquet(source))
    text = _text(source)
    if suffix in _TABLES:
        return _table(text, source)
    if suffix == ".txt" and not text.lstrip().startswith(("{", "[")):
        return ((origin, _gsm8k_aug(line, origin)) for origin, line in _lines(text, source))
    if text.lstrip().startswith("["):
        return _numbered(source, _json(text, source, None))
    return ((origin, _json(line, source, origin)) for origin, line in _lines(text, source))


def _is_data_set(source: Path) -> bool:
    if source.is_file():
        return False
    name = str(source).partition(":")[0]
    is_missing_file = source.suffix.lower() in _FILE_SUFFIXES
    return Path(name).is_dir() or (may_be_hub_name(name) and not is_missing_file)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def _lines(text: str, path: Path) -> Located:
    # Not splitlines(), which also cuts at separators that JSON allows inside a string.
    numbered = enumerate(text.split("\n"), 1)
    return ((f"{path}, line {number}", line) for number, line in numbered if line.strip())


def _numbered(source: Path, rows: Iterable[Any]) -> Located:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _json(text: str, path: Path, origin: str | None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{origin or f'{path}, line {error.lineno}'}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Expected one array of objects, or one object a line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{origin or path}: cannot be read: {first_line(error)}") from None


def _gsm8k_aug(line: str, origin: str) -> Row:
    question, mark, working = line.rpartition(_AUG_MARK)
    if not mark or "####" not in working:
        raise UserError(f"{origin}: expected `question||steps #### answer`")
    steps = working.rpartition("####")[0]
    return {"question": question, "answer": working} | ({} if "<<" in steps else {"steps": steps})


def _table(text: str, path: Path) -> Located:
    """Every cell stays text, as it was typed."""
    # Spreadsheets write semicolons where the comma is the decimal sign.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(LONGEST_ROW)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        records = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from None
    names = [name.strip() for name in records[0][1]] if records else []
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named `{repeated[0]}`")
    for line, cells in records[1:]:
        if len(cells) != len(names):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the header {names!r:.200} has "
                f"{len(names)}. The separator is {delimiter!r}; a cell that holds it needs quotes."
            )
        yield f"{path}, line {line}", {n: cell for n, cell in zip(names, cells, strict=True) if n}


def _parquet(path: Path) -> list[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        return _plain(parquet.read_table(path))
    except (OSError, pyarrow.ArrowException) as error:
        reason = first_line(error) if path.exists() else "it does not exist"
        raise UserError(f"cannot read {path} as Parquet: {reason}") from None


def _data_set(source: str, usual_split: str | None) -> list[Row]:
    """`source` is NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    import datasets

    datasets.disable_progress_bars()
    name, _, rest = source.partition(":")
    config, _, split = rest.rpartition(":")

    def load(**options: Any) -> Any:
        try:
            found = datasets.load_dataset(name, config or None, split=split or None, **options)
        except Exception as error:  # The library has no common base class for them.
            kind = "" if Path(name).is_dir() else ", which is no file here,"
            reason = " ".join(str(error).split()[:40])
            raise UserError(f"cannot load {source}{kind} as a data set: {reason}") from None
        if not isinstance(found, dict):
            return found
        if len(found) > 1 and usual_split not in found:
            raise UserError(f"{name} has the splits {', '.join(found)}: name one, as {name}:SPLIT")
        return found[usual_split if len(found) > 1 else next(iter(found))]

    if (found := load()).builder_name == "csv":
        # Again with every cell as text, now that the columns are known: 007 must not become 7.
        as_text = datasets.Features(dict.fromkeys(found.column_names, datasets.Value("string")))
        found = load(features=as_text, keep_default_na=False)
    return _plain(found.with_format("arrow")[:])


def _plain(table: Any) -> list[Row]:
    """An Arrow table's rows as a JSON file would have them: dates and decimals become text."""
    for place, field in enumerate(table.schema):
        if field.type == "float32":  # Through text, or 0.1 would become 0.10000000149.
            widened = table.column(place).cast("string").cast("float64")
            table = table.set_column(place, field.name, widened)
    return json.loads(json.dumps(table.to_pylist(), default=str))
