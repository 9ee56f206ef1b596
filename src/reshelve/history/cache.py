"""Cache of per-document results, so that an unchanged document is read only once."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import polars as pl

from reshelve.history import atomic_files
from reshelve.history.store import hash_key
from reshelve.schema import STAT_COLUMNS
from reshelve.storage.local import LocalStorage
from reshelve.storage.spelling import location_of
from reshelve.table import Table
from reshelve.table.spill import SpillStore

_MAX_PARTS = 64


class Cache:
    """Cached reader results of one source, shared by all jobs on that source."""

    def __init__(
        self, directory: Path, run_id: str, scratch: SpillStore, *, ignore_existing: bool
    ) -> None:
        """With `ignore_existing`, only results added by run `run_id` are loaded."""
        self._directory, self._run_id, self._scratch = directory, run_id, scratch
        self._run_id_pattern = run_id if ignore_existing else "*"
        self._part_counter = itertools.count()

    def load(self, reader_key: str) -> Table | None:
        """Return the results cached for `reader_key`, oldest first, or None if there are none."""
        while paths := atomic_files.list_parts(
            self._directory / hash_key(reader_key), self._run_id_pattern
        ):
            # Another job on this source may be compacting them.
            with suppress(FileNotFoundError):
                return Table.of(atomic_files.read_frames(paths), self._scratch)
        return None

    def add(self, reader_key: str, results: pl.DataFrame) -> None:
        if results.height:
            name = f"{self._run_id}-{next(self._part_counter):06}.parquet"
            atomic_files.write_frame(self._directory / hash_key(reader_key) / name, results)


class TextCache(Cache):
    """A cache whose results refer to text files, which are flushed to disk before the results."""

    def add(self, reader_key: str, results: pl.DataFrame) -> None:
        LocalStorage().flush(location_of(atomic_files.ensure_directory(self._directory)))
        super().add(reader_key, results)


def compact_cache(
    cache_directory: Path, scratch: SpillStore, *, only_if_fragmented: bool = False
) -> None:
    """Merge the parts in `cache_directory`, keeping the results for each document's latest stat.

    With `only_if_fragmented`, a reader's parts are merged only if they exceed `_MAX_PARTS`.
    """
    is_latest = pl.all_horizontal(
        pl.col(column_name).eq_missing(pl.col(column_name).last().over("id"))
        for column_name in STAT_COLUMNS
    )
    for directory in cache_directory.glob("*"):
        paths = atomic_files.list_parts(directory)
        if len(paths) > (_MAX_PARTS if only_if_fragmented else 1):
            with suppress(FileNotFoundError):
                table = Table.of(atomic_files.read_frames(paths), scratch).across(
                    ["id"],
                    lambda partition: partition.filter(is_latest).unique(
                        keep="last", maintain_order=True
                    ),
                )
                # The "0-" prefix sorts before the parts that later runs add.
                atomic_files.write_parts(directory, f"0-{os.urandom(4).hex()}", table.iter_frames())
                for path in paths:
                    path.unlink()
