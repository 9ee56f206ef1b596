"""Lazy reader for OLE compound files.

olefile is unsuitable: it loads all allocation tables on open and reads streams whole. Each Office
file is opened twice (for its type and for its objects), and attachments can be of any size.
"""

import io
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO

from reshelve.content import ExtractionError
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    iter_byte_range,
    translate_parser_errors,
)

MAGIC = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
#: Fields: name, name length, type, colour, left, right, child, CLSID, start sector, size.
DIRECTORY_ENTRY = struct.Struct("<64sHBBIII16s20xIQ")
STORAGE, STREAM, ROOT = 1, 2, 5
#: Smaller streams are stored in the 64-byte sectors of the mini stream.
MINI_STREAM_CUTOFF_BYTES = 4096
_LAST_SECTOR = 0xFFFFFFFA
_CORRUPT_REASON = "the compound file is corrupt or truncated"


class Entry:
    """A storage or a stream."""

    def __init__(self, compound: CompoundFile, directory: bytes, index: int) -> None:
        name, name_length, entry_type, _, left, right, child, clsid, start, size = (
            DIRECTORY_ENTRY.unpack_from(directory, index * DIRECTORY_ENTRY.size)
        )
        self._compound, self._directory = compound, directory
        self._siblings, self._child = (left, right), child
        self.name: str = name[: max(name_length - 2, 0)].decode("utf-16-le", "replace")
        self.is_stream: bool = entry_type == STREAM
        self.clsid: bytes = clsid
        self.start: int = start
        # In files with 512-byte sectors, the upper 32 bits may be uninitialized.
        self.size: int = size & 0xFFFFFFFF if compound.sector_size == 512 else size

    @cached_property
    def children(self) -> dict[str, Entry]:
        """The child entries, keyed and sorted by lowercase name."""
        entries, entry_count, visited_indexes = (
            {},
            len(self._directory) // DIRECTORY_ENTRY.size,
            self._compound.visited_indexes,
        )
        pending_indexes = [] if self.is_stream else [self._child]
        while pending_indexes:
            if (index := pending_indexes.pop()) < entry_count and index not in visited_indexes:
                visited_indexes.add(index)
                entry = Entry(self._compound, self._directory, index)
                entries[entry.name.lower()] = entry
                pending_indexes += entry._siblings
        return dict(sorted(entries.items()))

    def get_validated_size(self) -> int:
        """Return `size` for use in allocation; raise `ExtractionError` if it exceeds the file
        size.
        """
        if self.size > self._compound.file_size:
            raise ExtractionError("failed", _CORRUPT_REASON)
        return self.size

    def iter_chunks(self) -> Iterator[bytes]:
        return self._compound.iter_stream_chunks(self)

    def read(self) -> bytes:
        return b"".join(self.iter_chunks())


class CompoundFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        header = file.read(512)
        #: Indexes of entries that have a parent. Prevents cycles in a corrupt directory.
        self.visited_indexes = {0}
        with translate_parser_errors(_CORRUPT_REASON):
            sector_shift, directory_start, self._mini_fat_start, difat_start = struct.unpack_from(
                "<30xH16xI8xI4xI", header
            )
            if not header.startswith(MAGIC) or sector_shift not in (9, 12):
                raise ExtractionError("failed", _CORRUPT_REASON)
            self.sector_size: int = 1 << sector_shift
            self._table_struct = struct.Struct(f"<{self.sector_size // 4}I")
            self._fat_sectors = list(struct.unpack_from("<109I", header, 76))
            self._next_difat_sector: int = difat_start
            self._fat_cache: dict[int, tuple[int, ...]] = {}
            self.root = Entry(self, self._read_chain(directory_start), 0)

    def _read_table_sector(self, sector: int) -> tuple[int, ...]:
        self._file.seek((sector + 1) * self.sector_size)
        return self._table_struct.unpack(
            self._file.read(self.sector_size).ljust(self.sector_size, b"\xff")
        )

    def _get_next_sector(self, sector: int) -> int:
        fat_index, index = divmod(sector, self.sector_size // 4)
        if fat_index not in self._fat_cache:
            while fat_index >= len(self._fat_sectors):
                *fat_sectors, self._next_difat_sector = self._read_table_sector(
                    self._next_difat_sector
                )
                self._fat_sectors += fat_sectors
            self._fat_cache[fat_index] = self._read_table_sector(self._fat_sectors[fat_index])
        return self._fat_cache[fat_index][index]

    def _iter_sector_runs(
        self, sector: int, get_next_sector: Callable[[int], int], sector_count: int
    ) -> Iterator[range]:
        """Yield the chain from `sector` as contiguous ranges, stopping at end of file or a
        cycle.
        """
        remaining_sectors, max_run_length = sector_count, CHUNK_BYTES // self.sector_size
        while sector < min(sector_count, _LAST_SECTOR) and remaining_sectors > 0:
            run_start, end = sector, sector + 1
            while (
                (sector := get_next_sector(sector)) == end
                and end - run_start < max_run_length
                and end < sector_count
            ):
                end += 1
            remaining_sectors -= end - run_start
            yield range(run_start, end)

    def _iter_chain_chunks(self, start: int) -> Iterator[bytes]:
        for run in self._iter_sector_runs(
            start, self._get_next_sector, (self.file_size - 1) // self.sector_size
        ):
            offset = (run.start + 1) * self.sector_size
            yield from iter_byte_range(
                self._file, offset, min(len(run) * self.sector_size, self.file_size - offset)
            )

    def _read_chain(self, start: int) -> bytes:
        return b"".join(self._iter_chain_chunks(start))

    @cached_property
    def _mini_stream(self) -> tuple[tuple[int, ...], bytes]:
        """The mini FAT and the content of the mini stream."""
        table = self._read_chain(self._mini_fat_start)
        return struct.unpack_from(f"<{len(table) // 4}I", table), self._read_chain(self.root.start)

    def iter_stream_chunks(self, entry: Entry) -> Iterator[bytes]:
        if not entry.is_stream or not (remaining_bytes := entry.size):
            return
        if remaining_bytes >= MINI_STREAM_CUTOFF_BYTES:
            chunks = self._iter_chain_chunks(entry.start)
        else:
            table, data = self._mini_stream
            runs = self._iter_sector_runs(entry.start, table.__getitem__, len(table))
            chunks = (data[run.start * 64 : run.stop * 64] for run in runs)
        for chunk in chunks:
            yield chunk[:remaining_bytes]
            if (remaining_bytes := remaining_bytes - len(chunk)) <= 0:
                return
        raise ExtractionError("failed", _CORRUPT_REASON)
