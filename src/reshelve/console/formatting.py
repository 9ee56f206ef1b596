"""Terminal output with control characters escaped, so that file names cannot inject them."""

import re
from collections.abc import Sequence
from decimal import Decimal

_CONTROL_CHARACTER = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


#: A longer cell overflows its column instead of widening it.
_MAX_COLUMN_WIDTH = 80


class NumericText(str):
    """A string that `format_table` right-aligns like a number."""

    __slots__ = ()


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_json(text: str) -> str:
    """Return the JSON `text` with its control characters as escapes, which have the same value."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as padded columns, with numeric columns right-aligned."""
    from rich.cells import cell_len

    columns = []
    for values in zip(*rows, strict=True):
        cells = [_format_cell(value) for value in values]
        widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        is_numeric = any(
            isinstance(value, int | float | Decimal | NumericText) and not isinstance(value, bool)
            for value in values
        )
        column_width = max((width for width in widths if width <= _MAX_COLUMN_WIDTH), default=0)
        paddings = (" " * (column_width - width) for width in widths)
        columns.append(
            [
                padding + cell if is_numeric else cell + padding
                for cell, padding in zip(cells, paddings, strict=True)
            ]
        )
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else escape_control_characters(str(value))
