"""Spills the columns of large tables to disk.

Columns are written in Arrow's memory layout on background threads and memory-mapped on load.
"""

import gc
import itertools
import os
import re
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

BATCH_ROWS = 1_200_000
#: A null cell uses as much memory as a value, so wide tables have shorter batches.
_MAX_BATCH_CELLS, _MIN_BATCH_ROWS = 75_000_000, 1_000
#: Writes are queued, since many columns are garbage collected before their write starts.
_MAX_PENDING_WRITES = 48
_SPARSE_RATIO = 8


#: Closed stores that wrote files and are still referenced.
_closed_stores: weakref.WeakSet[SpillStore] = weakref.WeakSet()


@dataclass(eq=False)
class SpillStore:
    """Spill files for large tables. If `directory` is None, all columns stay in memory."""

    directory: Path | None = None
    batch_rows: int = BATCH_ROWS
    _file_counter: Iterator[int] = field(default_factory=itertools.count)
    _executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2))
    _pending_writes: deque[Future[None]] = field(default_factory=deque)

    def spill_columns(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Return `columns` with each in-memory series replaced by a spilled or compact column."""
        return {name: self._spill_column(column) for name, column in columns.items()}

    def _spill_column(self, column: Column) -> Column:
        if self.directory is None or not isinstance(column, pl.Series) or column.dtype.is_object():
            return column
        if column.null_count() == len(column):
            return NullColumn(column.dtype, len(column))
        if column.count() * _SPARSE_RATIO < len(column):
            return _SparseColumn(self._spill_column(column.drop_nulls()), column.is_not_null())
        spilled_column = _SpilledColumn(
            column, self.directory / f"{next(self._file_counter)}.arrow"
        )
        self._pending_writes.append(
            self._executor.submit(_write_column, weakref.ref(spilled_column))
        )
        if len(self._pending_writes) > _MAX_PENDING_WRITES:
            self._pending_writes.popleft().result()
        return spilled_column

    def close(self) -> None:
        """Wait for pending writes, and accept no further ones."""
        self._executor.shutdown()
        if self._pending_writes:
            self._pending_writes.clear()
            _closed_stores.add(self)

    def get_row_limits(self, column_count: int) -> tuple[int, int]:
        """Return the maximum rows in memory and per batch, for `column_count` columns."""
        max_rows = min(
            self.batch_rows, max(_MAX_BATCH_CELLS // max(column_count, 1), _MIN_BATCH_ROWS)
        )
        # Several operations on a larger table each hold a batch in memory at the same time.
        return max_rows, min(max_rows, max(max_rows // 2, _MIN_BATCH_ROWS))


class _SpilledColumn:
    def __init__(self, column: pl.Series, path: Path) -> None:
        self.path, self.dtype = path, column.dtype
        self._pending_column: pl.Series | None = column
        weakref.finalize(self, _remove_file, path)

    def write(self) -> None:
        assert self._pending_column is not None
        frame = self._pending_column.to_frame().rechunk()
        with self.path.open("wb") as file:
            try:
                frame.write_ipc(file, record_batch_size=frame.height)
            except OSError as error:
                # Polars omits `errno`, which is needed to distinguish a full disk from other
                # errors.
                if code := re.search(r"os error (\d+)", str(error)):
                    raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
                raise
        self._pending_column = None

    def load(self) -> pl.Series:
        import pyarrow

        if (column := self._pending_column) is not None:
            return column.clone()
        try:
            with pyarrow.memory_map(os.fspath(self.path)) as file:
                return pl.DataFrame(pyarrow.ipc.open_file(file).read_all()).to_series()
        except pyarrow.ArrowNotImplementedError:
            # A type that only Polars has, such as Int128.
            with self.path.open("rb") as file:
                return pl.read_ipc(file).to_series()


def release_memory_maps() -> None:
    """Collect garbage, since a deleted file occupies disk space until it is unmapped."""
    if _closed_stores:
        _closed_stores.clear()
        gc.collect()


def _write_column(reference: weakref.ref[_SpilledColumn]) -> None:
    if (column := reference()) is not None:
        column.write()


def _remove_file(path: Path) -> None:
    # Windows cannot delete a memory-mapped file. It is deleted later, with its directory.
    with suppress(OSError):
        path.unlink()


@dataclass
class NullColumn:
    """An all-null column that uses no storage."""

    dtype: pl.DataType
    length: int

    def load(self) -> pl.Series:
        return pl.Series(dtype=self.dtype).clear(self.length)


@dataclass
class FilteredColumn:
    """A lazy view of the rows of `source` where `mask` is true, which avoids rewriting it."""

    source: Column
    mask: pl.Series

    @property
    def dtype(self) -> pl.DataType:
        return self.source.dtype

    def load(self) -> pl.Series:
        return _load_column(self.source).filter(self.mask)


@dataclass
class _SparseColumn:
    """A column that has `values` where `mask` is true, and null elsewhere."""

    values: Column
    mask: pl.Series

    @property
    def dtype(self) -> pl.DataType:
        return self.values.dtype

    def load(self) -> pl.Series:
        value_rows = self.mask.arg_true()
        indices = value_rows.clear(len(self.mask)).scatter(value_rows, value_rows.arg_sort())
        return _load_column(self.values).gather(indices)


Column = pl.Series | _SpilledColumn | NullColumn | FilteredColumn | _SparseColumn


def _load_column(column: Column) -> pl.Series:
    return column if isinstance(column, pl.Series) else column.load()


def to_column_dict(frame: pl.DataFrame) -> dict[str, Column]:
    return {column.name: column for column in frame}


def load_frame(batch: Mapping[str, Column], names: Iterable[str]) -> pl.DataFrame:
    """Return the columns `names` of `batch` as a frame."""
    return pl.DataFrame({name: _load_column(batch[name]) for name in names})
