"""Atomic, durable file I/O for the history, with owner-only permissions."""

import io
import json
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from reshelve.table import Table
from reshelve.table.fields import get_column_name, get_field_columns
from reshelve.table.spill import SpillStore

TEMPORARY_SUFFIX = ".tmp"
_ROW_GROUP_SIZE = 65_536


def ensure_directory(directory: Path) -> Path:
    """Create `directory` and its missing parents with mode 0o700, and return it."""
    if not directory.is_dir():
        ensure_directory(directory.parent)
        directory.mkdir(0o700, exist_ok=True)
        _sync_directory(directory.parent)
    return directory


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Atomically replace `path` with `data`, and sync the file and its directory."""
    temporary_path = ensure_directory(path.parent) / f"{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}"
    try:
        with open(
            temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode())


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`, or None if the file does not exist."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


def write_frame(path: Path, frame: pl.DataFrame) -> None:
    buffer = io.BytesIO()
    frame.write_parquet(
        buffer, compression_level=1, statistics=False, row_group_size=_ROW_GROUP_SIZE
    )
    write_bytes(path, buffer.getbuffer())


def write_parts(directory: Path, stem: str, frames: Iterable[pl.DataFrame]) -> list[Path]:
    """Write `frames` to numbered Parquet files named after `stem`, and return their paths."""
    paths = []
    # Small parts keep the buffers small: allocating memory costs more than writing does.
    slices = (
        part
        for whole_frame in frames
        for part in (
            whole_frame.iter_slices(2 * _ROW_GROUP_SIZE) if whole_frame.height else [whole_frame]
        )
    )
    for index, frame in enumerate(slices):
        paths.append(directory / f"{stem}-{index:05}.parquet")
        write_frame(paths[-1], frame)
    return paths


def list_parts(directory: Path, stem: str = "*") -> list[Path]:
    """Return the sorted paths of the Parquet parts in `directory` that match `stem`."""
    return sorted(directory.glob(f"{stem}-*.parquet"))


def read_frames(
    paths: Iterable[Path], columns: Sequence[str] | None = None
) -> Iterator[pl.DataFrame]:
    for path in paths:
        with path.open("rb") as file:
            yield pl.read_parquet(file, columns=None if columns is None else list(columns))


def read_schema(path: Path) -> pl.Schema:
    with path.open("rb") as file:
        return pl.Schema(pl.read_parquet_schema(file))


def build_stored_field_names(schema: pl.Schema) -> dict[str, str]:
    """Map the stored name of each field column in `schema` to the column's name.

    SQL is case-insensitive and requires one type per name, so the stored name ends with a letter
    for the value shape (list, time or plain) and a checksum of the name and type.
    """
    names = {}
    for column in get_field_columns(schema).values():
        dtype = schema[column]
        inner = dtype.inner if isinstance(dtype, pl.List) else dtype
        shape = "t" if isinstance(inner, pl.Datetime) else "j" if inner.is_nested() else "p"
        shape = shape.upper() if isinstance(dtype, pl.List) else shape
        names[f"{column}#{shape}{zlib.crc32(f'{column} {dtype}'.encode()):08x}"] = column
    return names


def parse_column_name(stored_name: str) -> str:
    """Return the column name for `stored_name`; the inverse of `build_stored_field_names`."""
    name = stored_name.rpartition("#")[0]
    # In format 1, reason_code was not reserved and could be the column of a field.
    return get_column_name(name) if name == "reason_code" else name or stored_name


class TableFile:
    """One table, stored as Parquet parts in `directory` and replaced atomically."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load(self, scratch: SpillStore) -> Table | None:
        paths = self.list_paths()
        return Table.of(read_frames(paths), scratch) if paths else None

    def list_paths(self) -> list[Path]:
        return [self._directory / name for name in read_json(self._directory / "parts.json") or ()]

    def save(self, table: Table) -> None:
        paths = write_parts(self._directory, os.urandom(4).hex(), table.iter_frames())
        write_json(self._directory / "parts.json", [path.name for path in paths])
        for path in set(list_parts(self._directory)) - set(paths):
            path.unlink()

    def clear(self) -> None:
        (self._directory / "parts.json").unlink(missing_ok=True)
        shutil.rmtree(self._directory, ignore_errors=True)
