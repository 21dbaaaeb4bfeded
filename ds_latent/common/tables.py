"""Tables that read well in a terminal and paste into Markdown."""

from collections.abc import Mapping, Sequence


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """The keys are the headings. A column that is empty throughout is left out."""
    headings = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [headings, *([row[key].replace("|", "\\|") for key in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
