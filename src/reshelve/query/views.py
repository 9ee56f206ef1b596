"""DuckDB views over the history's files."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from importlib.resources import files as package_files
from pathlib import Path
from string import Template
from typing import Any

import duckdb
import polars as pl

from reshelve.history import atomic_files, run_records, snapshots
from reshelve.history.ledger import ENTRY_SCHEMA, Ledger
from reshelve.history.run_records import OUTCOMES, RunRecord
from reshelve.history.store import Store, hash_key
from reshelve.query.run import sum_item_counts
from reshelve.schema import CHANGE, EXCLUDED_COLUMNS, PUBLIC, RECORDED, TIME

_TEXT = pl.String()
_ISO_TIME = "strftime({}::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%gZ')"
_RUNS_SCHEMA = {
    **dict.fromkeys(("run_id", "job", "status"), _TEXT),
    "dry_run": pl.Boolean(),
    **dict.fromkeys(("started", "finished"), TIME),
    **dict.fromkeys(("items", "files", "bytes", *OUTCOMES, "left_out"), pl.Int64()),
    **dict.fromkeys(("source", "output", "message", "reason_code"), _TEXT),
}


#: The fields that `inventory` always has as columns, whether or not a stage produced them.
_INVENTORY_FIELDS = {
    **dict.fromkeys(("isDuplicate", "isObsolete", "isTrivial", "isProtected"), "BOOLEAN"),
    **dict.fromkeys(("hasDoubtfulDate", "hasPii", "hasUnreadPictures"), "BOOLEAN"),
    **dict.fromkeys(("isNearDuplicate", "isRot"), "BOOLEAN"),
    **dict.fromkeys(("owner", "baseParentID", "piiStatus", "piiReason"), "VARCHAR"),
    **dict.fromkeys(("textStatus", "textReason", "subfilesStatus", "subfilesReason"), "VARCHAR"),
    "badContentReason": "VARCHAR",
    **dict.fromkeys(("group", "mode", "DREROOTPARENTREFERENCE"), "VARCHAR"),
    **dict.fromkeys(("redactionCounts", "redactionNotes"), "VARCHAR"),
    **dict.fromkeys(("piiKinds", "acl", "inheritedAcl"), "VARCHAR[]"),
}
# Hard links share an inode number and a ctime. Files on different devices may share the inode
# number only.
_FILE_KEY = """CASE WHEN stored._inode <> 0 THEN hash(stored._inode, stored._ctime, stored._mtime)
    ELSE hash(stored._serial) END"""


def read_sql_resource(name: str) -> str:
    return (package_files("reshelve.query") / "sql" / f"{name}.sql").read_text("utf-8")


def _find_baseline_runs(store: Store, run: RunRecord | None, since: str | None) -> list[RunRecord]:
    """Return at most one run: `since`, or the last complete, non-dry run of the job before
    `run`.
    """
    if since or run is None:
        return [run_records.find_run(store, since)] if since else []
    earlier_runs = (
        record
        for record in run_records.list_runs(store)
        if record.job_key == run.job_key and record.run_id < run.run_id
    )
    return [
        record for record in earlier_runs if record.status == "complete" and not record.dry_run
    ][-1:]


def quote_sql(text: str, quote: str = "'") -> str:
    return quote + text.replace(quote, quote * 2) + quote


def build_runs_frame(runs: Iterable[RunRecord]) -> pl.DataFrame:
    rows = [
        (
            *(run.run_id, run.job, run.status, run.dry_run, datetime.fromisoformat(run.started)),
            datetime.fromisoformat(run.finished) if run.finished else None,
            *(sum_item_counts(run.found), run.found.get("files", 0), run.found.get("bytes", 0)),
            *(sum_item_counts(run.outcomes.get(outcome, {})) for outcome in OUTCOMES),
            *(run.left_out, ", ".join(map(_strip_trailing_slash, run.source))),
            *(run.output and _strip_trailing_slash(run.output), run.message, run.reason_code),
        )
        for run in runs
    ]
    return pl.DataFrame(rows, _RUNS_SCHEMA, orient="row")


def _strip_trailing_slash(directory: str) -> str:
    return directory.removesuffix("/") or directory


class Views:
    """Creates views on demand, since creating one reads the footers of all its files."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        store: Store,
        run: RunRecord | None,
        since: str | None = None,
    ) -> None:
        self._connection, self._store = connection, store
        self._registered_count = 0
        selected_runs = [run] if run else []
        connection.execute(read_sql_resource("macros"))
        self.sql_builders: Mapping[str, Callable[[], str]] = {
            "runs": lambda: (
                f"FROM {self._register_frame(build_runs_frame(run_records.list_runs(store)))}"
            ),
            "this_run": lambda: f"FROM {self._register_frame(build_runs_frame(selected_runs))}",
            "steps": self._build_steps_sql,
            "latest": lambda: self._build_documents_sql(selected_runs),
            "inventory": lambda: self._build_inventory_sql(selected_runs),
            "files": lambda: (
                f"FROM ({self._build_inventory_sql(selected_runs)}) "
                "WHERE kind IN ('file', 'version')"
            ),
            "earlier_inventory": lambda: self._build_inventory_sql(
                _find_baseline_runs(store, run, since)
            ),
            "documents": lambda: self._build_documents_sql(run_records.list_runs(store)),
            "delivered": self._build_delivered_sql,
            "run_changes": self._build_changes_sql,
            "left_out": self._build_left_out_sql,
        }

    def create(self, name: str) -> None:
        self._connection.execute(f"CREATE VIEW {name} AS {self.sql_builders[name]()}")

    def _register_frame(self, frame: pl.DataFrame) -> str:
        self._registered_count += 1
        name = f"_part_{self._registered_count}"
        self._connection.register(name, frame.to_arrow())
        return name

    def _build_scan_sql(self, paths: Iterable[Path], schema: Mapping[str, pl.DataType]) -> str:
        """Return a SQL table expression that reads `paths`, or an empty table with `schema`."""
        paths = list(dict.fromkeys(paths))
        if not paths:
            return self._register_frame(pl.DataFrame(schema={**schema, "filename": _TEXT}))
        path_list = ", ".join(quote_sql(glob.escape(os.fspath(path))) for path in paths)
        options = "union_by_name = true, filename = true, hive_partitioning = false"
        scan = f"read_parquet([{path_list}], {options})"
        # Files of format 1 have no reason_code.
        if "reason_code" in schema and not any(
            "reason_code" in atomic_files.read_schema(path) for path in reversed(paths)
        ):
            return f"(SELECT *, NULL::VARCHAR AS reason_code FROM {scan})"
        return scan

    def _render_template(
        self,
        name: str,
        parts: Sequence[tuple[Any, ...]],
        columns: Mapping[str, Any],
        **substitutions: str,
    ) -> str:
        """Render the SQL template `name`, with `parts` registered as a table of file attributes."""
        frame = pl.DataFrame(
            [(os.fspath(part[0]), *part[1:]) for part in parts],
            {"file": _TEXT, **columns},
            orient="row",
        )
        return Template(read_sql_resource(name)).substitute(
            parts=self._register_frame(frame), **substitutions
        )

    def _build_steps_sql(self) -> str:
        rows = [
            (run.run_id, position, step, seconds)
            for run in run_records.list_runs(self._store)
            for position, (step, seconds) in enumerate(run.seconds.items(), 1)
        ]
        schema = {"run_id": _TEXT, "place": pl.Int64(), "step": _TEXT, "seconds": pl.Float64()}
        return f"FROM {self._register_frame(pl.DataFrame(rows, schema, orient='row'))}"

    def _build_inventory_sql(self, runs: Sequence[RunRecord]) -> str:
        stored_columns = {
            atomic_files.parse_column_name(name): "stored." + quote_sql(name, '"')
            for run in runs
            for name in run.fields
        }
        typed_columns = (
            f", TRY_CAST({stored_columns.get(name, 'NULL')} AS {sql_type}) "
            f"AS {quote_sql(name, chr(34))}"
            for name, sql_type in _INVENTORY_FIELDS.items()
        )
        key_columns = f", {_FILE_KEY} AS file_key, xor(part.layer, stored._serial) AS row_key"
        documents_sql = self._build_documents_sql(runs, "".join([*typed_columns, key_columns]))
        return Template(read_sql_resource("inventory")).substitute(documents=documents_sql)

    def _build_documents_sql(self, runs: Sequence[RunRecord], extra_columns: str = "") -> str:
        store = self._store
        time_dependent_fields = list({name: None for run in runs for name in run.clock})
        layer_paths: dict[str, list[Path]] = {}
        parts, progress_paths = [], []
        for run_index, run in enumerate(runs):
            run_progress_paths = (
                atomic_files.list_parts(store.get_run_directory(run.run_id), "progress")
                if run.provisional
                else []
            )
            progress_paths += run_progress_paths
            run_attributes = (
                run.run_id,
                run.job,
                *(run.clock.get(name) for name in time_dependent_fields),
                run_index,
            )
            parts += [(path, *run_attributes, 0, False) for path in run_progress_paths]
            for layer in run.layers:
                if layer not in layer_paths:
                    layer_paths[layer] = atomic_files.list_parts(store.get_layer_directory(layer))
                    if not layer_paths[layer]:
                        raise FileNotFoundError(
                            2, "Missing from the history", store.get_layer_directory(layer)
                        )
                layer_attributes = (
                    *run_attributes,
                    int(hash_key(layer)[:15], 16),
                    not layer.startswith(run.run_id),
                )
                parts += [(path, *layer_attributes) for path in layer_paths[layer]]
        paths = [path for layer in layer_paths.values() for path in layer]
        text_columns = dict.fromkeys(
            ("run_id", "job", *(f"clock_{index}" for index in range(len(time_dependent_fields)))),
            _TEXT,
        )
        serial_schema = {snapshots.SERIAL: pl.Int64()}
        return self._render_template(
            "documents",
            parts,
            {**text_columns, "run": pl.Int32(), "layer": pl.Int64(), "inherited": pl.Boolean()},
            rows=self._build_scan_sql(
                (part_path for part_path in paths if part_path.name.startswith("rows")),
                {**RECORDED, **serial_schema},
            ),
            drops=self._build_scan_sql(
                (part_path for part_path in paths if part_path.name.startswith("drops")),
                serial_schema,
            ),
            progress=self._build_scan_sql(progress_paths, PUBLIC),
            has_progress=str(bool(progress_paths)),
            more=extra_columns,
            fields=_build_field_entries(
                sorted({name for run in runs for name in run.fields}), time_dependent_fields
            ),
        )

    def _build_delivered_sql(self) -> str:
        parts = [
            (
                path,
                job.name,
                _strip_trailing_slash(job.output),
                job.key,
                position,
                job.connectors["output"].get("consumed", False),
            )
            for job in self._store.list_jobs()
            if job.output
            for position, path in enumerate(Ledger(self._store, job.key).list_paths())
        ]
        columns = {
            **dict.fromkeys(("job", "output", "job_key"), _TEXT),
            "position": pl.Int64,
            "consumed": pl.Boolean,
        }
        return self._render_template(
            "delivered",
            parts,
            columns,
            entries=self._build_scan_sql((part[0] for part in parts), ENTRY_SCHEMA),
        )

    def _build_left_out_sql(self) -> str:
        paths = (
            path
            for job_directory in self._store.directory.glob("jobs/*")
            for path in atomic_files.TableFile(job_directory / "left_out").list_paths()
        )
        schema = {
            "run_id": _TEXT,
            "job": _TEXT,
            **{name: PUBLIC[name] for name in EXCLUDED_COLUMNS},
        }
        return f"SELECT {', '.join(schema)} FROM {self._build_scan_sql(paths, schema)}"

    def _build_changes_sql(self) -> str:
        parts = [
            (path, run.run_id, run.job)
            for run in run_records.list_runs(self._store)
            if run.changes
            for path in atomic_files.list_parts(
                self._store.get_run_directory(run.run_id), "changes"
            )
        ]
        columns = dict.fromkeys(("run_id", "job"), _TEXT)
        return self._render_template(
            "run_changes",
            parts,
            columns,
            changes=self._build_scan_sql((part[0] for part in parts), CHANGE),
        )


def _build_field_entries(stored_names: Sequence[str], time_dependent_fields: Sequence[str]) -> str:
    """Return SQL for the entries of the `fields` map, from the columns `stored_names`."""
    values = defaultdict(list)
    for name in stored_names:
        column, shape = f"stored.{quote_sql(name, chr(34))}", name.rpartition("#")[2][0]
        template = {"p": "{}::VARCHAR", "j": "to_json({})::VARCHAR", "t": _ISO_TIME}[shape.lower()]
        if shape.isupper():
            value = f"list_transform({column}, lambda item: {template.format('item')})"
        else:
            scalar = template.format(column)
            if name in time_dependent_fields:
                scalar = f"coalesce(part.clock_{time_dependent_fields.index(name)}, {scalar})"
            value = f"CASE WHEN {column} IS NOT NULL THEN [{scalar}] END"
        values[atomic_files.parse_column_name(name).removeprefix("field.")].append(value)
    return ", ".join(
        f"{{key: {quote_sql(field_name)}, value: coalesce({', '.join(expressions)})}}"
        for field_name, expressions in values.items()
    )
