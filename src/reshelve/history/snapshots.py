"""Each run's rows, stored as a delta from the previous run.

A run is a list of layers. A layer adds rows, each with a serial number, and drops earlier rows by
serial number. A run in which nothing changed therefore stores nothing.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.history import atomic_files
from reshelve.history.run_records import RunRecord
from reshelve.history.store import Store
from reshelve.schema import METADATA, RECORDED, ROW, STAT_COLUMNS, TIME
from reshelve.table import Table
from reshelve.table.fields import cast_to_text
from reshelve.table.spill import SpillStore

SERIAL = "_serial"
#: Hashes of a row's ID and stat, and of the entire row. They are used only to prove rows equal: if
#: a Polars upgrade changes the hash function, all rows are stored and compared in full once.
IDENTITY_HASH, ROW_HASH = "_seen", "_digest"
_MAX_LAYERS = 32
# A document written by one run is `unchanged` in the runs that inherit its row.
_INHERITED_OUTCOME = pl.col("outcome").replace("written", "unchanged")
# Rows of format 1, and those of a plug-in source, can have a reason without a code.
_REASON_CODE = pl.when(pl.col("reason").is_not_null()).then(
    pl.col("reason_code").fill_null(ErrorCode.UNSPECIFIED.value)
)


def add_identity_hash(table: Table) -> Table:
    return table.update(
        lambda frame: _hash_rows(frame).to_frame(IDENTITY_HASH),
        ["id", "kind", METADATA, *STAT_COLUMNS],
    )


def _hash_rows(frame: pl.DataFrame) -> pl.Series:
    """Hash each row column by column, since `hash_rows` copies columns with misaligned chunks."""
    hashes = pl.zeros(frame.height, pl.UInt64, eager=True)
    for column in frame:
        if column.null_count() < frame.height:
            hashes += column.hash(zlib.crc32(column.name.encode())) * column.is_not_null()
    return hashes


def list_row_files(store: Store, layers: Sequence[str]) -> list[Path]:
    return [
        path
        for layer in layers
        for path in atomic_files.list_parts(store.get_layer_directory(layer), "rows")
    ]


def list_drop_files(store: Store, layers: Sequence[str]) -> list[Path]:
    return [
        path
        for layer in layers
        for path in atomic_files.list_parts(store.get_layer_directory(layer), "drops")
    ]


def iter_stored_frames(
    store: Store, record: RunRecord, columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Yield `columns` of the stored rows of `record`, without the rows that a layer drops."""
    drop_lists = [
        drop_frame.to_series()
        for drop_frame in atomic_files.read_frames(list_drop_files(store, record.layers))
    ]
    dropped_serials = pl.concat(drop_lists).implode() if drop_lists else None
    for layer in record.layers:
        paths, missing_columns = list_row_files(store, [layer]), []
        # Layers of format 1 have no reason_code.
        if (
            "reason_code" in columns
            and paths
            and "reason_code" not in atomic_files.read_schema(paths[0])
        ):
            missing_columns = ["reason_code"]
        for frame in atomic_files.read_frames(
            paths, [*{*columns, SERIAL}.difference(missing_columns)]
        ):
            frame = frame.with_columns(**dict.fromkeys(missing_columns, pl.lit(None, pl.String)))
            if dropped_serials is not None:
                frame = frame.filter(~pl.col(SERIAL).is_in(dropped_serials))
            if "outcome" in columns and not layer.startswith(record.run_id):
                frame = frame.with_columns(_INHERITED_OUTCOME)
            yield frame.select(columns)


