"""Upgrading a history of an earlier format, before a run writes to it.

Readers accept every format, so only data that a run would misread is rewritten.
"""

from pathlib import Path

from reshelve.history import atomic_files
from reshelve.table.fields import get_column_name


def migrate_format_1(history_directory: Path) -> None:
    """Rename a field called reason_code in saved inventories, since that name is now reserved."""
    for path in history_directory.glob("jobs/*/inventory/*.parquet"):
        if "reason_code" in atomic_files.read_schema(path):
            (frame,) = atomic_files.read_frames([path])
            atomic_files.write_frame(
                path, frame.rename({"reason_code": get_column_name("reason_code")})
            )
