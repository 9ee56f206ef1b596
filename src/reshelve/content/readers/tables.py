"""Tables as text: one line per row, tab-separated columns, and a trailing blank line."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from reshelve.content.readers import ExtractionState

#: A longer run of empty cells counts towards `MAX_PADDING_CHARS`, and is truncated to this length
#: once that limit is reached.
MAX_EMPTY_CELLS = 64
#: The per-document limit on characters for long runs of empty cells and repeated rows.
MAX_PADDING_CHARS = 1 << 22
#: A cell or a row may be repeated over a whole sheet.
MAX_REPEATS = 100
SHIFTED_COLUMNS_WARNING = "empty cells exceed the padding limit, so columns may be misaligned"

_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_ANY_BREAK, _SEPARATORS = re.compile(f"[{_BREAKS}]"), re.compile(f"[\t{_BREAKS}]+")


def format_dense_row(texts: list[str]) -> str:
    line = "\t".join(texts)
    if line.count("\t") >= len(texts) or _ANY_BREAK.search(line):
        line = "\t".join([_SEPARATORS.sub(" ", text) for text in texts])
    line = line.rstrip()
    return line and line + "\n"


def format_sparse_row(state: ExtractionState, cells: dict[int, str]) -> str:
    """Return a tab-separated line from `cells`, which are keyed by zero-based column index."""
    texts: list[str] = []
    next_column = 0
    for column in sorted(cells):
        if text := cells[column]:
            if empty_count := column - next_column:
                if empty_count > MAX_EMPTY_CELLS and not _reserve_padding(state, empty_count):
                    empty_count, state.warning = MAX_EMPTY_CELLS, SHIFTED_COLUMNS_WARNING
                texts += [""] * empty_count
            texts.append(text)
            next_column = column + 1
    return format_dense_row(texts)


def _reserve_padding(state: ExtractionState, char_count: int) -> bool:
    """Add `char_count` to the document's padding if it is within the limit; return success."""
    if is_within_limit := state.padding_chars + char_count <= MAX_PADDING_CHARS:
        state.padding_chars += char_count
    return is_within_limit


@dataclass
class _Table:
    fragments: list[str] = field(default_factory=list)
    cells: dict[int, str] = field(default_factory=dict)
    column: int = 0
    width: int = 1
    has_rows: bool = False
    #: Buffered rows of a nested table, which are written after the outer table.
    lines: list[str] = field(default_factory=list)
    trailing_text: list[str] = field(default_factory=list)


class TableWriter:
    """Accepts text in document order. Text outside cells is deferred until the table ends."""

    def __init__(self, state: ExtractionState, write: Callable[[str], object]) -> None:
        self._state, self._write = state, write
        self._stack: list[_Table] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._stack:
            self.end_table()

    def start_table(self) -> None:
        self._stack.append(_Table())
        self._state.defer_labels()

    def write_text(self, text: str) -> None:
        (self._stack[-1].fragments.append if self._stack else self._write)(text)

    def write_after_table(self, text: str) -> None:
        (self._stack[-1].trailing_text.append if self._stack else self._write)(text)

    def skip_columns(self, column_count: int) -> None:
        if self._stack:
            self._stack[-1].column += column_count

    def set_column_span(self, column_count: int) -> None:
        if self._stack:
            self._stack[-1].width = max(column_count, 1)

    def end_cell(self, repeat_count: int = 1) -> None:
        if self._stack:
            table = self._stack[-1]
            if text := "".join(table.fragments).strip():
                for column in range(table.column, table.column + min(repeat_count, MAX_REPEATS)):
                    table.cells[column] = text
            table.fragments.clear()
            table.column, table.width = table.column + repeat_count * table.width, 1

    def end_row(self, repeat_count: int = 1) -> None:
        if self._stack:
            self.end_cell()
            table = self._stack[-1]
            line = format_sparse_row(self._state, table.cells)
            table.cells, table.column = {}, 0
            extra_copies = min(repeat_count, MAX_REPEATS) - 1
            if extra_copies > 0 and _reserve_padding(self._state, extra_copies * len(line)):
                line += line * extra_copies
            self.write_row(line)

    def write_row(self, line: str) -> None:
        if line:
            table = self._stack[-1]
            table.has_rows = True
            (table.lines.append if len(self._stack) > 1 else self._write)(line)

    def end_table(self) -> None:
        self.end_row()
        table = self._stack.pop()
        self.write_after_table(
            "".join([*table.lines, "\n" if table.has_rows else "", *table.trailing_text])
        )
        if not self._stack:
            self._state.flush_labels()
