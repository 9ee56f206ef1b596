"""Fetches a query's rows into a `Table`, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import cast

import polars as pl

from reshelve.databases import blob_store
from reshelve.databases.database import ResultSchema
from reshelve.databases.session import DatabaseError, ParameterValues, Rows, Session
from reshelve.errors import ErrorCode, Refused
from reshelve.paths.media_types import get_media_type
from reshelve.runtime.context import ERROR, Context
from reshelve.schema import (
    CTIME,
    FILE,
    build_failure,
)
from reshelve.storage import Storage
from reshelve.table import Table
from reshelve.table.fields import cast_to_text

#: Identifies the parameter set that a row belongs to.
KEY = "_key"
#: The SHA-256 and the size in bytes of a row's content.
HASH, SIZE = "_hash", "_size"
_ATTEMPT = "_attempt"
_FETCH_SIZE_ROWS, _BLOB_FETCH_SIZE_ROWS, _MAX_PENDING_FRAMES = 2_000, 4, 500


@dataclass
class QueryExecutor:
    """Executes the query of `session` and records the error of each rejected parameter set."""

    session: Session
    result_schema: ResultSchema
    context: Context
    #: Parameter values that the database is known to accept.
    sample: ParameterValues = ()
    _errors: dict[int, str] = field(default_factory=dict)
    _attempt_ids: Iterator[int] = field(default_factory=count)
    #: The IDs of failed attempts, whose partial rows must be discarded.
    _failed_attempts: list[int] = field(default_factory=list)

    def fetch_batches(self, batches: Iterable[pl.DataFrame]) -> Table:
        """Return the rows, in database order, for `batches` of `KEY` and parameter values."""
        frames = (frame for batch in batches for frame in self._execute_batch(batch))
        rows = Table.of(self._merge_frames(frames), self.context.scratch)
        rows = rows.filter(~pl.col(_ATTEMPT).is_in(self._failed_attempts)).drop(_ATTEMPT)
        if (
            self.result_schema.content_column
            and not hasattr(self.context.storage, "blob_root")
            and self.context.spill_directory is not None
        ):
            storage = blob_store.BlobStorage(self.context.storage, self.context.spill_directory)
            self.context.storage = cast(Storage, storage)
        fields = (
            (name, column)
            for name, column in self.result_schema.columns.items()
            if name != self.result_schema.content_column
        )
        return rows.with_columns(
            *(column.build_typed_expression(rows, name) for name, column in fields)
        )

    def fetch_all(self) -> Table:
        """Return the rows of a query that has no parameters."""
        return self.fetch_batches([pl.DataFrame({KEY: [0]}, {KEY: pl.UInt32})])

    def build_empty_table(self) -> Table:
        return self.fetch_batches([])

    def get_errors(self) -> pl.DataFrame:
        """Return `ERROR` for each `KEY` whose parameter values the database rejected."""
        return pl.DataFrame(
            [*self._errors.items()], {KEY: pl.UInt32, ERROR: pl.String}, orient="row"
        ).with_columns(build_failure(ErrorCode.QUERY_FAILED, pl.col(ERROR)).alias(ERROR))

    def _merge_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Concatenate `frames` into larger ones, to reduce the per-frame overhead."""
        pending_frames = [self._build_frame([], pl.Series(KEY, [], pl.UInt32), 0)]
        for frame in frames:
            if len(pending_frames) == _MAX_PENDING_FRAMES:
                yield pl.concat(pending_frames, rechunk=True)
                pending_frames.clear()
            pending_frames.append(frame)
        yield pl.concat(pending_frames, rechunk=True)

    def _execute_batch(self, batch: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the rows for `batch`. On an error, bisect it to isolate the rejected values."""
        attempt = next(self._attempt_ids)
        fetch_size = (
            _BLOB_FETCH_SIZE_ROWS if self.result_schema.content_column else _FETCH_SIZE_ROWS
        )
        try:
            for rows in self.session.iter_row_batches(
                [row[1:] for row in batch.rows()], fetch_size
            ):
                yield self._build_frame(rows, batch[KEY], attempt)
            return
        except DatabaseError as error:
            reason = str(error)
        self._failed_attempts.append(attempt)
        self._recover_session(reason, batch)
        if batch.height == 1:
            self._errors[batch[KEY].item()] = f"database error: {reason}"
        else:
            for half in batch.iter_slices((batch.height + 1) // 2):
                yield from self._execute_batch(half)

    def _recover_session(self, reason: str, batch: pl.DataFrame) -> None:
        """Restart the transaction; raise `Refused` unless values in `batch` may be the cause."""
        try:
            self.session.begin_transaction()
            self.session.describe_columns(self.sample)
        except DatabaseError:
            raise Refused(
                f"the database stopped responding: {reason}; rerun the job when it is available"
            ) from None
        if batch.width == 1:
            raise Refused(f"query: database error: {reason}")

    def _build_frame(self, rows: Rows, keys: pl.Series, attempt: int) -> pl.DataFrame:
        result_schema = self.result_schema
        key_indexes, *values = (
            zip(*rows, strict=True) if rows else [()] * (len(result_schema.columns) + 1)
        )
        if len(values) != len(result_schema.columns):
            raise Refused("the result columns changed during the query; rerun the job")
        series = {
            KEY: keys.gather(pl.Series(key_indexes).cast(pl.UInt32)),
            _ATTEMPT: pl.repeat(attempt, len(rows), dtype=pl.Int64, eager=True),
        }
        for (name, column), column_values in zip(
            result_schema.columns.items(), values, strict=True
        ):
            if (
                column.undeclared
                and result_schema.name_column
                and not result_schema.content_column
                and bytes in map(type, column_values)
            ):
                raise Refused(f"query: {name} is binary; set content_column, or use hex()")
            series |= (
                self._store_blobs(column_values)
                if name == result_schema.content_column
                else {name: column.to_string_series(column_values)}
            )
        return pl.DataFrame(series)

    def _store_blobs(self, values: Sequence[object]) -> dict[str, pl.Series]:
        """Write `values` to the blob store and return their `HASH` and `SIZE` columns."""
        blobs = [
            value if value is None or isinstance(value, bytes) else str(value).encode()
            for value in values
        ]
        hashes = [
            None if value is None else blob_store.store_blob(value, self.context.spill_directory)
            for value in blobs
        ]
        return {
            HASH: pl.Series(hashes, dtype=pl.String),
            SIZE: pl.Series(
                [None if value is None else len(value) for value in blobs], dtype=pl.Int64
            ),
        }


def get_content_name(result_schema: ResultSchema, schema: pl.Schema) -> pl.Expr:
    """Return the file name of a row's content, from `id_field`; null if that is blank."""
    assert result_schema.name_column is not None
    text = cast_to_text(pl.col(result_schema.name_column), schema[result_schema.name_column])
    return pl.when(text.str.strip_chars() != "").then(text.str.replace_all("\0", "_"))


def build_content_columns(name: pl.Expr) -> dict[str, pl.Expr]:
    """Return document columns derived from `name`, `HASH` and `SIZE`; the hash replaces `CTIME`."""
    return {
        FILE: blob_store.BLOB_LOCATION_PREFIX + pl.col(HASH),
        CTIME: pl.col(HASH).str.head(15).str.to_integer(base=16),
        "size": pl.col(SIZE),
        "content_hash": pl.col(HASH),
        "name": name,
        "mime_type": get_media_type(name),
    }
