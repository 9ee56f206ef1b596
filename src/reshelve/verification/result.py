"""The result of `verify`: status counts, problems and the hash manifest."""

import os
from dataclasses import dataclass

import polars as pl

from reshelve.connector import Layout
from reshelve.errors import Refused, format_error
from reshelve.query.masking import mask_pii
from reshelve.query.notebook_html import (
    MAX_SHOWN_ROWS,
    format_count,
    render_heading,
    render_more,
    render_table,
)
from reshelve.query.run import Run
from reshelve.schema import (
    get_sidecar_path,
)
from reshelve.table import Table

#: `part` is file, sidecar, folder or source. `path` is relative to the output or the source.
ITEM_SCHEMA = pl.Schema(dict.fromkeys(("status", "part", "path", "detail"), pl.String()))
_OK_STATUSES = ("intact", "consumed", "left_over")


@dataclass
class Verification:
    run: Run
    #: Item counts by part and status.
    counts: dict[str, dict[str, int]]
    #: Every item that is changed, missing, unexpected or unreadable.
    problems: pl.DataFrame

    @property
    def ok(self) -> bool:
        return self.problems.is_empty() and self.run.status == "complete"

    def _repr_html_(self) -> str:
        return _render_html(self)


def _render_html(verification: Verification) -> str:
    run, problems = verification.run, verification.problems
    status_parts = [f"problems: {problems.height:,}" if problems.height else "the output matches"]
    if run.status != "complete":
        status_parts.append(f"the run is {run.status}")
    status_parts += [
        f"{item_count:,} {outcome} and not delivered"
        for outcome in ("failed", "pending")
        if (item_count := run.count(outcome))
    ]
    statuses = sorted({status for counts in verification.counts.values() for status in counts})
    count_rows = [
        (part, *(format_count(counts.get(status, 0)) for status in statuses))
        for part, counts in verification.counts.items()
    ]
    problem_rows = [
        mask_pii(run.record, row) for row in problems.head(MAX_SHOWN_ROWS).fill_null("").rows()
    ]
    return "".join(
        [
            render_heading(
                run.record, "Verification", ", ".join(status_parts), run.record.output or ""
            ),
            render_table(["part", *statuses], count_rows),
            render_table(problems.columns, problem_rows),
            render_more(problems.height, "problems"),
        ]
    )


def build_verification(run: Run, items: Table) -> Verification:
    counts: dict[str, dict[str, int]] = {}
    partial_counts = pl.concat(
        frame.group_by("part", "status").len() for frame in items.iter_frames()
    )
    for part, status, item_count in (
        partial_counts.group_by("part", "status").sum().sort("part", "status").rows()
    ):
        counts.setdefault(part, {})[status] = item_count
    problems = items.filter(~pl.col("status").is_in(_OK_STATUSES)).collect().sort("path", "part")
    return Verification(run, counts, problems)


def write_manifest(path: str | os.PathLike[str], entries: Table, layout: Layout) -> None:
    """Write the hashes of `entries` to `path`, for `sha256sum -c` in the output directory."""
    target = pl.col("target")
    if layout.zipped:
        target = target.str.replace(".zip/", "/", literal=True)
    lines = pl.concat_list(
        pl.col("content_hash") + "  ./" + target,
        pl.col("_sidecar_hash") + "  ./" + get_sidecar_path(layout.sidecar_suffix, target),
    )
    try:
        with open(path, "wb") as file:
            for frame in entries.iter_frames():
                manifest_lines = frame.sort("target").select(lines.explode().drop_nulls())
                manifest_lines.write_csv(file, include_header=False, quote_style="never")
    except OSError as error:
        raise Refused(f"cannot write the manifest {path}: {format_error(error)}") from None
