"""Export of a query result as a table, CSV, JSON, Parquet or XLSX, without formula injection."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import duckdb
import polars as pl

from reshelve.console.formatting import escape_control_characters, escape_json, format_table
from reshelve.errors import ErrorCode, Refused, Stopped, format_error
from reshelve.query.views import quote_sql

_MIN_FREE_BYTES = 65_536
_BATCH_ROWS = 50_000
MAX_SHEET_ROWS = 1_048_575
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
_ISO_TIME = "strftime({}::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%fZ')"
# A spreadsheet would evaluate these as formulas; a leading apostrophe prevents that.
_ESCAPE_FORMULA = r"regexp_replace({}::VARCHAR, '^(\s*[=+@-]|[\t\r])', '''\0')"


def write_result(result: duckdb.DuckDBPyRelation, output_format: str, file: IO[bytes]) -> None:
    {
        "table": _write_table,
        "csv": _write_csv,
        "json": _write_json,
        "parquet": _write_parquet,
        "xlsx": _write_xlsx,
    }[output_format](result, file)


@contextmanager
def open_atomic_file(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success, with no wider permissions."""
    temporary_path = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}")
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                yield device
            return
        mode &= path.stat().st_mode if path.exists() else mode
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            yield file
        temporary_path.replace(path)
    except OSError as error:
        raise Refused(f"cannot write {path}: {format_error(error)}; choose another --out") from None
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()


@contextmanager
def open_workbook(file: IO[bytes], **options: object) -> Iterator[Any]:
    """Yield an `xlsxwriter.Workbook`, and write it to `file` if the block raises nothing."""
    import xlsxwriter

    with tempfile.TemporaryDirectory(prefix="reshelve-") as directory:
        defaults = {"constant_memory": True, "use_zip64": True, "tmpdir": directory}
        try:
            workbook = xlsxwriter.Workbook(file, defaults | options)
            yield workbook
            workbook.close()
        except (OSError, xlsxwriter.exceptions.FileCreateError) as error:
            cause = error if isinstance(error, OSError) else error.args[0]
            if shutil.disk_usage(directory).free >= _MIN_FREE_BYTES:
                raise cause from None
            raise Stopped(
                f"the temporary directory {tempfile.gettempdir()} is full; "
                "free space there or set TMPDIR",
                ErrorCode.DISK_FULL,
            ) from None


def _cast_columns(
    result: duckdb.DuckDBPyRelation,
    *,
    timestamp_template: str,
    nested_template: str,
    text_template: str,
) -> duckdb.DuckDBPyRelation:
    """Wrap each column of `result` in the SQL template for its type."""
    columns = []
    for name, dtype in zip(result.columns, map(str, result.types), strict=True):
        if dtype.endswith("]") or dtype.startswith(("MAP", "STRUCT", "UNION")):
            template = nested_template
        elif dtype in ("FLOAT", "DOUBLE"):
            template = "CASE WHEN isfinite({0}) THEN {0} END"
        elif dtype in ("BOOLEAN", "DATE") or _NUMERIC_TYPE.fullmatch(dtype):
            template = "{}"
        else:
            template = timestamp_template if dtype.startswith("TIMESTAMP") else text_template
        column = quote_sql(name, '"')
        columns.append(f"{template.format(column)} AS {column}")
    return result.project(", ".join(columns))


def _iter_frames(result: duckdb.DuckDBPyRelation) -> Iterator[pl.DataFrame]:
    """Yield `result` in batches; an empty result yields one empty frame, for its header."""
    reader = result.to_arrow_reader(_BATCH_ROWS)
    is_empty = True
    for batch in reader:
        is_empty = False
        yield pl.DataFrame(batch)
    if is_empty:
        yield pl.DataFrame(reader.schema.empty_table())


def _write_table(result: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    formatted_result = _cast_columns(
        result,
        timestamp_template="strftime({}::TIMESTAMP, '%Y-%m-%d %H:%M:%S')",
        nested_template="{}::VARCHAR",
        text_template="{}::VARCHAR",
    )
    for frame in _iter_frames(formatted_result):
        file.write((format_table([frame.columns, *frame.rows()]) + "\n").encode())


def _write_csv(result: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    flattened_result = _cast_columns(
        result,
        timestamp_template=_ISO_TIME,
        nested_template="to_json({})::VARCHAR",
        text_template=_ESCAPE_FORMULA,
    )
    for index, frame in enumerate(_iter_frames(flattened_result)):
        escaped_names = {
            name: "'" + name for name in frame.columns if name.startswith(("=", "+", "-", "@"))
        }
        frame = frame.rename(escaped_names)
        if file.isatty():
            cells = pl.col(pl.String).map_elements(escape_control_characters, pl.String)
            frame = frame.with_columns(cells).rename(escape_control_characters)
        file.write(frame.write_csv(include_header=not index).encode())


def _write_json(result: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    cast_result = _cast_columns(
        result, timestamp_template=_ISO_TIME, nested_template="{}", text_template="{}"
    )
    separator = b"[\n"
    for frame in _iter_frames(cast_result.set_alias("_row").project("to_json(_row)::VARCHAR")):
        if frame.height:
            rows = map(escape_json, frame.to_series()) if file.isatty() else frame.to_series()
            file.write(separator + ",\n".join(rows).encode())
            separator = b",\n"
    file.write(b"[]\n" if separator == b"[\n" else b"\n]\n")


def _write_parquet(result: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    import pyarrow.parquet

    reader = result.to_arrow_reader(_BATCH_ROWS)
    with pyarrow.parquet.ParquetWriter(file, reader.schema, compression="zstd") as writer:
        for batch in reader:
            writer.write_batch(batch)


def _write_xlsx(result: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    if len(result) > MAX_SHEET_ROWS:
        raise Refused(
            f"the result has {len(result):,} rows, over the XLSX limit of {MAX_SHEET_ROWS:,}; "
            "use csv or parquet"
        )
    flattened_result = _cast_columns(
        result,
        timestamp_template="{}::TIMESTAMP",
        nested_template="to_json({})::VARCHAR",
        text_template="{}::VARCHAR",
    )
    options = {"default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with open_workbook(file, **options) as workbook:
        sheet = workbook.add_worksheet()
        # By default, XlsxWriter converts some strings to formulas and hyperlinks.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        sheet.write_row(0, 0, flattened_result.columns, workbook.add_format({"bold": True}))
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(flattened_result.columns) - 1, 22)
        rows = (row for frame in _iter_frames(flattened_result) for row in frame.iter_rows())
        for row_number, row in enumerate(rows, 1):
            if sheet.write_row(row_number, 0, row):
                raise Refused(
                    f"row {row_number} has a string too long for a cell; use csv or parquet"
                )
