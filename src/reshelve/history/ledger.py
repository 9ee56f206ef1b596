"""The ledger of one job's output, with one entry per target.

Entries are prepared before their files are renamed to their final names, and committed afterwards.
If a run crashes in between, the prepared entries are reconciled with the files in the output.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import polars as pl

from reshelve.errors import DocumentError
from reshelve.history import atomic_files
from reshelve.history.store import Store
from reshelve.schema import (
    CTIME,
    INODE,
    IS_DIRECTORY,
    IS_METADATA_ONLY,
    METADATA,
    MODE,
    MTIME,
    PRIVATE,
    PUBLIC,
    SUFFIX,
    get_sidecar_path,
)
from reshelve.storage import Storage
from reshelve.storage.retry import call_with_retry, map_with_threads
from reshelve.table import Table
from reshelve.table.fields import to_comparison_key
from reshelve.table.spill import SpillStore
from reshelve.tasks.read_content import compute_sha256

#: Copied from the document, whose fields are stored as well.
DOCUMENT_COLUMNS = (
    *("id", "kind", "source_path", "path", "name", "size", "created", "modified", "mime_type"),
    *("object_type", "version_id", "series_id", "content_hash", "target"),
    *(MTIME, CTIME, INODE, METADATA, MODE),
)
ENTRY_SCHEMA = pl.Schema(
    {
        **{name: {**PUBLIC, **PRIVATE}[name] for name in DOCUMENT_COLUMNS},
        # The assigned names: the title in the repository, and the file name on disk.
        "_title": pl.String(),
        "_file_name": pl.String(),
        SUFFIX: pl.String(),
        "_sidecar_hash": pl.String(),
        # A fingerprint of the sidecar's inputs. If it differs, the sidecar hash is compared.
        "_print": pl.UInt64(),
        "run_id": pl.String(),
        # The file existed before the job wrote to the output, so the job must not delete it.
        "_adopted": pl.Boolean(),
        # Whether the file existed at the last check. Null marks a deleted entry.
        "_present": pl.Boolean(),
    }
)
#: In prepared entries: the hashes of the job's existing files that they replace.
OLD_CONTENT_HASH, OLD_SIDECAR_HASH = "_old_content", "_old_sidecar"
_MAX_PARTS = 64


@dataclass
class _Index:
    #: File names, oldest first, each with whether it may supersede entries of earlier parts.
    parts: list[tuple[str, bool]] = field(default_factory=list)
    unconfirmed: str | None = None


class Ledger:
    def __init__(self, store: Store, job_key: str) -> None:
        self._directory = store.get_job_directory(job_key) / "ledger"
        self._index = _Index(**atomic_files.read_json(self._directory / "index.json") or {})
        self._supersedes = False
        self._recovered_entries: pl.DataFrame | None = None

    def list_paths(self) -> list[Path]:
        return [self._directory / name for name, _ in self._index.parts]

    def load_entries(
        self, scratch: SpillStore, columns: Sequence[str] = tuple(ENTRY_SCHEMA)
    ) -> Table:
        """Return `columns` of the current entries, oldest first. Fields are selected by column
        name.
        """
        self._supersedes = bool(self._index.parts) or self._recovered_entries is not None
        required_columns = list(dict.fromkeys([*columns, "target", "_present"]))
        schemas = (
            [atomic_files.read_schema(path) for path in self.list_paths()]
            if set(required_columns) - set(ENTRY_SCHEMA)
            else []
        )
        frames = self._iter_frames(required_columns, schemas)
        return self._select_current_entries(frames, scratch).select(columns)

    def _iter_frames(
        self, columns: Sequence[str], schemas: Sequence[pl.Schema]
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` of each part, then of the recovered entries, with `_supersedes`."""
        fixed_columns = [name for name in columns if name in ENTRY_SCHEMA]
        field_columns = [name for name in columns if name not in ENTRY_SCHEMA]
        empty_frame = ENTRY_SCHEMA.to_frame().select(fixed_columns)
        yield _normalize_frame(empty_frame, field_columns, False)
        for index, (name, supersedes) in enumerate(self._index.parts):
            stored_names = (
                [
                    stored_name
                    for stored_name in schemas[index]
                    if atomic_files.parse_column_name(stored_name) in field_columns
                ]
                if field_columns
                else []
            )
            for frame in atomic_files.read_frames(
                [self._directory / name], [*fixed_columns, *stored_names]
            ):
                yield _normalize_frame(frame, field_columns, supersedes)
        if self._recovered_entries is not None:
            yield _normalize_frame(
                self._recovered_entries.select(fixed_columns), field_columns, True
            )

    @staticmethod
    def _select_current_entries(frames: Iterator[pl.DataFrame], scratch: SpillStore) -> Table:
        """Return the entries of `frames` that are neither superseded nor deleted."""
        table = Table.of(frames, scratch).with_row_index("_order")
        superseding_entries = table.filter(pl.col("_supersedes"), ["target", "_order"])
        if superseding_entries.height:
            table = table.join(
                superseding_entries.select({"target": "target", "_last": "_order"}), ["target"]
            )
            table = table.filter(pl.col("_last").is_null() | (pl.col("_last") == pl.col("_order")))
        return table.filter(pl.col("_present").is_not_null())

    def prepare_entries(self, entries: pl.DataFrame) -> None:
        """Store `entries` as uncommitted, before their files are renamed."""
        self._index.unconfirmed = self._write_part(entries)
        self._save_index()

    def commit_entries(self, entries: pl.DataFrame | None = None) -> None:
        """Commit the prepared entries, or `entries` instead if provided."""
        prepared_name = self._index.unconfirmed
        assert prepared_name is not None
        name = prepared_name if entries is None else self._write_part(entries)
        self._index = _Index([*self._index.parts, (name, self._supersedes)])
        self._save_index()
        if name != prepared_name:
            (self._directory / prepared_name).unlink()

    def recover_entries(
        self, storage: Storage, output_root: str, sidecar_suffix: str, *, save: bool
    ) -> None:
        """Reconcile uncommitted entries with `output_root`; commit the result only if `save`."""
        if self._index.unconfirmed:
            (prepared_entries,) = atomic_files.read_frames(
                [self._directory / self._index.unconfirmed]
            )
            entries = reconcile_entries(prepared_entries, storage, output_root, sidecar_suffix)
            if save:
                self._supersedes = True
                self.commit_entries(entries)
            else:
                self._recovered_entries = entries

    def update_presence(self, presence: Table) -> None:
        """Update `_present` for the targets in `presence`."""
        if not presence.height:
            return
        scratch = presence.scratch
        entries = (
            self._load_all_columns(scratch)
            .drop("_present")
            .with_membership_flag("_is_matched", presence, ["target"])
        )
        updated_entries = (
            entries.filter(pl.col("_is_matched")).drop("_is_matched").join(presence, ["target"])
        )
        self._index.parts += [
            (self._write_part(frame), True) for frame in updated_entries.iter_frames()
        ]
        self._save_index()

    def compact(self, scratch: SpillStore, *, only_if_fragmented: bool = False) -> None:
        """Rewrite the ledger without superseded entries."""
        if self._index.parts and not (only_if_fragmented and len(self._index.parts) <= _MAX_PARTS):
            self._index.parts = [
                (self._write_part(frame), False)
                for frame in self._load_all_columns(scratch).iter_frames()
            ]
            self._save_index()
        referenced_names = {
            self._index.unconfirmed,
            "index.json",
            *(name for name, _ in self._index.parts),
        }
        for path in self._directory.glob("*"):
            if path.name not in referenced_names:
                path.unlink()

    def _load_all_columns(self, scratch: SpillStore) -> Table:
        """Return the current entries with all stored columns."""
        schema = {
            name: dtype
            for path in self.list_paths()
            for name, dtype in atomic_files.read_schema(path).items()
        }
        empty_frame = pl.Schema(schema).to_frame()
        frames = (
            pl.concat([empty_frame, frame], how="diagonal").with_columns(_supersedes=supersedes)
            for (_, supersedes), frame in zip(
                self._index.parts, atomic_files.read_frames(self.list_paths()), strict=True
            )
        )
        return self._select_current_entries(frames, scratch).select(
            name for name in schema if "#" in name or name in ENTRY_SCHEMA
        )

    def _write_part(self, entries: pl.DataFrame) -> str:
        """Write `entries` to a new part, and return its file name."""
        name = f"{os.urandom(8).hex()}.parquet"
        atomic_files.write_frame(self._directory / name, entries)
        return name

    def _save_index(self) -> None:
        atomic_files.write_json(self._directory / "index.json", asdict(self._index))


