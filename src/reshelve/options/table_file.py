"""The reader for user-provided tables: CSV, workbooks and Parquet.

CSV and workbook cells are read as strings, so that 0042 keeps its leading zeros.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from reshelve.errors import Refused, format_error, suggest_alternative
from reshelve.options.text_file import read_text

if TYPE_CHECKING:
    from fastexcel import ExcelReader

#: The column of 1-based row numbers, as a spreadsheet displays them.
LINE = "_line"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
_HEADER_SEARCH_HINT = (
    f" (only the first {_HEADER_SEARCH_ROWS} non-empty rows are searched for a header)"
)
_MAX_CSV_BYTES = 2_000_000_000

Row = Sequence[str | None]


def read_table(
    path: Path,
    sheet: str | None = None,
    expected_columns: Sequence[str] = (),
    *,
    keep_header: bool = False,
) -> pl.DataFrame:
    """Return the rows below the header: the first row that has one of `expected_columns`.

    With `keep_header`, the header is returned as the first row, and columns are named 1, 2 and so
    on.
    """
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    cells = (
        _read_workbook(path, sheet)
        if suffix in WORKBOOK_SUFFIXES
        else _read_csv(path, expected_columns)
    )
    text = pl.exclude(LINE).str.strip_chars()
    cells = cells.with_columns(pl.when(text != "").then(text).name.keep())
    cells = cells.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    if cells.is_empty():
        raise Refused("the file is empty; check the path")
    leading_rows = cells.drop(LINE).head(_HEADER_SEARCH_ROWS).rows()
    # The real header may be below the searched rows, with a note mistaken for it.
    header_may_be_later = cells.height > _HEADER_SEARCH_ROWS and not any(
        _has_expected_column(row, expected_columns) for row in leading_rows
    )
    cells = cells.slice(_find_header_index(leading_rows, expected_columns))
    columns = [column for column in cells.drop(LINE) if column.null_count() < cells.height]
    if keep_header:
        return pl.DataFrame(
            {
                str(column_number): column_name
                for column_number, column_name in enumerate(columns, 1)
            }
        ).with_columns(cells[LINE])
    names: dict[str, pl.Series] = {}
    for column in columns:
        if column[0] is None:
            row_index = column.is_not_null().arg_true()[0]
            raise Refused(
                f'row {cells[LINE][row_index]} has "{column[row_index]}" in a column '
                "with no header; name the column, or quote any value that contains the separator"
                + (_HEADER_SEARCH_HINT if header_may_be_later else "")
            )
        if normalize_header(column[0]) in map(normalize_header, names) or column[0] == LINE:
            raise Refused(f'two columns are named "{column[0]}"; rename one')
        names[column[0]] = column
    return pl.DataFrame(names).with_columns(cells[LINE]).slice(1)


def format_header_hint(table: pl.DataFrame, expected_columns: Sequence[str]) -> str:
    """Return a hint for a missing-column error if the header may be below the searched rows."""
    if (
        find_column(expected_columns, table)
        or not table.height
        or table[LINE][-1] <= _HEADER_SEARCH_ROWS
    ):
        return ""
    return _HEADER_SEARCH_HINT


def find_column(names: Sequence[str], table: pl.DataFrame) -> str | None:
    """Return the first column of `table` in `names`, ignoring case and spacing, or None."""
    headers = {normalize_header(column): column for column in table.columns if column != LINE}
    return next(
        (headers[normalize_header(name)] for name in names if normalize_header(name) in headers),
        None,
    )


def require_column(name: str, table: pl.DataFrame) -> str:
    """Return the column of `table` that matches `name`, or raise `Refused`."""
    if (column := find_column([name], table)) is None:
        raise Refused(f'no column "{name}"; {suggest_alternative(name, table.drop(LINE).columns)}')
    return column


def normalize_header(header: str) -> str:
    return " ".join(header.casefold().split())


def _count_filled_cells(row: Row) -> int:
    return sum(bool(cell and cell.strip()) for cell in row)


def _has_expected_column(row: Row, expected_columns: Sequence[str]) -> bool:
    return not {normalize_header(cell) for cell in row if cell}.isdisjoint(
        map(normalize_header, expected_columns)
    )


def _find_header_index(rows: Sequence[Row], expected_columns: Sequence[str]) -> int:
    """Return the index of the header in `rows`. Titles and notes above it have fewer cells."""
    max_width = max(map(_count_filled_cells, rows))
    matching_indexes = [
        row_index
        for row_index, row in enumerate(rows)
        if _has_expected_column(row, expected_columns)
    ]
    wide_indexes = [
        row_index
        for row_index, row in enumerate(rows)
        if _count_filled_cells(row) > 1 or max_width == 1
    ]
    return next(
        (row_index for row_index in matching_indexes if row_index in wide_indexes),
        (matching_indexes or wide_indexes)[0],
    )


def _read_csv(path: Path, expected_columns: Sequence[str]) -> pl.DataFrame:
    text = read_text(path, _MAX_CSV_BYTES).rstrip("\x1a")
    if text.startswith("PK\x03\x04"):
        raise Refused("the file is a workbook; change its extension to .xlsx")
    separator_match = re.match(r'"?sep=(.)"?\n', text)
    separator = (
        separator_match[1]
        if separator_match
        else max(_SEPARATORS, key=lambda s: _score_separator(text, s, expected_columns))
    )
    rows = _iter_csv_rows(text, separator)
    frames = []
    while chunk := list(islice(rows, 100_000)):
        width = max(len(row) for _, row in chunk)
        padded_columns = zip(
            *(chain(row, [""] * (width - len(row))) for _, row in chunk), strict=True
        )
        columns = {
            str(column_index): pl.Series(cells, dtype=pl.String)
            for column_index, cells in enumerate(padded_columns)
        }
        frames.append(pl.DataFrame({LINE: [line for line, _ in chunk], **columns}))
    if not frames:
        raise Refused("the file is empty; check the path")
    return pl.concat(frames, how="diagonal").slice(bool(separator_match))


def _iter_csv_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    line = 0
    try:
        for line, row in enumerate(reader, 1):
            if row:
                yield line, row
    except csv.Error as error:
        raise Refused(f"row {line + 1} is not valid CSV ({error}); check its quotes") from None


def _score_separator(
    text: str, separator: str, expected_columns: Sequence[str]
) -> tuple[bool, int, int]:
    """Return a sort key for how well `separator` splits the start of `text`."""
    lines = io.StringIO(text[:100_000])
    rows = list(
        islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), _HEADER_SEARCH_ROWS)
    )
    widths = [len(row) for row in rows if len(row) > 1]
    modal_width = max(set(widths), key=widths.count, default=0)
    # On a tie, prefer the less common separator to the comma.
    return (
        any(_has_expected_column(row, expected_columns) for row in rows),
        widths.count(modal_width),
        separator != ",",
    )


@contextmanager
def _open_workbook(path: Path) -> Iterator[ExcelReader]:
    import fastexcel

    try:
        yield fastexcel.read_excel(path.read_bytes())
    except OSError as error:
        raise Refused(f"cannot read the file: {format_error(error)}; check the path") from None
    except fastexcel.FastExcelError:
        raise Refused(
            "the file is not a workbook, or is password-protected; save it again as .xlsx"
        ) from None


def list_sheets(path: Path) -> list[str]:
    """Return the names of the visible, non-empty sheets, or [] if `path` is not a workbook."""
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return []
    with _open_workbook(path) as workbook:
        sheets = (workbook.load_sheet(name, header_row=None) for name in workbook.sheet_names)
        return [sheet.name for sheet in sheets if sheet.height and sheet.visible == "visible"]


def _read_workbook(path: Path, sheet: str | None) -> pl.DataFrame:
    with _open_workbook(path) as workbook:
        names = [
            name
            for name in workbook.sheet_names
            if sheet is None or normalize_header(name) == normalize_header(sheet)
        ]
        if sheet is not None and not names:
            raise Refused(f'no sheet "{sheet}"; {suggest_alternative(sheet, workbook.sheet_names)}')
        loaded_sheets = (
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            for name in names
        )
        non_empty_sheets = [
            worksheet
            for worksheet in loaded_sheets
            if worksheet.height and (sheet or worksheet.visible == "visible")
        ]
        if len(non_empty_sheets) > 1:
            raise Refused(
                "the workbook has multiple sheets; set sheet to one of "
                f"{', '.join(worksheet.name for worksheet in non_empty_sheets)}"
            )
        if not non_empty_sheets:
            raise Refused("the file is empty; check the path")
        numbers = workbook.load_sheet(
            non_empty_sheets[0].name, header_row=None, skip_rows=0, dtypes="float"
        )
        cells = pl.DataFrame(
            list(
                map(
                    _restore_precision,
                    non_empty_sheets[0].to_polars(),
                    numbers.to_polars(),
                    strict=False,
                )
            )
        )
    return cells.with_row_index(LINE, 1)


def _restore_precision(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Return `texts` with Excel's 15 digits of `numbers`. Text conversion keeps nine decimals."""
    is_truncated = (
        (texts.cast(pl.Float64, strict=False) - numbers).abs() > numbers.abs() * 1e-15
    ).fill_null(False)
    return texts.scatter(
        is_truncated.arg_true(),
        pl.Series([f"{number:.15g}" for number in numbers.filter(is_truncated)], dtype=pl.String),
    )


def _read_parquet(path: Path) -> pl.DataFrame:
    try:
        with path.open("rb") as file:
            table = pl.read_parquet(file)
    except OSError as error:
        raise Refused(f"cannot read the file: {format_error(error)}; check the path") from None
    except pl.exceptions.PolarsError:
        raise Refused("not a valid Parquet file; check the file extension") from None
    table = table.with_columns(
        pl.selectors.by_dtype(pl.Categorical, pl.Enum, pl.Null).cast(pl.String)
    )
    for name in table.select(pl.selectors.by_dtype(pl.Binary, pl.List(pl.Binary))).columns:
        raise Refused(f'the column "{name}" has a binary type; remove or convert it')
    table = table.with_columns(
        pl.selectors.float().fill_nan(None), pl.selectors.duration().dt.to_string()
    )
    return table.with_columns(pl.int_range(1, pl.len() + 1).alias(LINE))
