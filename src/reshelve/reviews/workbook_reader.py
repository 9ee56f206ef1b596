"""Reading of the rows that reviewers have completed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from reshelve.errors import Failure, Refused, format_error
from reshelve.options.table_file import (
    LINE,
    WORKBOOK_SUFFIXES,
    list_sheets,
    normalize_header,
    read_table,
)
from reshelve.reviews import snapshot, workbook_writer

#: The columns that reviewers fill in.
DECISION_COLUMNS = ("decision", "new_name", "new_folder")
_HEADERS = {
    "row_id": workbook_writer.ROW_ID,
    "decision": workbook_writer.DECISION,
    "new_name": workbook_writer.NEW_NAME,
    "new_folder": workbook_writer.NEW_FOLDER,
    "name": workbook_writer.NAME,
}
_DECISIONS = {"keep": "keep", "k": "keep", "skip": "skip", "s": "skip"}
_MAX_REPORTED_ERRORS = 20


def read_completed_rows(paths: Sequence[Path]) -> pl.DataFrame:
    """Return the rows in `paths` that have a value in `DECISION_COLUMNS`.

    The result also has the columns `row_id`, `review`, `name`, `file` and `where`.
    """
    frames: list[pl.DataFrame] = []
    errors: list[Failure] = []
    for path in dict.fromkeys(file for input_path in paths for file in _list_workbooks(input_path)):
        try:
            frames += _iter_sheet_rows(path)
        except Refused as error:
            errors += error.with_origin(f"file {path}").errors
    if errors:
        raise Refused(*errors)
    rows = pl.concat(frames)
    decision_text = pl.col("decision").str.to_lowercase().str.strip_chars_end(".!")
    decision, row_id = decision_text.replace_strict(_DECISIONS, default=None), pl.col("row_id")
    reject_invalid_rows(
        rows,
        pl.when(decision_text.is_not_null() & decision.is_null()).then(
            pl.format('"{}" is not a decision; write keep or skip, or leave it blank', "decision")
        ),
        pl.when(row_id.is_null()).then(
            pl.lit(
                f"the row has no {workbook_writer.ROW_ID}; "
                "copy the whole row from the workbook as it was sent"
            )
        ),
        pl.when(~row_id.str.to_lowercase().str.contains(snapshot.ROW_ID_PATTERN)).then(
            build_invalid_id_message()
        ),
    )
    return rows.with_columns(row_id.str.to_lowercase(), decision=decision).with_columns(
        review=row_id.str.extract(snapshot.ROW_ID_PATTERN)
    )


def build_invalid_id_message() -> pl.Expr:
    return pl.format(
        '"{}" is not a review id; restore it from the workbook as it was sent', "row_id"
    )


def reject_invalid_rows(rows: pl.DataFrame, *error_expressions: pl.Expr) -> None:
    """Raise `Refused` if any of `error_expressions` is non-null for one of `rows`."""
    messages = (
        rows.select(pl.col("where") + ": " + pl.coalesce(error_expressions))
        .to_series()
        .drop_nulls()
    )
    if len(messages):
        omitted_count = len(messages) - _MAX_REPORTED_ERRORS
        raise Refused(
            *messages.head(_MAX_REPORTED_ERRORS),
            *([f"and {omitted_count:,} more rows"] if omitted_count > 0 else []),
        )


def _list_workbooks(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        workbook_paths = [
            file
            for file in sorted(path.iterdir())
            # Office applications create these lock files next to an open workbook.
            if not file.name.startswith(("~$", "."))
            and file.suffix.lower() in (*WORKBOOK_SUFFIXES, ".csv", ".tsv")
        ]
    except OSError as error:
        raise Refused(f"file {path}: cannot list the directory: {format_error(error)}") from None
    if not workbook_paths:
        raise Refused(
            f"file {path}: the directory contains no workbook or CSV file; check the path"
        )
    return workbook_paths


def _iter_sheet_rows(path: Path) -> Iterator[pl.DataFrame]:
    """Yield the completed rows of each review sheet in `path`; other sheets are skipped."""
    sheets, has_review_sheet = list_sheets(path), False
    for sheet_name in sheets or (None,):
        table = read_table(
            path, sheet_name, [workbook_writer.ROW_ID, workbook_writer.DECISION], keep_header=True
        )
        columns = _map_header_columns(table)
        # A pivot table has the decision header but no IDs.
        if "row_id" not in columns and not {"decision", "name"} <= columns.keys():
            continue
        for required_column in ("row_id", "decision"):
            if required_column not in columns:
                raise Refused(f'missing column "{_HEADERS[required_column]}"; restore it')
        has_review_sheet, location_prefix = (
            True,
            f"{path}{f', sheet {sheet_name}' if len(sheets) > 1 else ''}, row ",
        )
        rows = table.select(
            **{key: pl.col(columns[key]) if key in columns else pl.lit(None) for key in _HEADERS},
            file=pl.lit(path.name),
            where=location_prefix + pl.col(LINE).cast(pl.String),
        ).cast(pl.String)
        # Concatenated lists repeat the header row.
        is_header = pl.col("row_id").str.to_lowercase().eq_missing(rows["row_id"][0].lower())
        yield rows.filter(~is_header, pl.any_horizontal(pl.col(DECISION_COLUMNS).is_not_null()))
    if not has_review_sheet:
        raise Refused(
            f'missing column "{workbook_writer.ROW_ID}"; use a workbook from `reshelve review`'
        )


def _map_header_columns(table: pl.DataFrame) -> dict[str, str]:
    keys = {normalize_header(header): key for key, header in _HEADERS.items()}
    columns: dict[str, str] = {}
    for column, header in table.drop(LINE).row(0, named=True).items():
        if (key := keys.get(normalize_header(header or ""))) in columns and key != "name":
            raise Refused(f'two columns are named "{header}"; rename one')
        if key is not None:
            columns.setdefault(key, column)
    return columns
