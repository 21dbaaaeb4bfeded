"""One file's rows: JSON, CSV, Parquet, Arrow or GSM8K-Aug's text, compressed or not."""

import bz2
import gzip
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError, first_line
from ds_latent.data.chat import as_messages
from ds_latent.data.spreadsheets import HasQuestion, read_csv
from ds_latent.data.tables import Row, Table, from_arrow, from_data_set, numbered

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_AUG_MARK = "||"


def _through_arrow(lm_spec: str) -> Callable[[bytes], bytes]:
    def decompress(content: bytes) -> bytes:
        import pyarrow

        return pyarrow.input_stream(pyarrow.py_buffer(content), compression=lm_spec).read()

    return decompress


_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".lzma": lzma.decompress,
    ".zst": _through_arrow("zstd"),
    ".zstd": _through_arrow("zstd"),
    ".lz4": _through_arrow("lz4"),
}


def format_of(path: Path) -> str:
    """`.jsonl` for both a.jsonl and a.jsonl.gz."""
    return (Path(path.stem) if path.suffix.lower() in _DECOMPRESS else path).suffix.lower()


def read_file(path: Path, has_question: HasQuestion, keep_unnamed: bool) -> dict[str, Table]:
    """The file's tables by name. Only a JSON object has several, one under each key.

    `keep_unnamed` keeps a CSV column without a name, and calls it as `datasets` does.
    """
    name = str(path)
    suffix, content = _unpacked(path)
    if suffix in (".parquet", ".arrow"):
        return {"train": _columnar(suffix, content, name)}
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{name} is a workbook. Save its sheet as CSV UTF-8.")
    text = _text(content, name)
    is_plain = suffix == ".txt" and not text.lstrip().startswith(("{", "["))
    if suffix in (".csv", ".tsv") or (is_plain and "\t" in text and _AUG_MARK not in text):
        return {"train": read_csv(text, name, has_question, keep_unnamed)}
    if is_plain:
        rows = [(origin, _gsm8k_aug(line, origin)) for origin, line in _lines(text, name)]
        return {"train": Table(name, rows)}
    return _json_tables(text, name, has_question)


def _unpacked(path: Path) -> tuple[str, bytes]:
    """The format's suffix and the bytes, from inside any compression."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".zip":
            return _unzipped(path)
        return format_of(path), _DECOMPRESS.get(suffix, bytes)(path.read_bytes())
    except (
        *(OSError, EOFError, ValueError, RuntimeError),
        *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    ) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"cannot read {path}: {reason}") from None


def _unzipped(path: Path) -> tuple[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(files := [name for name in names if not name.endswith("/")]) != 1:
            raise ValueError(f"it holds {len(files)} files. Unpack it, and name the ones to read.")
        return Path(files[0]).suffix.lower(), archive.read(files[0])


def _columnar(suffix: str, content: bytes, name: str) -> Table:
    import pyarrow
    from pyarrow import parquet

    try:
        if suffix == ".parquet":
            return from_arrow(name, parquet.ParquetFile(pyarrow.BufferReader(content)).read())
        import datasets

        is_stream = not content.startswith(b"ARROW1")
        reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(content)
        return from_data_set(name, datasets.Dataset(reader.read_all()))
    except (OSError, pyarrow.ArrowException) as error:
        kind = suffix[1:].title()
        raise UserError(f"cannot read {name} as {kind}: {first_line(error)}") from None


def _text(content: bytes, name: str) -> str:
    try:
        return TextIOWrapper(BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also cuts at separators that JSON allows inside a string.
    lines = enumerate(text.split("\n"), 1)
    return ((f"{name}, line {number}", line) for number, line in lines if line.strip())


def _json_tables(text: str, name: str, has_question: HasQuestion) -> dict[str, Table]:
    first = line[0].strip() if (line := re.search(r"\S.*", text)) else ""
    if first.startswith("["):
        return {"train": numbered(name, _json(text, name, None))}
    if first.startswith("{") and not first.endswith("}"):
        table = numbered(name, [_json(text, name, None)])  # One object, over many lines.
    else:
        table = Table(name, [(at, _json(line, name, at)) for at, line in _lines(text, name)])
    is_wrapper = len(table.rows) == 1 and not has_question(table.rows[0][1])
    inner = _unwrapped(table.rows[0][1], name, has_question) if is_wrapper else {}
    return inner or {"train": table}


def _unwrapped(wrapper: Row, name: str, has_question: HasQuestion) -> dict[str, Table]:
    """The rows in {"examples": [...]}, in {"train": [...], "test": [...]} or under their ids."""
    if wrapper and all(isinstance(row, dict) and has_question(row) for row in wrapper.values()):
        return {"train": Table(name, [(f"{name}, key {key}", row) for key, row in wrapper.items()])}
    lists = {
        key: rows
        for key, rows in wrapper.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not as_messages(rows)
    }
    lists = {key: rows for key, rows in lists.items() if has_question(rows[0])} or lists
    return {key: numbered(f"{name}:{key}", rows) for key, rows in lists.items()}


def _json(text: str, name: str, origin: str | None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{origin or f'{name}, line {error.lineno}'}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Expected one array of objects, or one object a line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{origin or name}: cannot be read: {first_line(error)}") from None


def _gsm8k_aug(line: str, origin: str) -> Row:
    question, mark, working = line.rpartition(_AUG_MARK)
    if not mark or "####" not in working:
        raise UserError(f"{origin}: expected `question||steps #### answer`")
    steps = working.rpartition("####")[0]
    return {"question": question, "answer": working} | ({} if "<<" in steps else {"steps": steps})
