"""The summary that is printed at the end of a run."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from reshelve.console.formatting import NumericText, escape_control_characters, format_table
from reshelve.console.progress import format_size
from reshelve.console.units import format_flag_label
from reshelve.history.run_records import Counts
from reshelve.history.store import Store
from reshelve.query.run import Run
from reshelve.report.scan_summary import build_scan_findings

_MAX_SHOWN_FAILURES = 5


def format_scan_summary(run: Run, history: Path | None) -> str:
    """Return the summary of a scan, ending with its findings and the `report` command to run."""
    if run.status != "complete":
        return format_run_summary(run)
    arguments = ["reshelve", "report", *(["--history", str(history)] if history else [])]
    command = (
        subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)
    )
    blocks = [
        format_run_summary(run, with_flags=False),
        format_table(build_scan_findings(Store(history), run.record)),
        escape_control_characters(f"For a page with charts and tables, run: {command}"),
    ]
    return "\n\n".join(blocks)


def format_run_summary(run: Run, *, is_secondary: bool = False, with_flags: bool = True) -> str:
    record = run.record
    end_time = datetime.fromisoformat(record.finished or record.started)
    elapsed_seconds = (end_time - datetime.fromisoformat(record.started)).total_seconds()
    kind = "Dry run" if record.dry_run else "Run"
    output_suffix = f" to {record.output}" if is_secondary or run.beside else ""
    columns = [
        "files",
        "folders",
        *(["subfiles"] if record.found.get("subfiles") else []),
        "other",
        "bytes",
    ]
    blocks = [
        *(format_run_summary(secondary_run, is_secondary=True) for secondary_run in run.beside),
        escape_control_characters(
            f'{kind} {run.id} of "{record.job}"{output_suffix}: '
            f"{record.status} after {elapsed_seconds:,.1f} s"
        ),
    ]
    if record.outcomes:
        rows = [
            _build_counts_row(outcome, counts, columns)
            for outcome, counts in record.outcomes.items()
        ]
        header = ("", *columns, "")
        balance = "The totals balance." if run.balanced else "THE TOTALS DO NOT BALANCE."
        blocks.append(
            format_table([header, *rows, _build_counts_row("found", record.found, columns)])
            + "\n"
            + balance
        )
    if preview := run.preview():
        if preview["moved"]:
            paths = [(row["source_path"], "->", row["target"]) for row in preview["examples"]]
            title = f"New paths: {preview['moved']:,}; `reshelve query targets` lists them all"
            blocks.append(title + "\n" + format_table(paths))
        if largest_directories := [
            (NumericText(f"{directory['items']:,}"), directory["folder"])
            for directory in preview["fullest_folders"]
        ]:
            blocks.append("Fullest folders:\n" + format_table(largest_directories))
    notes = [
        f"{format_flag_label(flag)}: {counts['files']:,} ({format_size(counts['bytes'])})"
        for flag, counts in record.flags.items()
        if with_flags and counts["files"]
    ]
    if record.left_out:
        notes.append(
            f"Left out: {record.left_out:,} files or folders; `reshelve query left_out` lists them"
        )
    if record.changes:
        changes = ", ".join(
            f"{change_count:,} {change.replace('_', ' ')}"
            for change, change_count in record.changes.items()
        )
        notes.append(f"Changes: {changes}; `reshelve query changes` lists them")
    if failed_count := run.count("failed"):
        notes.append(f"Failed: {failed_count:,}; `reshelve query errors` lists them")
        failures = run.failures().head(_MAX_SHOWN_FAILURES).rows()
        notes += [
            f"  {count:,}, such as {example}: {reason}" for reason, count, example in failures
        ]
    notes += [f"Warning: {warning}" for warning in record.warnings]
    if notes:
        blocks.append("\n".join(map(escape_control_characters, notes)))
    return "\n\n".join(blocks)


def _build_counts_row(label: str, counts: Counts, columns: Sequence[str]) -> Sequence[str]:
    cells = (NumericText(f"{counts[name]:,}") for name in columns)
    return (
        label,
        *cells,
        NumericText(f"({format_size(counts['bytes'])})" if counts["bytes"] > 999 else ""),
    )
