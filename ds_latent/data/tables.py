"""Rows as they were read, before any column has a meaning."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ds_latent.common.errors import UserError, first_line

LONGEST_ROW = 1_000_000
"""In characters."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """The rows of one file or one split."""

    name: str
    rows: list[tuple[str, Row]]
    """Each with its file and line, for messages."""
    delimiter: str | None = None
    """Between the cells, if this was a CSV file."""

    def __post_init__(self) -> None:
        for origin, row in self.rows:
            if not isinstance(row, dict):
                raise UserError(f"{origin}: expected an object with a `question`, got {row!r:.60}")


def numbered(name: str, rows: Iterable[Any]) -> Table:
    return Table(name, [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)])


def from_objects(name: str, rows: Iterable[Any]) -> Table:
    """Rows as a JSON file would have them: arrays become lists, dates and decimals text."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return numbered(name, json.loads(json.dumps(list(rows), default=plain)))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: cannot be read: {first_line(error)}") from None


def from_memory(name: str, rows: Any) -> Table:
    """Dicts, a `datasets.Dataset`, an Arrow table, or a DataFrame of pandas or Polars."""
    if hasattr(rows, "with_format") and hasattr(rows, "num_rows"):
        return from_data_set(name, rows)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return _from_pandas(name, rows)
    rows = rows.to_arrow() if hasattr(rows, "to_arrow") else rows
    return (from_arrow if hasattr(rows, "num_rows") else from_objects)(name, rows)


def _from_pandas(name: str, frame: Any) -> Table:
    if named := [key for key in frame.index.names if key is not None and key not in frame.columns]:
        frame = frame.reset_index(named)
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{name} has two columns named `{repeated[0]}`")
    columns = {}
    for key, column in frame.items():
        values = column.tolist()
        if str(column.dtype).lower() == "float32":  # As in `from_arrow`.
            values = [float(str(value)) for value in column.to_numpy("float32", na_value=0)]
        columns[str(key)] = [
            None if gap else v for v, gap in zip(values, column.isna(), strict=True)
        ]
    rows = zip(*columns.values(), strict=True)
    return from_objects(name, (dict(zip(columns, row, strict=True)) for row in rows))


def from_arrow(name: str, table: Any) -> Table:
    for place, field in enumerate(table.schema):
        if field.type == "float32":  # Through text, or 0.1 would become 0.10000000149.
            widened = table.column(place).cast("string").cast("float64")
            table = table.set_column(place, field.name, widened)
    return from_objects(name, table.to_pylist())


def from_data_set(name: str, data: Any) -> Table:
    """`data` is a `datasets.Dataset`."""
    table = from_arrow(name, data.with_format("arrow")[:])
    # Arrow holds a column of mixed types as JSON text, which only the data set decodes.
    if mixed := [key for key, feature in data.features.items() if "Json(" in repr(feature)]:
        decoded = from_objects(name, data.with_format(None).select_columns(mixed))
        for (_, row), (_, values) in zip(table.rows, decoded.rows, strict=True):
            row |= values
    return table
