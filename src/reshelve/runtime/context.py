"""The context that the engine passes to stages and sources."""

import itertools
import logging
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

import polars as pl

from reshelve.console.progress import Progress
from reshelve.errors import ErrorCode, Failure
from reshelve.execution.pool import WorkerPool
from reshelve.logs.sanitizer import keep_literals
from reshelve.runtime.protocols import LedgerView, MappingSpec, ResultCache
from reshelve.schema import (
    CTIME,
    FAILURE,
    FILE,
    MTIME,
    ROW,
    STAT_COLUMNS,
    build_failure_series,
    get_code,
)
from reshelve.storage import Storage
from reshelve.storage.local import LocalStorage
from reshelve.table import Table
from reshelve.table.spill import BATCH_ROWS, SpillStore
from reshelve.tasks import read_content

logger = logging.getLogger(__name__)

#: The `FAILURE` with which a stage could not process a document. The engine fails the document.
ERROR = "_error"


@dataclass(frozen=True)
class BatchLimits:
    """Batch and task size limits. No result depends on them."""

    batch_rows: int = BATCH_ROWS
    crawl_entries: int = 20_000
    task_files: int = 1_000
    task_bytes: int = 64_000_000
    #: Work of at most this many tasks runs without starting workers.
    max_in_process_tasks: int = 2
    #: The minimum interval between commits of written files.
    commit_seconds: float = 1.0

    def get_row_weight(self) -> pl.Expr:
        """Return each row's weight, as a fraction of one task."""
        return 1 / self.task_files + pl.col("size").fill_null(0) / self.task_bytes


@dataclass(frozen=True)
class Reader:
    """A per-document operation. `read` runs on workers, so it must be importable there."""

    #: The cache key for successful results. It must change whenever the results would.
    key: str
    gives: Mapping[str, pl.DataType]
    read: read_content.ReadFunction
    #: Additional columns, whose values are passed to `read` and are part of the cache key.
    inputs: Sequence[str] = ()
    #: `read` cannot crash its process, so small workloads need no worker.
    run_in_process: bool = False
    #: The duration of one `read`, as a multiple of a plain file read.
    relative_cost: int = 1
    #: Converts all return values of `read` in one task to results, for vectorized work.
    postprocess: read_content.PostprocessFunction | None = None


CONTENT_HASH = Reader(
    "sha256", {"content_hash": pl.String()}, read_content.read_content_hash, run_in_process=True
)
#: The columns that `Context.read_documents` requires.
READ_COLUMNS = (ROW, "id", FILE, *STAT_COLUMNS)


