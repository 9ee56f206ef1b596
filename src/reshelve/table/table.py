"""A table of any length in bounded memory.

Rows are stored in batches, and row-wise operations never move them. A single-batch table stays in
memory. A larger one spills each column of each batch to a file, so an operation reads only the
columns that it uses and writes only those that it sets. Tables are immutable and share columns, so
keeping a reference to an earlier table copies nothing.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import polars as pl

from reshelve.table import text_columns
from reshelve.table.spill import (
    Column,
    FilteredColumn,
    NullColumn,
    SpillStore,
    load_frame,
    to_column_dict,
)

_MAX_BATCH_INDEX_LENGTH = 100_000_000
#: Temporary columns. Callers must not use these names.
_BATCH, _ROW_INDEX, _PARTITION = "_table_batch", "_table_row_index", "_table_part"
_FLAG, _OLD_PREFIX = "_table_flag", "_table_old"


TableTransform = Callable[["Table"], "Table"]


def identity(table: Table) -> Table:
    return table


def get_referenced_columns(*expressions: pl.Expr) -> list[str]:
    """Return the names of the columns that `expressions` read, without duplicates."""
    return list(
        dict.fromkeys(
            name for expression in expressions for name in expression.meta.root_names() if name
        )
    )


class Table:
    def __init__(
        self, batches: Sequence[Mapping[str, Column]], heights: Sequence[int], scratch: SpillStore
    ) -> None:
        self._batches, self._heights, self.scratch = batches, heights, scratch
        self.height = sum(heights)
        self.schema = pl.Schema({name: column.dtype for name, column in batches[0].items()})

    @classmethod
    def of(cls, frames: Iterable[pl.DataFrame], scratch: SpillStore) -> Table:
        """Build a table from `frames`, one or more frames with the same schema."""
        batches: list[dict[str, Column]] = []
        heights, pending_frames, row_count = [], [], 0
        for frame in frames:
            pending_frames.append(frame)
            row_count += frame.height
            max_in_memory_rows, batch_rows = scratch.get_row_limits(frame.width)
            while row_count > (batch_rows if batches else max_in_memory_rows):
                combined_frame = pl.concat(pending_frames)
                batches.append(
                    scratch.spill_columns(to_column_dict(combined_frame.head(batch_rows)))
                )
                heights.append(batch_rows)
                pending_frames, row_count = (
                    [combined_frame.slice(batch_rows)],
                    row_count - batch_rows,
                )
        last_batch = to_column_dict(pl.concat(pending_frames))
        batches.append(scratch.spill_columns(last_batch) if batches else last_batch)
        return cls(batches, [*heights, row_count], scratch)

    def iter_frames(self, columns: Iterable[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield each batch as a frame with `columns` (default: all)."""
        names = list(self.schema if columns is None else dict.fromkeys(columns))
        for batch in self._batches:
            yield load_frame(batch, names)

    def collect(self, columns: Iterable[str] | None = None) -> pl.DataFrame:
        """Return `columns` of all rows as one frame. Use only on tables known to be small."""
        return pl.concat(self.iter_frames(columns))

    def select(self, columns: Iterable[str] | Mapping[str, str]) -> Table:
        """Return a table with only `columns`: a list of names, or `{new_name: old_name}`."""
        is_rename = isinstance(columns, Mapping) and not isinstance(columns, pl.Schema)
        names = dict(columns) if is_rename else {name: name for name in columns}  # type: ignore[arg-type]
        batches = [
            {new_name: batch[old_name] for new_name, old_name in names.items()}
            for batch in self._batches
        ]
        return Table(batches, self._heights, self.scratch)

    def hstack(self, other: Table) -> Table:
        """Add the columns of `other`, which must have the same rows and batches."""
        pairs = zip(self._batches, other._batches, strict=True)
        return Table([{**left, **right} for left, right in pairs], self._heights, self.scratch)

    def drop(self, *columns: str) -> Table:
        return self.select(name for name in self.schema if name not in columns)

    def update(
        self, function: Callable[[pl.DataFrame], pl.DataFrame], columns: Iterable[str]
    ) -> Table:
        """Add or replace the columns that the row-wise `function` computes from `columns`."""
        batch_results = (
            map(function, text_columns.slice_by_text_size(frame))
            for frame in self.iter_frames(columns)
        )
        return self._add_columns(
            pl.concat(frames, how="vertical_relaxed") for frames in batch_results
        )

    def map_batches(self, transform: TableTransform) -> Table:
        """Apply the row-wise `transform` to each batch, spilling only its final result."""
        if len(self._batches) == 1:
            return transform(self)
        batches = (transform(batch)._batches[0] for batch in self._iter_batch_tables())
        return Table(list(map(self.scratch.spill_columns, batches)), self._heights, self.scratch)

    def _iter_batch_tables(self) -> Iterator[Table]:
        for batch, height in zip(self._batches, self._heights, strict=True):
            yield Table([batch], [height], self.scratch)

    def with_columns(self, /, *expressions: pl.Expr, **named: pl.Expr) -> Table:
        all_expressions = [
            *expressions,
            *(expression.alias(name) for name, expression in named.items()),
        ]
        names = [expression.meta.output_name() for expression in all_expressions]
        # An aliased column is shared, not copied.
        aliases = {
            name: get_referenced_columns(expression)[0]
            for name, expression in zip(names, all_expressions, strict=True)
            if expression.meta.undo_aliases().meta.is_column()
        }
        computed_columns = {
            name: expression
            for name, expression in zip(names, all_expressions, strict=True)
            if name not in aliases
        }
        result = self
        if computed_columns:
            input_columns = (
                get_referenced_columns(*computed_columns.values()) or list(self.schema)[:1]
            )
            result = self.update(
                lambda frame: frame.with_columns(computed_columns.values())[list(computed_columns)],
                input_columns,
            )
        batches = [
            old_batch
            | {
                name: old_batch[aliases[name]] if name in aliases else new_batch[name]
                for name in names
            }
            for old_batch, new_batch in zip(map(dict, self._batches), result._batches, strict=True)
        ]
        return Table(batches, self._heights, self.scratch)

    def with_nulls(self, columns: Mapping[str, pl.DataType]) -> Table:
        """Add each missing one of `columns` as nulls. Columns of the same type share memory."""
        missing_columns = {
            name: dtype for name, dtype in columns.items() if name not in self.schema
        }
        null_columns = {dtype: f"_null_{dtype}" for dtype in missing_columns.values()}
        padded_table = self.with_columns(
            *(pl.lit(None, column_dtype).alias(name) for column_dtype, name in null_columns.items())
        )
        return padded_table.select(
            {column_name: column_name for column_name in self.schema}
            | {
                column_name: null_columns[column_dtype]
                for column_name, column_dtype in missing_columns.items()
            }
        )

    def with_row_index(self, name: str) -> Table:
        """Add the zero-based row index as the column `name`."""
        bounds = itertools.pairwise([0, *itertools.accumulate(self._heights)])
        ranges = (pl.int_range(start, end, dtype=pl.UInt32, eager=True) for start, end in bounds)
        return self._add_columns(indices.to_frame(name) for indices in ranges)

    def _add_columns(self, frames: Iterable[pl.DataFrame]) -> Table:
        """Add the columns of each of `frames` to the corresponding batch."""
        store_columns = dict if len(self._batches) == 1 else self.scratch.spill_columns
        batches = []
        for batch, height, frame in zip(self._batches, self._heights, frames, strict=True):
            if frame.width and frame.height != height:
                raise ValueError(f"batch row count changed from {height} to {frame.height}")
            batches.append({**batch, **store_columns(to_column_dict(frame))})
        return Table(batches, self._heights, self.scratch)

    def count(self, condition: pl.Expr) -> int:
        """Return the number of rows for which `condition` is true."""
        return self.compute_sum(condition.cast(pl.Int64))

    def compute_sum(self, expression: pl.Expr) -> int:
        """Return the sum of `expression` over all rows."""
        frames = self.iter_frames(get_referenced_columns(expression) or list(self.schema)[:1])
        return sum(frame.with_columns(_n=expression).get_column("_n").sum() for frame in frames)  # type: ignore[misc]

    def filter(self, condition: pl.Expr, columns: Iterable[str] | None = None) -> Table:
        """Return `columns` (default: all) of the rows for which `condition` is true."""
        selected_table = self if columns is None else self.select(columns)
        flagged_table = (
            batch_table.with_columns(_keep=condition.fill_null(False))
            for batch_table in self._iter_batch_tables()
        )
        masks = [batch_table.collect(["_keep"]).to_series() for batch_table in flagged_table]
        if all(mask.all() for mask in masks):
            return selected_table
        heights = [int(mask.sum()) for mask in masks]
        if sum(heights) > max(
            self.height // 2, self.scratch.get_row_limits(len(selected_table.schema))[0]
        ):
            filtered_batches = [
                {name: FilteredColumn(column, mask) for name, column in batch.items()}
                for batch, mask, height in zip(selected_table._batches, masks, heights, strict=True)
                if height
            ]
            return Table(filtered_batches, list(filter(None, heights)), self.scratch)
        filtered_frames = (
            load_frame(batch, selected_table.schema).filter(mask)
            for batch, mask in zip(selected_table._batches, masks, strict=True)
            if mask.any()
        )
        return Table.of(
            itertools.chain([selected_table.schema.to_frame()], filtered_frames), self.scratch
        )

    def append(self, other: Table | pl.DataFrame) -> Table:
        """Append the rows of `other`. A column that one side lacks is null in that side's rows."""
        if not other.height and set(other.schema) <= set(self.schema):
            return self
        empty_frame = pl.Schema({**other.schema, **self.schema}).to_frame()
        other_frames = other.iter_frames() if isinstance(other, Table) else [other]
        # All batches but the last are reused, unless a column's type must be widened.
        widened_schema = pl.concat(
            [empty_frame, other.schema.to_frame()], how="diagonal_relaxed"
        ).schema
        reused_count = len(self._batches) - 1 if widened_schema == empty_frame.schema else 0
        remaining_frames = (
            load_frame(batch, self.schema) for batch in self._batches[reused_count:]
        )
        aligned_frames = (
            pl.concat([empty_frame, batch_frame], how="diagonal_relaxed")
            for batch_frame in itertools.chain(remaining_frames, other_frames)
        )
        tail = Table.of(aligned_frames, self.scratch)
        if not reused_count:
            return tail
        head_batches = [
            {
                name: batch.get(name, NullColumn(dtype, height))
                for name, dtype in widened_schema.items()
            }
            for batch, height in zip(self._batches[:reused_count], self._heights, strict=False)
        ]
        tail_batches = map(self.scratch.spill_columns, tail._batches)
        return Table(
            [*head_batches, *tail_batches],
            [*self._heights[:reused_count], *tail._heights],
            self.scratch,
        )

    def iter_partitions(
        self, by: Sequence[str], *others: Table
    ) -> Iterator[tuple[pl.DataFrame, ...]]:
        """Yield hash partitions of this table and `others`; rows equal in `by` share one."""
        tables = (self, *others)
        max_height = max(table.height for table in tables)
        max_in_memory_rows, batch_rows = self.scratch.get_row_limits(
            max(len(table.schema) for table in tables)
        )
        partition_count = math.ceil(max_height / batch_rows)
        if max_height <= max_in_memory_rows:
            yield tuple(table.collect() for table in tables)
            return
        partition_index = pl.struct(by).hash() % partition_count
        partitions = [
            _partition_rows(table._iter_batch_tables(), partition_index, partition_count)
            for table in tables
        ]
        yield from zip(*partitions, strict=True)

    def filter_duplicate_keys(self, key: pl.Expr) -> Table:
        """Return the rows whose `key` is duplicated, and possibly some false positives.

        Only hashes are compared, which is much faster than partitioning by `key`.
        """
        if len(self._batches) == 1:
            return self
        hashes = self.with_columns(key.hash().alias(_FLAG)).collect([_FLAG]).to_series()
        bounds = itertools.pairwise([0, *itertools.accumulate(self._heights)])
        is_duplicated = hashes.is_duplicated().to_frame(_FLAG)
        return self._add_columns(is_duplicated[start:end] for start, end in bounds).filter(
            pl.col(_FLAG), self.schema
        )

    def across(
        self, by: Sequence[str], decide: Callable[..., pl.DataFrame], *others: Table
    ) -> Table:
        """Call `decide` on each partition from `iter_partitions`, and concatenate the results."""
        return Table.of(itertools.starmap(decide, self.iter_partitions(by, *others)), self.scratch)

    def join(
        self, other: Table | pl.DataFrame, on: Sequence[str], transform: TableTransform = identity
    ) -> Table:
        """Left-join `other` by the columns `on`, then apply `transform` as `map_batches` does.

        Row order and count are preserved: if a key repeats in `other`, its last row is used.
        """
        joined_columns = self._iter_joined_columns(other, on)
        return self.map_batches(lambda batch: transform(batch._add_columns([next(joined_columns)])))

    def _iter_joined_columns(
        self, other: Table | pl.DataFrame, on: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        """Yield, for each batch, the non-key columns of `other` aligned with its rows."""
        value_columns = [name for name in other.schema if name not in on]

        def join_values(keys: pl.DataFrame, values: pl.DataFrame) -> pl.DataFrame:
            if values.is_empty():
                return keys.with_columns(
                    pl.lit(None, other.schema[column_name]).alias(column_name)
                    for column_name in value_columns
                )
            joined_frame = keys.join(values, on=on, how="left", maintain_order="left")
            if joined_frame.height == keys.height:
                return joined_frame
            return join_values(keys, values.unique(on, keep="last"))

        if isinstance(other, pl.DataFrame) or other.height <= self.scratch.batch_rows:
            other_frame = other if isinstance(other, pl.DataFrame) else other.collect()
            return (
                join_values(keys, other_frame).select(value_columns)
                for keys in self.iter_frames(on)
            )
        if (batch_index := self._build_batch_index(on)) is not None:
            batch_number = pl.lit(batch_index).gather(
                pl.col(on[0]).clip(upper_bound=len(batch_index) - 1)
            )
            partitions = _partition_rows(
                other._iter_batch_tables(), batch_number, len(self._batches)
            )
            pairs = zip(self.iter_frames(on), partitions, strict=True)
            return (join_values(keys, values).select(value_columns) for keys, values in pairs)
        batch_counter = itertools.count()
        indexed_keys = self.select(on).update(
            lambda keys: keys.with_row_index(_ROW_INDEX).select(
                _ROW_INDEX, pl.lit(next(batch_counter)).alias(_BATCH)
            ),
            on,
        )
        joined_frames = (
            join_values(keys, values).drop(on)
            for keys, values in indexed_keys.iter_partitions(on, other)
        )
        tables = (
            Table([to_column_dict(frame)], [frame.height], self.scratch) for frame in joined_frames
        )
        batches = _partition_rows(tables, pl.col(_BATCH), len(self._batches))
        return (frame.sort(_ROW_INDEX).select(value_columns) for frame in batches)

    def _build_batch_index(self, on: Sequence[str]) -> pl.Series | None:
        """Return the batch number for each key, or None unless `on` is one unique UInt32 column."""
        if len(on) > 1 or self.schema[on[0]] != pl.UInt32:
            return None
        keys = self.collect(on).to_series()
        size = int(keys.to_frame().max().item() or 0) + 2
        if keys.has_nulls() or size > _MAX_BATCH_INDEX_LENGTH:
            return None
        batch_numbers = (
            pl.repeat(number, height, dtype=pl.UInt32, eager=True)
            for number, height in enumerate(self._heights)
        )
        batch_index = pl.Series(dtype=pl.UInt32).clear(size).scatter(keys, pl.concat(batch_numbers))
        return batch_index if batch_index.count() == self.height else None

    def update_from(self, other: Table | pl.DataFrame, on: Sequence[str]) -> Table:
        """Like `join`, but keep the current value where `other` has a null or no matching row."""
        shared_columns = [name for name in other.schema if name in self.schema and name not in on]
        old_columns = {_OLD_PREFIX + name: name for name in shared_columns}
        merged_columns = [pl.coalesce(name, old_name) for old_name, name in old_columns.items()]
        return self.hstack(self.select(old_columns)).join(
            other, on, lambda batch: batch.with_columns(*merged_columns).drop(*old_columns)
        )

    def with_membership_flag(
        self, name: str, other: Table | pl.DataFrame, on: Sequence[str]
    ) -> Table:
        """Add the Boolean column `name`: whether the row's key `on` occurs in `other`."""
        # For long strings, a join is faster than `is_in`.
        max_lookup_rows = self.scratch.batch_rows // (1 if self.schema[on[0]].is_numeric() else 100)
        if len(on) == 1 and other.height <= max_lookup_rows:
            other_frame = other if isinstance(other, pl.DataFrame) else other.collect(on)
            is_member = pl.col(on[0]).is_in(other_frame[on[0]].implode())
            return self.with_columns(is_member.fill_null(False).alias(name))
        keys = other.select(on).with_columns(pl.lit(True).alias(name))
        return self.join(keys, on, lambda batch: batch.with_columns(pl.col(name).is_not_null()))

    def anti_join(self, other: Table | pl.DataFrame, on: Sequence[str]) -> Table:
        """Return the rows whose key `on` does not occur in `other`."""
        if not other.height or not self.height:
            return self
        return self.with_membership_flag(_FLAG, other, on).filter(~pl.col(_FLAG), self.schema)


def _partition_rows(
    batches: Iterable[Table], partition_index: pl.Expr, partition_count: int
) -> Iterator[pl.DataFrame]:
    """Yield the rows of each `partition_index`. A batch already sorted by it is not copied."""
    chunks = defaultdict(list)
    empty_frame = pl.DataFrame()
    for table in batches:
        empty_frame, (batch,) = table.schema.to_frame(), table._batches
        indices = (
            table.collect(get_referenced_columns(partition_index))
            .select(partition_index)
            .to_series()
        )
        if indices.is_sorted():
            batch, start = table.scratch.spill_columns(batch), 0
            for length, index in indices.rle().struct.unnest().rows():
                chunks[index].append((batch, start, length))
                start += length
            continue
        frame = table.collect().with_columns(indices.alias(_PARTITION))
        partitions = frame.partition_by(_PARTITION, as_dict=True, include_key=False)
        for (index,), chunk in partitions.items():
            chunks[index].append(
                (table.scratch.spill_columns(to_column_dict(chunk)), 0, chunk.height)
            )
    for index in range(partition_count):
        slices = chunks.pop(index, [])
        yield pl.concat(
            [
                empty_frame,
                *(
                    load_frame(batch_index, batch_index).slice(start, length)
                    for batch_index, start, length in slices
                ),
            ]
        )
