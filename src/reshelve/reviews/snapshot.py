"""The stored state of a review: the item of each row, and each document's state at that time.

A row ID starts with the review ID, so a row pasted into any workbook identifies its snapshot.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from reshelve.history import atomic_files, snapshots
from reshelve.history.run_records import RunRecord
from reshelve.history.store import Store
from reshelve.schema import CTIME, MTIME
from reshelve.table import Table
from reshelve.table.spill import SpillStore

#: IDs start with a letter, so that no spreadsheet parses them as numbers or dates.
ROW_ID_PATTERN = r"^(r[0-9a-f]{8})-[0-9a-f]{20}$"
#: `item` is a document ID or a `get_directory_key` value; `shown` is its name in the workbook.
ROW_COLUMNS = ("row_id", "is_folder", "item", "shown")
#: The columns that are compared to detect a changed document.
CHANGE_DETECTION_COLUMNS = ("size", "modified", MTIME, CTIME, "content_hash")


def get_directory_key(document_id: pl.Expr, source_path: pl.Expr) -> pl.Expr:
    """Return a document's directory. For IDs that are full paths, it is independent of the root."""
    full_path = pl.when(document_id.str.ends_with("/" + source_path)).then(document_id)
    return full_path.otherwise("/" + source_path).str.replace(r"/[^/]*$", "")


class Snapshot:
    def __init__(self, history_directory: Path | str | None, review_id: str | None = None) -> None:
        self.id = review_id or f"r{os.urandom(4).hex()}"
        self._store = Store(history_directory)
        self._directory = self._store.directory / "reviews" / self.id

    def save_documents(self, run: RunRecord) -> None:
        frames = snapshots.iter_stored_frames(
            self._store, run, ["kind", "id", *CHANGE_DETECTION_COLUMNS]
        )
        file_frames = (frame.filter(kind="file").drop("kind") for frame in frames)
        atomic_files.write_parts(self._directory, "documents", file_frames)

    def save_rows(self, workbook_index: int, rows: pl.DataFrame) -> None:
        atomic_files.write_parts(
            self._directory, f"rows-{workbook_index}", [rows.select(ROW_COLUMNS)]
        )

    def discard(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def exists(self) -> bool:
        return bool(atomic_files.list_parts(self._directory, "rows"))

    def iter_row_frames(self) -> Iterable[pl.DataFrame]:
        return atomic_files.read_frames(atomic_files.list_parts(self._directory, "rows"))

    def load_documents(self, scratch: SpillStore) -> Table:
        return Table.of(
            atomic_files.read_frames(atomic_files.list_parts(self._directory, "documents")), scratch
        )
