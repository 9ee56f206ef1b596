"""Conversion of HTML tables to tab-separated rows."""

from collections.abc import Iterator
from typing import Any

from reshelve.content.readers import ExtractionState
from reshelve.content.readers.tables import format_sparse_row

#: Replaces tabs during whitespace normalization. The parser removes NUL from text nodes.
_TAB_PLACEHOLDER = "\0"


def replace_tables_with_text(state: ExtractionState, tree: Any) -> None:
    """Replace each innermost table in `tree` with its rows. Outer tables are page layout."""
    for table in [table for table in tree.css("table") if len(table.css("table")) == 1]:
        captions = [node.text(separator=" ") for node in table.iter() if node.tag == "caption"]
        rows = "".join(format_sparse_row(state, cells) for cells in _iter_rows(table))
        table.replace_with(
            "\n".join(
                [*captions, rows and rows.replace("\t", _TAB_PLACEHOLDER) + _TAB_PLACEHOLDER, ""]
            )
        )


def restore_tabs(text: str) -> str:
    return text.replace(f"\n{_TAB_PLACEHOLDER}\n", "\n\n").replace(_TAB_PLACEHOLDER, "\t")


def _iter_rows(table: Any) -> Iterator[dict[int, str]]:
    for group in table.iter():
        # Maps the column of a cell with `rowspan` to its (exclusive end row, column span).
        row_spans: dict[int, tuple[int, int]] = {}
        for row_index, row in enumerate(node for node in group.iter() if node.tag == "tr"):
            cells, column = {}, 0
            for cell in (node for node in row.iter() if node.tag in ("td", "th")):
                while column in row_spans and row_spans[column][0] > row_index:
                    column += row_spans[column][1]
                cells[column] = " ".join(cell.text(separator=" ").split())
                attributes = cell.attributes
                width = _parse_span(attributes.get("colspan"))
                if "rowspan" in attributes:
                    row_spans[column] = row_index + _parse_span(attributes["rowspan"]), width
                column += width
            yield cells


def _parse_span(value: str | None) -> int:
    return max(int(value), 1) if value and value.isdecimal() and len(value) < 6 else 1
