"""DuckDB queries on the history."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
from duckdb.func import PythonUDFType
from duckdb.sqltypes import VARCHAR

import reshelve_queries
from reshelve.errors import Refused, format_error, suggest_alternative
from reshelve.history import run_records
from reshelve.history.store import Store
from reshelve.options.text_file import read_text
from reshelve.query.masking import mask_pii
from reshelve.query.parameters import bind_parameters
from reshelve.query.run import Run
from reshelve.query.views import Views, build_runs_frame, quote_sql

_DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "2500MB",
}
_MAX_ATTEMPTS = 4
_SENSITIVE_COLUMN_NAME = re.compile(
    "path|folder|name|example|original|target|reason|cause|detail|delivered_as|moved_to|left_in"
    "|extension|owner|principal"
)


class Session:
    """SQL and named queries on a history. Queries and runs never block each other."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.store = Store(folder)

    def sql(
        self, text: str, parameters: Mapping[str, Any] | None = None, *, run: str | None = None
    ) -> pl.DataFrame:
        """Execute the SQL `text` on the views, binding each `$name` from `parameters`.

        `run` selects the run that `latest`, `inventory` and `files` show; the default is the
        latest.
        """
        with self.open_relation(text, parameters, run=run) as result:
            return pl.DataFrame() if result is None else result.pl()

    def query(
        self,
        name: str | os.PathLike[str],
        /,
        *,
        run: str | None = None,
        unmasked: bool = False,
        **parameters: Any,
    ) -> pl.DataFrame:
        """Execute the named query or .sql file `name`. PII in paths is masked unless `unmasked`."""
        with self.open_relation(
            load_query_sql(name), parameters, run=run, apply_masking=not unmasked
        ) as result:
            return pl.DataFrame() if result is None else result.pl()

    def runs(self) -> pl.DataFrame:
        return build_runs_frame(run_records.list_runs(self.store))

    def run(self, name: str | None = None) -> Run:
        """Return the run with ID or job name `name`, or by default the latest run."""
        record = (
            run_records.find_run(self.store, name)
            if name
            else run_records.find_latest_run(self.store)
        )
        if record is None:
            raise Refused(f"the history at {self.store.directory} has no runs; run a job first")
        return Run(self.store, record)

    @contextmanager
    def open_relation(
        self,
        text: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        run: str | None = None,
        apply_masking: bool = False,
    ) -> Iterator[duckdb.DuckDBPyRelation | None]:
        """Yield the result of `text` as a DuckDB relation, which may be larger than memory."""
        with ExitStack() as stack:
            # With no writable temporary directory, a query that fits in memory still runs.
            spill_directory = ""
            with suppress(OSError):
                spill_directory = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="reshelve-")
                )
            for remaining_attempts in reversed(range(_MAX_ATTEMPTS)):
                with duckdb.connect(
                    config={**_DUCKDB_CONFIG, "temp_directory": spill_directory}
                ) as connection:
                    try:
                        result = self._execute_query(
                            connection, text, parameters or {}, run, apply_masking
                        )
                    except (duckdb.IOException, OSError) as error:
                        # A run that finishes concurrently replaces its plan files with its results.
                        if remaining_attempts:
                            continue
                        raise Refused(f"cannot read the history: {format_error(error)}") from None
                    except duckdb.Error as error:
                        raise Refused(f"SQL: {error}") from None
                    yield result
                    return

    def _execute_query(
        self,
        connection: duckdb.DuckDBPyConnection,
        sql: str,
        parameters: Mapping[str, Any],
        run: str | None,
        apply_masking: bool,
    ) -> duckdb.DuckDBPyRelation | None:
        connection.execute("SET TimeZone = 'UTC'")
        # In a notebook without widgets, DuckDB has no progress bar and rejects the setting.
        with suppress(duckdb.InvalidInputException):
            connection.execute("SET enable_progress_bar = false")
        sql = bind_parameters(connection, sql, parameters)
        record = (
            run_records.find_run(self.store, run)
            if run
            else run_records.find_latest_run(self.store)
        )
        views = Views(connection, self.store, record, parameters.get("since"))
        queries_catalog = re.search(r"(?i)\b(show|information_schema|duckdb_\w+)\b", sql)
        for name in views.sql_builders:
            if queries_catalog or re.search(rf"(?i)\b{name}\b", sql):
                views.create(name)
        try:
            result = connection.sql(sql)
        except duckdb.CatalogException as error:
            hint = (
                f"; the views are {', '.join(views.sql_builders)}"
                if "Table with" in str(error)
                else ""
            )
            raise Refused(f"SQL: {str(error).splitlines()[0].rstrip('!')}{hint}") from None
        if result is None:
            return None
        should_mask = apply_masking and record is not None and bool(record.masks)
        if should_mask and record:
            _register_mask_function(connection, record)
        columns = []
        for position, (name, dtype) in enumerate(zip(result.columns, result.types, strict=True), 1):
            # Sums are 128-bit integers, which few other tools support.
            expression = f"#{position}::BIGINT" if str(dtype) == "HUGEINT" else f"#{position}"
            if should_mask and str(dtype) == "VARCHAR" and _SENSITIVE_COLUMN_NAME.search(name):
                expression = f"masked({expression})"
            columns.append(f"{expression} AS {quote_sql(name, chr(34))}")
        result.project(", ".join(columns)).create("_result")
        return connection.table("_result")


def _register_mask_function(
    connection: duckdb.DuckDBPyConnection, record: run_records.RunRecord
) -> None:
    def mask_column(texts: Any) -> Any:
        column = pl.Series(texts)
        distinct = column.unique()
        return column.replace(distinct, mask_pii(record, distinct.to_list())).to_arrow()

    connection.create_function("masked", mask_column, [VARCHAR], VARCHAR, type=PythonUDFType.ARROW)


def load_query_sql(name: str | os.PathLike[str]) -> str:
    """Return the SQL of `name`, which is a named query or the path of a .sql file."""
    if os.fspath(name).lower().endswith(".sql"):
        try:
            return read_text(Path(name))
        except Refused as error:
            raise error.with_origin(os.fspath(name)) from None
    queries = reshelve_queries.load_queries()
    if name not in queries:
        raise Refused(f'no query "{name}"; {suggest_alternative(os.fspath(name), queries)}')
    return queries[os.fspath(name)].sql
