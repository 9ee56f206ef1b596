"""The text summary of a scan. It runs no SQL query, so it adds little time to the scan."""

import polars as pl

from reshelve.console.progress import format_size
from reshelve.console.units import format_flag_label, format_percentage, format_quantity
from reshelve.history import atomic_files, snapshots
from reshelve.history.run_records import RunRecord
from reshelve.history.store import Store

_ROT_LABELS = {"isDuplicate": "duplicate", "isTrivial": "trivial", "isObsolete": "obsolete"}


def build_scan_findings(store: Store, record: RunRecord) -> list[tuple[str, str]]:
    """Return (label, value) lines for `record`, a complete run of the scan preset."""
    totals, flags = record.found, record.flags
    total_text = f"{format_quantity(totals['files'])} ({format_size(totals['bytes'])})"
    lines = [("Found:", f"{total_text} in {format_quantity(totals['folders'], 'folder')}")]
    if not totals["files"]:
        return lines
    rot_count, rot_bytes = flags["isRot"]["files"], flags["isRot"]["bytes"]
    rot_text = (
        f"{format_quantity(rot_count)} ({format_size(rot_bytes)}, "
        f"{format_percentage(rot_bytes, totals['bytes'])} of the size)"
    )
    lines.append((f"{format_flag_label('isRot')}:", rot_text if rot_count else "nothing"))
    counts_by_label = {label: flags[flag]["files"] for flag, label in _ROT_LABELS.items()}
    overlap_note = "; some are more than one" if sum(counts_by_label.values()) > rot_count else ""
    lines.append(
        (
            "",
            ", ".join(f"{file_count:,} {label}" for label, file_count in counts_by_label.items())
            + overlap_note,
        )
    )
    if "hasPii" not in flags:
        return [*lines, ("Personal data:", "not looked for; add --pii")]
    pii_text = (
        f"in {format_quantity(file_count)}"
        if (file_count := flags["hasPii"]["files"])
        else "none found"
    )
    unchecked_count = _count_unchecked_files(store, record)
    unchecked_note = (
        f"; {format_quantity(unchecked_count)} could not be checked in full"
        if unchecked_count
        else ""
    )
    return [*lines, ("Personal data:", pii_text + unchecked_note)]


def _count_unchecked_files(store: Store, record: RunRecord) -> int:
    status_column = next(
        name for name in record.fields if atomic_files.parse_column_name(name) == "piiStatus"
    )
    is_checked = pl.col(status_column).is_in(["found", "clean"]).fill_null(False)
    is_unchecked = pl.col("kind").is_in(["file", "version"]) & ~is_checked
    return sum(
        frame.filter(is_unchecked).height
        for frame in snapshots.iter_stored_frames(store, record, ["kind", status_column])
    )
