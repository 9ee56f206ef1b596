"""Text output of the `explain` command."""

from itertools import groupby
from typing import Any

import polars as pl

from reshelve.console.formatting import escape_control_characters

_LABELS = {
    "stage": "stage",
    "reason": "reason",
    "reason_code": "reason code",
    "flags": "flags",
    "duplicate_of": "copy of",
    "target": "target",
    "delivered_as": "delivered as",
    "content_hash": "SHA-256",
    "change": "change",
    "moved_from": "moved from",
    "moved_to": "moved to",
    "left_in_output": "still at",
    "pruned": "pruned",
}


def format_explanation(rows: pl.DataFrame) -> str:
    lines = []
    for (location,), runs in rows.group_by("id", maintain_order=True):
        lines += ["", str(location)]
        # Consecutive runs with identical details are printed once.
        for details, group in groupby(runs.iter_rows(named=True), _format_run_details):
            first_run, *later_runs = group
            range_suffix = (
                f" and {len(later_runs):,} more, to {later_runs[-1]['run_id']}"
                if later_runs
                else ""
            )
            lines += [f"  run {first_run['run_id']}{range_suffix}: {details[0]}", *details[1:]]
    return "\n".join(map(escape_control_characters, lines[1:]))


def _format_run_details(row: dict[str, Any]) -> tuple[str, ...]:
    """Return the heading of `row`, followed by one line per non-null attribute."""
    job = f'job "{row["job"]}"' + (", dry run" if row["dry_run"] else "")
    attributes = {
        label: row[column] for column, label in _LABELS.items() if row[column] is not None
    }
    if row["output"] and (row["target"] or row["delivered_as"] or row["left_in_output"]):
        attributes["output"] = row["output"]
    details = (f"    {label:<13}{value}" for label, value in attributes.items())
    return (f"{row['outcome'] or 'not in the inventory'} ({job})", *details)
