"""Layout and formatting of the review workbook."""

from typing import IO, Any, NamedTuple

import polars as pl

from reshelve.history.run_records import RunRecord
from reshelve.query.export import open_workbook

NAME, ROW_ID = "Name", "Review id"
DECISION, NEW_NAME, NEW_FOLDER = "Keep or skip", "New name", "New folder"
_INSTRUCTIONS = (
    f"Under “{DECISION}”, choose skip for what may stay behind. A blank is no decision, and keeps.",
    f"To rename something, give a “{NEW_NAME}”. To move it, give the “{NEW_FOLDER}” that it "
    "goes into, such as /Finance/2024.",
    f"Sort, filter, delete rows and add columns as you like, but leave the “{ROW_ID}” as it is. "
    "Nothing is deleted from the old system.",
)
_DIRECTORY_INSTRUCTION = " A folder's decision covers all below it, unless a subfolder has its own."
#: Zero-based. The rows above it are the title, the instructions and a blank row.
HEADER_ROW = len(_INSTRUCTIONS) + 2
# The text format keeps input such as 0042 and 3-4 from being converted.
_INPUT_STYLE = {"num_format": "@", "bg_color": "#FFF9E5", "border": 1, "border_color": "#E3DCC2"}
# The indent leaves space for the filter button.
_RIGHT_ALIGNED = {"align": "right", "indent": 2}
_SIZE_FORMAT = '[<1000]0" B";[<1000000]0," KB";#,##0.0,," MB"'


class _Column(NamedTuple):
    header: str
    width: int
    #: The frame column that provides the values, or None for a column that reviewers fill in.
    source: str | None
    style: dict[str, Any] | None = None


def _build_fitted_column(header: str, texts: pl.Series) -> _Column:
    """Return a wrapping column as wide as the 95th percentile of `texts`, from 14 to 44."""
    typical_length = texts.str.len_chars().quantile(0.95) or 0
    return _Column(
        header, min(max(int(typical_length) + 3, 14), 44), texts.name, {"text_wrap": True}
    )


def _build_columns(rows: pl.DataFrame, lists_directories: bool) -> list[_Column]:
    directory_columns = [
        _Column("Type", 11, "what"),
        _Column("Documents", 15, "documents", {"num_format": 3} | _RIGHT_ALIGNED),
    ]
    return [
        _build_fitted_column("Folder", rows["folder"]),
        _build_fitted_column(NAME, rows["shown"]),
        _Column(DECISION, 15, None, _INPUT_STYLE),
        _build_fitted_column("Flags", rows["flags"]),
        *(directory_columns if lists_directories else []),
        _Column("Size", 15, "size", {"num_format": _SIZE_FORMAT} | _RIGHT_ALIGNED),
        _Column("Last modified", 16, "modified", {"num_format": "yyyy-mm-dd", "align": "center"}),
        _build_fitted_column("Owner", rows["owner"]),
        _Column(NEW_NAME, 26, None, _INPUT_STYLE),
        _Column(NEW_FOLDER, 26, None, _INPUT_STYLE),
        _Column(ROW_ID, 26, "row_id", {"font_color": "#8A8A8A", "font_size": 8}),
    ]


def write_workbook(
    rows: pl.DataFrame, run: RunRecord, file: IO[bytes], *, lists_directories: bool
) -> None:

    columns = _build_columns(rows, lists_directories)
    # A spreadsheet has no date before 1900.
    rows = rows.with_columns(pl.when(pl.col("modified").dt.year() >= 1900).then("modified"))
    cells = rows.select(
        (pl.col(column.source) if column.source else pl.lit(None)).alias(column.header)
        for column in columns
    )
    with open_workbook(file) as workbook:
        sheet = workbook.add_worksheet("Review")
        # By default, XlsxWriter converts some strings to formulas and hyperlinks.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        title = (
            f"{'Folders' if lists_directories else 'Documents'} to review, as of {run.started[:10]}"
        )
        sheet.write(0, 0, title, workbook.add_format({"bold": True, "font_size": 14}))
        for row_index, line in enumerate(_INSTRUCTIONS, 1):
            sheet.write(
                row_index,
                0,
                line + (_DIRECTORY_INSTRUCTION if lists_directories and row_index == 1 else ""),
            )
        _format_sheet(workbook, sheet, columns, HEADER_ROW + cells.height)
        styles = [
            workbook.add_format({"valign": "top", **(column.style or {})}) for column in columns
        ]
        for row_index, row in enumerate(cells.iter_rows(), HEADER_ROW + 1):
            for column_index, value in enumerate(row):
                sheet.write(
                    row_index, column_index, None if value == "" else value, styles[column_index]
                )


def _format_sheet(workbook: Any, sheet: Any, columns: list[_Column], last_row: int) -> None:
    headers = [column.header for column in columns]
    header_style = {"bold": True, "font_color": "white", "bg_color": "#27496D"}
    for column_index, column in enumerate(columns):
        sheet.set_column(column_index, column_index, column.width)
        alignment = {
            key: value for key, value in (column.style or {}).items() if key in _RIGHT_ALIGNED
        }
        sheet.write(
            HEADER_ROW, column_index, column.header, workbook.add_format(header_style | alignment)
        )
    first_row, last_column, decision_column = (
        HEADER_ROW + 1,
        len(columns) - 1,
        headers.index(DECISION),
    )
    sheet.freeze_panes(first_row, decision_column)
    sheet.autofilter(HEADER_ROW, 0, last_row, last_column)
    validation_rule = {
        "validate": "list",
        "source": ["keep", "skip"],
        # Excel's list validation is case-sensitive, and "Skip" must not be rejected.
        "error_type": "warning",
        "error_message": "Choose keep or skip, or leave it blank.",
    }
    sheet.data_validation(first_row, decision_column, last_row, decision_column, validation_rule)
    skip_format = {
        "type": "formula",
        "criteria": f'=TRIM(${chr(ord("A") + decision_column)}{first_row + 1})="skip"',
        "format": workbook.add_format({"font_color": "#8A8A8A"}),
    }
    sheet.conditional_format(first_row, 0, last_row, last_column, skip_format)
    sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.repeat_rows(HEADER_ROW)
