"""Queries on the deliveries of earlier runs and of other jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from reshelve import plugins
from reshelve.engine.state.inventory import Inventory
from reshelve.errors import Refused
from reshelve.history import run_records
from reshelve.history.ledger import Ledger
from reshelve.history.store import JobState, Store
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS, Context, Reader
from reshelve.schema import (
    CTIME,
    FILE,
    INODE,
    IS_DIRECTORY,
    IS_METADATA_ONLY,
    IS_SUBFILE,
    MTIME,
    ROW,
)
from reshelve.stage import ORPHAN, PRIOR_DELIVERY
from reshelve.storage.urls import is_url
from reshelve.table import Table
from reshelve.table.spill import SpillStore
from reshelve.tasks.read_content import read_file_stat

_JOB_KEY = "_job"
_STAT_READER = Reader(
    "stamp", dict.fromkeys(("size", MTIME, CTIME), pl.Int64()), read_file_stat, run_in_process=True
)


@dataclass(frozen=True)
class JobLedger:
    """The `LedgerView` of one job."""

    _store: Store
    _job: JobState
    _ledger: Ledger
    _scratch: SpillStore

    @property
    def job_name(self) -> str:
        return self._job.name

    @property
    def last_run_id(self) -> str | None:
        return self._job.head

    def find_first_run_id(self) -> str | None:
        runs = run_records.list_runs(self._store)
        return next(
            (
                run_record.run_id
                for run_record in runs
                if run_record.job_key == self._job.key and not run_record.dry_run
            ),
            None,
        )

    def read_entries(self, columns: Sequence[str]) -> Table:
        return self._ledger.load_entries(self._scratch, columns)


def find_jobs_sharing_output(store: Store, job: JobState) -> list[JobState]:
    """Return the other jobs that have written to the output of `job`."""
    return [
        other_job
        for other_job in store.list_jobs()
        if other_job.output == job.output and other_job.key != job.key
    ]


def find_reverse_jobs(store: Store, job: JobState) -> list[JobState]:
    """Return the jobs that copy from the output of `job` to its source."""
    return [
        other_job
        for other_job in store.list_jobs()
        if (other_job.source, [other_job.output]) == ([job.output], job.source)
    ]


def find_other_job_deliveries(store: Store, job: JobState, context: Context) -> Table | None:
    """Return the `target` and `id` of other jobs' deliveries to the output of `job`."""
    deliveries = None
    for other_job in find_jobs_sharing_output(store, job):
        columns = ["target", "id", "_present", "_sidecar_hash"]
        entries = Ledger(store, other_job.key).load_entries(context.scratch, columns)
        entries = entries.filter(pl.col("_present") & pl.col("_sidecar_hash").is_not_null())
        entries = entries.with_columns(pl.col("id").fill_null(""))
        deliveries = entries if deliveries is None else deliveries.append(entries)
    return deliveries


def read_job_deliveries(
    store: Store, job: JobState, columns: Sequence[str], context: Context
) -> Table:
    """Return the documents that `job` has delivered, with their location in `PRIOR_DELIVERY`."""
    selected_columns = [
        "id",
        "kind",
        "source_path",
        "size",
        "modified",
        "content_hash",
        "target",
        *columns,
    ]
    entries = Ledger(store, job.key).load_entries(context.scratch, [*selected_columns, "_present"])
    entries = entries.filter(
        pl.col("_present") & ~IS_DIRECTORY & ~IS_METADATA_ONLY & ~IS_SUBFILE, selected_columns
    )
    if job.connectors["output"].get("consumed"):
        entries = entries.across(["id"], lambda partition: partition.unique("id", keep="last"))
    return entries.with_columns(
        (pl.lit(job.output) + pl.col("target")).alias(PRIOR_DELIVERY),
        pl.lit(job.key).alias(_JOB_KEY),
        pl.lit(False).alias(ORPHAN),
    )


def filter_own_deliveries(entries: Table, inventory: Inventory, *, pruning: bool) -> Table:
    """Return the `entries` that are absent from `inventory` and that this run will not prune."""
    absent_entries = inventory.classify_absent(entries.anti_join(inventory.documents, ["id"]))
    absent_entries = absent_entries.with_columns(
        (pl.col("change") == "removed").alias(ORPHAN), pl.col("target").alias(PRIOR_DELIVERY)
    )
    return absent_entries.filter(~(pl.col(ORPHAN) & pruning), entries.schema)


def filter_verified_deliveries(deliveries: Table, store: Store, context: Context) -> Table:
    """Return the `deliveries` whose files still have their recorded hash, or were consumed."""
    verified_deliveries = deliveries.filter(pl.lit(False))
    for key in {
        key for frame in deliveries.iter_frames([_JOB_KEY]) for key in frame[_JOB_KEY].unique()
    }:
        job = store.load_job(key)
        if job is None:
            continue
        entries = deliveries.filter(pl.col(_JOB_KEY) == key)
        if job.connectors["output"].get("consumed"):
            verified_deliveries = verified_deliveries.append(entries)
        elif job.connectors["output"]["type"]:
            output = plugins.build_plugin("output", job.connectors["output"])
            try:
                if is_url(job.output):
                    output.check()
            except Refused as refusal:
                context.warn(f'ignoring the deliveries of the job "{job.name}": {refusal}')
                continue
            storage = output.storage()
            verified_deliveries = verified_deliveries.append(
                _filter_matching_hashes(entries, job, replace(context, storage=storage))
            )
    return verified_deliveries


def _filter_matching_hashes(entries: Table, job: JobState, context: Context) -> Table:
    entries = entries.with_row_index(ROW)
    hashes = hash_locations(
        entries, pl.lit(job.output) + pl.col("target"), context, pl.lit(0, pl.Int64)
    )
    entries_with_hashes = entries.join(
        hashes.select({ROW: ROW, "_target_hash": "content_hash"}), [ROW]
    )
    return entries_with_hashes.filter(
        pl.col("_target_hash") == pl.col("content_hash"), entries.drop(ROW).schema
    )


def hash_locations(rows: Table, location: pl.Expr, context: Context, revision: pl.Expr) -> Table:
    """Return for each `ROW` the `content_hash` of the file at `location`, or an `ERROR`.

    A file is read again only when its stat values or the row's `revision` change.
    """
    files = rows.with_columns(
        *(location.alias(name) for name in ("id", FILE)),
        *(pl.lit(None, pl.Int64).alias(name) for name in (MTIME, CTIME)),
        revision.alias(INODE),
    ).select(READ_COLUMNS)
    files = files.join(
        replace(context, cache=None).read_documents(files, _STAT_READER, "find copies"), [ROW]
    )
    hashes = context.read_documents(
        files.filter(pl.col(MTIME).is_not_null()), CONTENT_HASH, "check copies"
    )
    return files.select([ROW, ERROR]).update_from(hashes, [ROW])