def _normalize_frame(
    frame: pl.DataFrame, field_columns: Sequence[str], supersedes: bool
) -> pl.DataFrame:
    """Add `_supersedes`, and `field_columns` as strings, since their types can vary by run."""
    stored_names = [name for name in frame.columns if name not in ENTRY_SCHEMA]
    return frame.with_columns(
        *(
            pl.coalesce(
                *(
                    to_comparison_key(pl.col(stored_name), frame.schema[stored_name])
                    for stored_name in stored_names
                    if atomic_files.parse_column_name(stored_name) == column
                ),
                pl.lit(None, pl.String),
            ).alias(column)
            for column in field_columns
        ),
        _supersedes=supersedes,
    ).drop(stored_names)


def reconcile_entries(
    entries: pl.DataFrame, storage: Storage, output_root: str, sidecar_suffix: str
) -> pl.DataFrame:
    """Return the `entries` whose content or sidecar under `output_root` has the recorded
    SHA-256.

    A part that does not match keeps its previous hash, so the next run rewrites it.
    """

    def hash_target(target: str) -> str | None:
        try:
            return call_with_retry(compute_sha256, storage, output_root + target)
        except OSError, DocumentError:
            return None

    def hash_targets(targets: pl.Series) -> pl.Series:
        return pl.Series(map_with_threads(hash_target, targets.to_list()), dtype=pl.String)

    sidecar_paths = entries.select(get_sidecar_path(sidecar_suffix)).to_series()
    content_matches = (pl.col("content_hash") == hash_targets(entries["target"])).fill_null(False)
    checked_entries = entries.with_columns(
        _sidecar=(pl.col("_sidecar_hash") == hash_targets(sidecar_paths)).fill_null(False)
    ).with_columns(
        _content=IS_DIRECTORY | (IS_METADATA_ONLY & pl.col("_sidecar")) | content_matches
    )
    if_content_matches, if_sidecar_matches = pl.when("_content"), pl.when("_sidecar")
    return (
        checked_entries.filter(pl.col("_sidecar") | (pl.col("_content") & ~IS_DIRECTORY))
        .with_columns(
            if_content_matches.then(MTIME).alias(MTIME),
            if_sidecar_matches.then("_print").alias("_print"),
            content_hash=if_content_matches.then("content_hash").otherwise(OLD_CONTENT_HASH),
            _sidecar_hash=if_sidecar_matches.then("_sidecar_hash").otherwise(OLD_SIDECAR_HASH),
            _present=pl.col("_content") | pl.col(OLD_CONTENT_HASH).is_not_null(),
        )
        .select(entries.columns)
    )