@dataclass
class Context:
    """The base context, without a history, as used in notebooks. A run uses `RunContext`."""

    storage: Storage = field(default_factory=LocalStorage)
    #: The current time, fixed for the whole run.
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    sizes: BatchLimits = field(default_factory=BatchLimits)
    scratch: SpillStore = field(default_factory=SpillStore)
    workers: WorkerPool = field(default_factory=WorkerPool)
    progress: Progress = field(default_factory=Progress)
    cache: ResultCache | None = None
    #: Results by content hash, shared by all sources.
    content_cache: ResultCache | None = None
    #: The job's name and the run's id. A notebook has neither.
    job_name: str = ""
    run_label: str = ""
    #: The names of the jobs that run in sequence, including this one.
    chain: Sequence[str] = ()
    #: Nothing with a side effect may be called.
    dry_run: bool = False
    #: Directories for extracted text and for workers' temporary files. Both are None where no
    #: document's content is parsed, as in validation.
    text_directory: str | None = None
    spill_directory: str | None = None
    #: Those directories are temporary, so extracted text is stored in the table itself.
    texts_inline: bool = False
    #: The column with the documents' extracted text, once a stage has extracted it.
    text_column: str | None = None
    #: See `RunRecord.masks`.
    masks: list[dict[str, Any]] = field(default_factory=list)
    #: The fields that the crawl returned.
    source_fields: Sequence[str] = ()
    #: The `id` and `ROW` of every row so far, once a stage has added any.
    row_ids: Table | None = None
    #: The history directory, which crawls exclude.
    excluded_directory: str | None = None
    #: The locations of all of the job's outputs.
    output_locations: Sequence[str] = ()
    #: When the job's last complete run started.
    last_run: datetime | None = None
    mappings: Sequence[MappingSpec] = ()
    #: Columns that depend only on the current time. A change in only these causes no rewrite.
    time_dependent_columns: set[str] = field(default_factory=set)
    #: The fields that are source properties, which an output preserves by default.
    source_properties: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    _warnings_by_key: dict[str, str] = field(default_factory=dict)
    #: The number of content read requests, including those for zero documents.
    read_count: int = 0

    def warn(self, message: str, key: str | None = None) -> None:
        """Add a warning to the run. It replaces the earlier warning that has the same `key`."""
        previous_warning = self._warnings_by_key.get(key or message)
        self._warnings_by_key[key or message] = message
        if message not in self.warnings:
            # A warning can quote field values, paths and terms, so only its wording is logged.
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            logger.warning("%s", keep_literals(message, frames))
            self.warnings[:] = [
                *(warning for warning in self.warnings if warning != previous_warning),
                message,
            ]

    def add_mask(self, options: dict[str, Any]) -> None:
        """Record the PII scanner `options` with which the run's output is masked."""
        # A PII scan counts as a content read, even if there was no content to read.
        self.read_count += 1
        if options not in self.masks:
            self.masks.append(options)

    def load_state(self, key: str) -> Table | None:
        """Return the table saved under `key` by this job's last non-dry run, or None."""
        return None

    def save_state(self, key: str, table: Table) -> None:
        """Save `table` under `key` for this job's next run."""

    def find_deliveries(
        self, scope: Literal["job", "enterprise"], columns: Sequence[str]
    ) -> Table | None:
        """Return the earlier deliveries in `scope` that this run will not replace."""
        return None

    def get_ledger(self) -> LedgerView | None:
        """Return this job's ledger, or None outside a run."""
        return None

    def find_reverse_ledgers(self) -> list[LedgerView]:
        """Return the ledgers of the jobs that copy from this job's output to its source."""
        return []

    def hash_targets(self, rows: Table, target: pl.Expr, revision: pl.Expr) -> Table:
        """Return `ROW`, `ERROR` and the `content_hash` of the output's file at each `target`.

        A file is read again only when its stat values or the row's `revision` change.
        """
        raise NotImplementedError("the output is available only during a run")

    def filter_verified_deliveries(self, deliveries: Table) -> Table:
        """Return the `deliveries` whose files still have their recorded hash, or were consumed."""
        return deliveries

    def join_previous_deliveries(self, added_rows: Table) -> Table:
        """Join the `added_rows` of a stage with their ledger entries."""
        return added_rows

    def read_distinct_contents(self, documents: Table, reader: Reader, label: str) -> Table:
        """Like `read_documents`, but add `content_hash` and cache the results by that hash."""
        has_hash = pl.col("content_hash").is_not_null()
        hashes = self.read_documents(documents.filter(~has_hash), CONTENT_HASH, "hash")
        documents = documents.select([*READ_COLUMNS, "content_hash"]).update_from(hashes, [ROW])
        hash_context, pending_documents = (
            replace(self, cache=self.content_cache),
            documents.filter(has_hash),
        )
        results = documents.filter(~has_hash, [ROW, "content_hash", ERROR])
        while True:
            representatives = pending_documents.across(["content_hash"], _select_first_per_hash)
            keyed_documents = representatives.with_columns(id=pl.col("content_hash"))
            read_results = hash_context._read_cached(keyed_documents, reader, label, ["id"])
            read_results = representatives.select([ROW, "content_hash"]).join(read_results, [ROW])
            # A fetch error applies to one copy only, so another with the same hash is tried.
            is_fetch_error = (
                get_code(pl.col(ERROR)).is_in(read_content.FETCH_ERROR_CODES).fill_null(False)
            )
            fetch_failures, read_results = (
                read_results.filter(is_fetch_error),
                read_results.filter(~is_fetch_error).drop(ROW),
            )
            flagged_documents = pending_documents.with_membership_flag(
                "_has_result", read_results, ["content_hash"]
            )
            resolved_documents = flagged_documents.filter(
                pl.col("_has_result"), [ROW, "content_hash"]
            ).join(read_results, ["content_hash"])
            results = results.append(resolved_documents).append(fetch_failures)
            pending_documents = flagged_documents.filter(
                ~pl.col("_has_result"), pending_documents.schema
            ).anti_join(fetch_failures, [ROW])
            if not pending_documents.height:
                return results

    def read_documents(self, documents: Table, reader: Reader, label: str) -> Table:
        """Return `ROW`, `reader.gives` and `ERROR` for each document with content, with caching."""
        self.read_count += 1
        return self._read_cached(documents, reader, label, ["id", *STAT_COLUMNS, *reader.inputs])

    def _read_cached(self, documents: Table, reader: Reader, label: str, keys: list[str]) -> Table:
        """Look up `documents` in the cache by `keys`, and read the cache misses."""
        documents = documents.filter(pl.col(FILE).is_not_null(), [*READ_COLUMNS, *reader.inputs])
        result_schema = pl.Schema({ROW: pl.UInt32(), **reader.gives, ERROR: FAILURE})
        cache_hits = Table.of([result_schema.to_frame()], self.scratch)
        if documents.height and self.cache and (cached_results := self.cache.load(reader.key)):
            cached_results = cached_results.select([*keys, *reader.gives]).with_columns(
                _cached=pl.lit(True)
            )
            joined_documents = documents.join(cached_results, keys)
            cache_hits = cache_hits.append(
                joined_documents.filter(pl.col("_cached"), [ROW, *reader.gives])
            )
            documents = joined_documents.filter(pl.col("_cached").is_null(), documents.schema)
        if not documents.height:
            return cache_hits
        new_results = (
            batch.select(result_schema.names())
            for batch in self._read_and_cache(documents, reader, label)
        )
        return Table.of(itertools.chain(cache_hits.iter_frames(), new_results), self.scratch)

    def _read_and_cache(
        self, documents: Table, reader: Reader, label: str
    ) -> Iterator[pl.DataFrame]:
        """Yield batches of read results, and periodically cache the successful ones."""
        unsaved_frames: list[pl.DataFrame] = []
        last_save_time = time.monotonic()

        def save_results() -> None:
            if self.cache and unsaved_frames:
                successes = pl.concat(unsaved_frames).filter(
                    pl.col(ERROR).is_null(), pl.col(MTIME).is_not_null()
                )
                self.cache.add(
                    reader.key, successes.select("id", *STAT_COLUMNS, *reader.inputs, *reader.gives)
                )
            unsaved_frames.clear()

        try:
            with self.progress.track_step(
                label, documents.height, documents.compute_sum(pl.col("size"))
            ) as step:
                for batch in self._run_read_tasks(documents, reader):
                    step.advance(batch.height, int(batch["size"].sum()))
                    log_failures(label, batch[ERROR])
                    unsaved_frames.append(batch)
                    if time.monotonic() - last_save_time > 10 * self.sizes.commit_seconds:
                        save_results()
                        last_save_time = time.monotonic()
                    yield batch
        finally:
            save_results()

    def _run_read_tasks(self, documents: Table, reader: Reader) -> Iterator[pl.DataFrame]:
        """Yield each task's results. A task that crashes its worker is bisected and retried."""
        weight = self.sizes.get_row_weight()
        task_count = documents.compute_sum(weight)
        is_small = task_count <= self.sizes.max_in_process_tasks
        # Reads are cheap relative to the task overhead, so large workloads get larger tasks.
        weight *= reader.relative_cost / min(max(task_count / (16 * self.workers.count), 1), 4)
        batches = (
            batch
            for frame in documents.iter_frames()
            for batch in iter_slices_by_key(frame, (weight.cum_sum() - weight).floor())
        )
        retry_queue: deque[pl.DataFrame] = deque()
        crashed_rows: list[pl.DataFrame] = []
        retried_rows: set[int] = set()
        argument_columns = [FILE, "size", MTIME, CTIME, *reader.inputs]

        def get_next_task() -> tuple[read_content.ReadTask, pl.DataFrame] | None:
            batch = retry_queue.popleft() if retry_queue else next(batches, None)
            if batch is None:
                return None
            columns = [batch[name].to_list() for name in argument_columns]
            return read_content.ReadTask(
                reader.read, self.storage, columns, reader.postprocess
            ), batch

        def bisect_batch(batch: pl.DataFrame) -> None:
            if batch.height == 1 and batch[ROW].item() in retried_rows:
                crashed_rows.append(batch)
            else:
                # A single document is retried once, so that it can report the cause of the crash.
                retried_rows.update(batch[ROW] if batch.height == 1 else ())
                retry_queue.extend(batch.iter_slices((batch.height + 1) // 2))

        run_in_process = is_small and reader.run_in_process
        for batch, results in self.workers.run(
            read_content.read_documents,
            get_next_task,
            in_process=run_in_process,
            needs_process=not reader.run_in_process,
            on_crash=bisect_batch,
        ):
            yield _with_results(batch, results, reader)
        for batch in crashed_rows:
            crash = Failure(
                ErrorCode.WORKER_CRASHED, "the worker process terminated while reading the document"
            )
            yield _with_results(batch, [crash], reader)


def log_failures(label: str, failures: pl.Series) -> None:
    """Log the number of `FAILURE` values of each code in one batch of the step `label`."""
    if failures.count() and logger.isEnabledFor(logging.INFO):
        codes = failures.drop_nulls().struct.field("code")
        for code, failure_count in codes.value_counts(sort=True).iter_rows():
            logger.warning("%s: %d failed: %s", label, failure_count, code)


def _select_first_per_hash(part: pl.DataFrame) -> pl.DataFrame:
    return part.sort(ROW).unique("content_hash", keep="first", maintain_order=True)


def iter_slices_by_key(frame: pl.DataFrame, key: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yield each slice of consecutive rows of `frame` with the same value of `key`."""
    start = 0
    for length in frame.select(key.rle().struct.field("len")).to_series():
        yield frame.slice(start, length)
        start += length


def _with_results(
    batch: pl.DataFrame, results: Sequence[read_content.Result], reader: Reader
) -> pl.DataFrame:
    """Add `results` to `batch` as columns. A result of the wrong type fails only its row."""
    try:
        return _add_result_columns(batch, results, reader)
    except TypeError, ValueError, OverflowError, pl.exceptions.PolarsError:
        if batch.height == 1:
            message = f"the stage did not return valid values for {', '.join(reader.gives)}"
            return _add_result_columns(batch, [Failure(ErrorCode.STAGE_ERROR, message)], reader)
    rows = zip(batch.iter_slices(1), results, strict=True)
    return pl.concat(_with_results(row, [result], reader) for row, result in rows)


def _build_column(name: str, values: Sequence[object], dtype: pl.DataType) -> pl.Series:
    # Polars is slow to construct an all-null nested column from a list.
    if dtype.is_nested() and values.count(None) == len(values):
        return pl.Series(name, [], dtype).clear(len(values))
    return pl.Series(name, values, dtype)


def _add_result_columns(
    batch: pl.DataFrame, results: Sequence[read_content.Result], reader: Reader
) -> pl.DataFrame:
    null_result = (None,) * len(reader.gives)
    errors: list[Failure | None] = [None] * len(results)
    if Failure in map(type, results):
        errors = [
            read_result if isinstance(read_result, Failure) else None for read_result in results
        ]
        results = [
            null_result if isinstance(read_result, Failure) else read_result
            for read_result in results
        ]
    values = zip(*results, strict=True)
    return batch.with_columns(
        *(
            _build_column(name, column_values, dtype)
            for (name, dtype), column_values in zip(reader.gives.items(), values, strict=True)
        ),
        build_failure_series(ERROR, errors),
    )
