"""`Run`: the result of one run in the Python API."""

from functools import cached_property
from typing import Any

import polars as pl

from reshelve.history import run_records, snapshots
from reshelve.history.run_records import Counts, RunRecord
from reshelve.history.store import Store
from reshelve.query.masking import mask_pii
from reshelve.query.notebook_html import render_run
from reshelve.query.preview import build_preview
from reshelve.schema import CTIME, INODE, METADATA, MTIME


def sum_item_counts(counts: Counts) -> int:
    return sum(counts.get(item_kind, 0) for item_kind in ("files", "folders", "subfiles", "other"))


class Run:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self._store = store
        self.record = record
        self.id = record.run_id
        self.status = record.status
        self.warnings = record.warnings

    @cached_property
    def documents(self) -> pl.DataFrame:
        """A row for every item, in order of `source_path`, with each field as a column."""
        rows = snapshots.load_documents(self._store, self.record).drop(
            MTIME, CTIME, INODE, METADATA
        )
        run = (pl.lit(self.id).alias("run_id"), pl.lit(self.record.job).alias("job"))
        return rows.sort("source_path").with_columns(run)

    @cached_property
    def beside(self) -> list[Run]:
        """The runs that wrote the job's other outputs."""
        records = (run_records.load_record(self._store, run_id) for run_id in self.record.beside)
        return [Run(self._store, record) for record in records if record]

    def count(self, outcome: str) -> int:
        """Return the number of items, including directories, with `outcome`."""
        return sum_item_counts(self.record.outcomes.get(outcome, {}))

    def failures(self) -> pl.DataFrame:
        """Return each failure reason with its count and an example path, most frequent first."""
        columns = ["outcome", "reason", "source_path"]
        frames = snapshots.iter_stored_frames(self._store, self.record, columns)
        empty_frame = pl.DataFrame(schema=dict.fromkeys(columns, pl.String))
        failed_rows = pl.concat(
            [empty_frame, *(frame.filter(pl.col("outcome") == "failed") for frame in frames)]
        )
        causes = failed_rows.group_by("reason").agg(
            count=pl.len(), example=pl.col("source_path").min()
        )
        causes = causes.sort("count", "reason", descending=[True, False])
        masked_columns = ("reason", "example")
        return causes.with_columns(
            pl.Series(name, mask_pii(self.record, causes[name].to_list()), pl.String)
            for name in masked_columns
        )

    def preview(self) -> dict[str, Any] | None:
        """For a complete dry run, return sample path changes and the largest directories."""
        has_plan = self.record.dry_run and self.record.output and self.status == "complete"
        return build_preview(self._store, self.record) if has_plan else None

    @property
    def balanced(self) -> bool:
        """Whether the outcome totals equal the crawl totals, in items and in bytes."""
        outcomes = self.record.outcomes.values()
        return all(
            total == sum(counts[name] for counts in outcomes)
            for name, total in self.record.found.items()
        )

    @property
    def ok(self) -> bool:
        has_succeeded = self.status == "complete" and self.balanced and not self.count("failed")
        return has_succeeded and all(run.ok for run in self.beside)

    def summary(self) -> dict[str, Any]:
        """Return the dict that `--json` prints."""
        record = self.record
        record_fields = (
            "run_id",
            "job",
            "status",
            "message",
            "reason_code",
            "dry_run",
            "source",
            "output",
            "started",
            "finished",
        )
        return {
            **{name: getattr(record, name) for name in record_fields},
            "found": {"items": sum_item_counts(record.found), **record.found},
            "outcomes": {
                name: {"items": sum_item_counts(counts), **counts}
                for name, counts in record.outcomes.items()
            },
            "balanced": self.balanced,
            "preview": self.preview(),
            "beside": [run.summary() for run in self.beside],
            **{
                field_name: getattr(record, field_name)
                for field_name in ("left_out", "flags", "changes", "warnings", "seconds")
            },
        }

    def _repr_html_(self) -> str:
        failures = self.failures().rows() if self.count("failed") else []
        own_html = render_run(self.record, self.count("failed"), self.balanced, failures)
        return own_html + "".join(run._repr_html_() for run in self.beside)

    def __repr__(self) -> str:
        counts = ", ".join(f"{self.count(name):,} {name}" for name in self.record.outcomes)
        return f"<Run {self.id} of {self.record.job!r}, {self.status}: {counts or 'no items'}>"