def write_snapshot(
    store: Store,
    record: RunRecord,
    documents: Table,
    time_dependent_columns: set[str],
    head: RunRecord | None,
) -> RunRecord:
    """Store `documents` as a delta from `head`, and return `record` with its layers filled in."""
    fields = atomic_files.build_stored_field_names(documents.schema)
    documents = documents.select(
        {**{name: name for name in [*RECORDED, ROW, IDENTITY_HASH]}, **fields}
    )
    constants = _find_constant_fields(
        documents, [name for name, column in fields.items() if column in time_dependent_columns]
    )

    def compute_row_hashes(frame: pl.DataFrame) -> pl.DataFrame:
        stable_columns = {column.name: column for column in frame}
        stable_columns |= {name: frame[name].is_null() for name in constants}
        stable_columns["outcome"] = (
            frame["outcome"].to_frame().select(_INHERITED_OUTCOME).to_series()
        )
        return _hash_rows(pl.DataFrame(stable_columns)).to_frame(ROW_HASH)

    documents = documents.update(
        compute_row_hashes,
        [name for name in documents.schema if name not in (ROW, "id", *STAT_COLUMNS)],
    )
    layers: list[str] = []
    stored_row_count, dropped_serials = 0, None
    if head and head.fields == list(fields) and 0 < len(head.layers) < _MAX_LAYERS:
        changed_rows, removed_serials = _compute_delta(store, head, documents)
        if head.stored_rows + changed_rows.height < 1.5 * documents.height:
            layers, stored_row_count, documents, dropped_serials = (
                list(head.layers),
                head.stored_rows,
                changed_rows,
                removed_serials,
            )
    if not layers or documents.height or (dropped_serials and dropped_serials.height):
        layer = record.run_id + ("-plan" if record.provisional else "")
        serial = pl.col(ROW).cast(pl.Int64) + (len(layers) << 32)
        serial_rows = documents.with_columns(serial.alias(SERIAL)).drop(ROW)
        atomic_files.write_parts(
            store.get_layer_directory(layer), "rows", serial_rows.iter_frames()
        )
        if dropped_serials and dropped_serials.height:
            atomic_files.write_parts(
                store.get_layer_directory(layer), "drops", dropped_serials.iter_frames()
            )
        layers.append(layer)
    return replace(
        record,
        layers=layers,
        stored_rows=stored_row_count + documents.height,
        fields=list(fields),
        clock=constants,
    )


def _find_constant_fields(documents: Table, columns: Sequence[str]) -> dict[str, str]:
    """Return the time-dependent `columns` that have a single value, which the run record stores."""
    constants = {}
    for name in columns:
        if (dtype := documents.schema[name]) in (pl.String, TIME):
            samples = (
                frame.drop_nulls().unique().head(2) for frame in documents.iter_frames([name])
            )
            values = (
                pl.concat(samples).select(cast_to_text(pl.col(name), dtype).unique()).to_series()
            )
            if len(values) == 1:
                constants[name] = values.item()
    return constants


def _compute_delta(store: Store, head: RunRecord, documents: Table) -> tuple[Table, Table]:
    """Return the `documents` missing from `head`, and the serial numbers that only `head` has."""
    head_rows = Table.of(
        iter_stored_frames(store, head, [IDENTITY_HASH, ROW_HASH, SERIAL]), documents.scratch
    )
    joined_rows = documents.join(head_rows, [IDENTITY_HASH, ROW_HASH])
    is_unchanged = pl.col(SERIAL).is_not_null() & pl.col("outcome").ne_missing("written")
    removed_serials = head_rows.select([SERIAL]).anti_join(
        joined_rows.filter(is_unchanged, [SERIAL]), [SERIAL]
    )
    return joined_rows.filter(~is_unchanged, documents.schema), removed_serials


def load_rows(
    store: Store, record: RunRecord, columns: Sequence[str], scratch: SpillStore
) -> Table:
    """Return `columns` of the rows of `record`, updated from its progress files if unfinished."""
    if not record.layers:
        return Table.of([RECORDED.to_frame().select(columns)], scratch)
    table = Table.of(iter_stored_frames(store, record, columns), scratch)
    if record.provisional and (
        paths := atomic_files.list_parts(store.get_run_directory(record.run_id), "progress")
    ):
        progress = Table.of(atomic_files.read_frames(paths), scratch)
        table = table.update_from(
            progress.select(name for name in progress.schema if name in columns), ["id"]
        )
    return table


def _parse_literal(text: str, dtype: pl.DataType) -> pl.Expr:
    return pl.lit(datetime.fromisoformat(text) if dtype == TIME else text, dtype)


def load_documents(store: Store, record: RunRecord) -> pl.DataFrame:
    """Return the rows of `record` as one frame, with a typed column for each field."""
    table = load_rows(store, record, [*RECORDED, *record.fields], SpillStore())
    return (
        table.collect()
        .with_columns(
            pl.when(pl.col(name).is_not_null())
            .then(_parse_literal(value, table.schema[name]))
            .alias(name)
            for name, value in record.clock.items()
        )
        .with_columns(_REASON_CODE)
        .rename({name: atomic_files.parse_column_name(name) for name in record.fields})
    )
