"""The state of the run that writes one output of a job."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import polars as pl

from reshelve import plugins
from reshelve.connector import Output, Source
from reshelve.engine.state import ledger_lookup, run_log
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.output_state import OutputState
from reshelve.errors import ErrorCode, Stopped
from reshelve.expressions.mapping import Mapping
from reshelve.history import atomic_files
from reshelve.history.ledger import Ledger
from reshelve.history.run_records import RunRecord
from reshelve.history.store import JobState, Store, hash_key
from reshelve.runtime.context import BatchLimits, Context
from reshelve.runtime.protocols import LedgerView
from reshelve.stage import Stage
from reshelve.table import Table


@dataclass(frozen=True)
class JobSpec:
    """A validated job, with the one output that this run writes."""

    name: str
    source: Source
    stages: Sequence[Stage]
    mappings: Sequence[Mapping]
    output: Output | None
    #: The job's other outputs.
    other_outputs: Sequence[Output]
    max_errors: int | None


@dataclass(frozen=True)
class Settings:
    """Options that may differ between runs of one job."""

    dry_run: bool = False
    full: bool = False
    retry_failed: bool = False
    prune: bool = False
    allow_vanished: bool = False
    workers: int | None = None
    progress: bool = False
    sizes: BatchLimits = field(default_factory=BatchLimits)
    #: The names of the jobs that run in sequence, including this one.
    chain: Sequence[str] = ()
    #: A Dask scheduler's address, or a client.
    cluster: Any = None


@dataclass(kw_only=True)
class RunContext(Context):
    job: JobSpec
    settings: Settings
    store: Store
    state: JobState
    record: RunRecord
    ledger: Ledger
    #: The job's last run that was complete and not dry.
    previous_run: RunRecord | None
    #: The latest state of the rows, which is recorded however the run ends.
    documents: Table | None = None
    inventory: Inventory | None = None
    output_state: OutputState | None = None
    error_count: int = 0
    unsaved_state: dict[str, Table] = field(default_factory=dict)
    #: During a crawl, the contexts whose saved state the source reads, in order of precedence.
    state_owners: Sequence[RunContext] = field(default=(), repr=False)
    progress_file_counter: Iterator[int] = field(default_factory=itertools.count)

    @property
    def run_id(self) -> str:
        return self.record.run_id

    @property
    def full(self) -> bool:
        return self.settings.full

    @property
    def syncs(self) -> bool:
        """Whether another job copies from this one's output to its source."""
        return any(stage.syncs for stage in self.job.stages)

    @property
    def output(self) -> Output:
        assert self.job.output is not None
        return self.job.output

    @property
    def staging_directory(self) -> str:
        """The staging directory. Importers ignore it, since its name starts with a dot."""
        return f"{self.output.location()}.reshelve-{self.state.key}/"

    @property
    def target_prefix(self) -> str:
        """The per-run directory of a consumed output, or "". A resumed run reuses it."""
        return f"run-{self.state.handed_over + 1:04}/" if self.output.consumed else ""

    @property
    def crawled(self) -> Table:
        assert self.inventory is not None
        return self.inventory.crawled

    def get_table_file(self, name: str) -> atomic_files.TableFile:
        """Return the table file `name` in this job's history directory."""
        return atomic_files.TableFile(self.store.get_job_directory(self.state.key) / name)

    def load_state(self, key: str) -> Table | None:
        tables = (
            context.get_table_file(f"memory/{hash_key(key)}").load(self.scratch)
            for context in self.state_owners or [self]
        )
        return next((table for table in tables if table is not None), None)

    def save_state(self, key: str, table: Table) -> None:
        self.unsaved_state[key] = table

    def flush_state(self) -> None:
        """Write the tables passed to `save_state` to the history, except in a dry run."""
        while self.unsaved_state and not self.dry_run:
            key, table = self.unsaved_state.popitem()
            self.get_table_file(f"memory/{hash_key(key)}").save(table)

    def join_previous_deliveries(self, added_rows: Table) -> Table:
        return (
            added_rows
            if self.output_state is None
            else self.output_state.join_previous_entries(added_rows, reuse_hashes=False)
        )

    def find_deliveries(
        self, scope: Literal["job", "enterprise"], columns: Sequence[str]
    ) -> Table | None:
        assert self.inventory is not None
        deliveries = None
        for job in (
            self.store.list_jobs()
            if scope == "enterprise"
            else [self.store.load_job(self.state.key)]
        ):
            if job is not None and job.output is not None and not self._is_sibling(job):
                entries = ledger_lookup.read_job_deliveries(self.store, job, columns, self)
                if job.key == self.state.key:
                    entries = ledger_lookup.filter_own_deliveries(
                        entries, self.inventory, pruning=self.settings.prune
                    )
                deliveries = entries if deliveries is None else deliveries.append(entries)
        return deliveries

    def get_ledger(self) -> LedgerView:
        return ledger_lookup.JobLedger(self.store, self.state, self.ledger, self.scratch)

    def find_reverse_ledgers(self) -> list[LedgerView]:
        return [
            ledger_lookup.JobLedger(self.store, job, Ledger(self.store, job.key), self.scratch)
            for job in ledger_lookup.find_reverse_jobs(self.store, self.state)
        ]

    def hash_targets(self, rows: Table, target: pl.Expr, revision: pl.Expr) -> Table:
        output_context = replace(self, storage=self.output.storage())
        location = self.output.location() + target
        return ledger_lookup.hash_locations(rows, location, output_context, revision)

    def _is_sibling(self, job: JobState) -> bool:
        """Return whether `job` is this job's state for one of its other outputs."""
        is_same_job = (job.name, job.source) == (self.state.name, self.state.source)
        return is_same_job and job.output in [
            output.location() for output in self.job.other_outputs
        ]

    def filter_verified_deliveries(self, deliveries: Table) -> Table:
        return ledger_lookup.filter_verified_deliveries(deliveries, self.store, self)

    def find_other_job_deliveries(self) -> Table | None:
        return ledger_lookup.find_other_job_deliveries(self.store, self.state, self)

    def report_outcomes(self, outcomes: pl.DataFrame) -> None:
        """Write `outcomes` to a progress file, which queries can read immediately."""
        name = f"progress-{next(self.progress_file_counter):06}.parquet"
        atomic_files.write_frame(self.store.get_run_directory(self.run_id) / name, outcomes)

    def load_reported_outcomes(self) -> Table | None:
        """Return all outcomes passed to `report_outcomes`, or None if there are none."""
        paths = atomic_files.list_parts(self.store.get_run_directory(self.run_id), "progress")
        return Table.of(atomic_files.read_frames(paths), self.scratch) if paths else None

    def track_documents(self, documents: Table) -> None:
        """Keep `documents` for the record, and raise `Stopped` if more than `max_errors` failed."""
        self.documents = documents
        if self.job.max_errors is not None:
            self.error_count = 0
            self.count_errors(documents.count(pl.col("outcome") == "failed"))

    def count_errors(self, increment: int, *, check: bool = True) -> None:
        """Add `increment` to `error_count`. With `check`, raise `Stopped` above `max_errors`."""
        self.error_count += increment
        if check and self.job.max_errors is not None and self.error_count > self.job.max_errors:
            raise Stopped(
                f"{self.error_count:,} failed, and max_errors is {self.job.max_errors:,}; "
                "`reshelve query errors` lists the causes",
                ErrorCode.MAX_ERRORS,
            )

    @contextmanager
    def time_step(self, step: str) -> Iterator[None]:
        """Log `step`, and add its duration to the run record."""
        run_log.log_step_start(step)
        start_time = time.perf_counter()
        yield
        seconds = time.perf_counter() - start_time
        self.record.seconds[step] = round(self.record.seconds.get(step, 0) + seconds, 4)
        run_log.log_step_end(step, seconds)


def serialize_connectors(job: JobSpec) -> dict[str, dict[str, object]]:
    """Return the job-file tables of the source and the output of `job`."""
    tables = {"source": plugins.to_options_table("source", job.source)}
    if job.output is not None:
        tables["output"] = plugins.to_options_table("output", job.output)
    return tables
