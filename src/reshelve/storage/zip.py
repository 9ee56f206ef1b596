"""Local storage that presents selected zip files as directories."""

import errno
import io
import os
import re
import stat
import struct
import threading
import time
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, NamedTuple

from reshelve.errors import DocumentError, ErrorCode
from reshelve.storage import RECORD, FileStat, Listing
from reshelve.storage.local import LocalStorage, to_native_path
from reshelve.storage.spelling import decode_path, encode_path
from reshelve.storage.statx import MODE_OFFSET, find_indexes_by_type

_CHUNK_BYTES = 1 << 18
_UTF_8_FLAG = 0x800
_MAX_CACHED_MEMBERS = 300_000
#: The local file header, which ends with the lengths of the name and extra fields.
_LOCAL_HEADER = struct.Struct("<26xHH")
_MIN_DATE, _MAX_DATE = (1980, 1, 1, 0, 0, 0), (2107, 12, 31, 23, 59, 58)
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    struct.error,
    ValueError,
)


class _ZipIndex(NamedTuple):
    #: By path. A directory's path ends with a slash, and it may have no entry.
    members: dict[str, zipfile.ZipInfo]
    #: The names in each directory.
    children: dict[str, dict[str, None]]
    duplicate_paths: set[str]
    #: The permission mask that the zip file's own mode imposes on its members.
    mask: int


_index_cache: dict[tuple[str, FileStat | None], _ZipIndex] = {}
_index_cache_lock = threading.Lock()


def _get_index(archive: str, file_stat: FileStat | None) -> _ZipIndex:
    """Return the index of `archive` from a bounded cache, since a walk interleaves many zips."""
    if (index := _index_cache.get((archive, file_stat))) is None:
        with _index_cache_lock:
            while (
                sum(len(cached_index.members) + 100 for cached_index in _index_cache.values())
                > _MAX_CACHED_MEMBERS
            ):
                del _index_cache[next(iter(_index_cache))]
            index = _index_cache[archive, file_stat] = _index_cache.get(
                (archive, file_stat)
            ) or _read_index(archive)
    return index


def _read_index(archive: str) -> _ZipIndex:
    try:
        with open(to_native_path(archive), "rb") as file, zipfile.ZipFile(file) as zip_file:
            is_public = os.fstat(file.fileno()).st_mode & 0o44 == 0o44
            index = _ZipIndex({}, {"": {}}, set(), 0o777 if is_public else 0o700)
            entries = zip_file.infolist()
    except _CORRUPTION_ERRORS as error:
        raise OSError(errno.EINVAL, f"the file is not a valid zip ({error})") from None
    for entry in entries:
        path = entry.filename
        if not entry.flag_bits & _UTF_8_FLAG and not path.isascii():
            # Info-ZIP on Linux writes UTF-8 names without setting the flag.
            with suppress(UnicodeError):
                path = path.encode("cp437").decode()
        path = re.sub(r"/(?:\.?/)+", "/", "/" + path.replace("\\", "/"))[1:]
        if path in index.members and not entry.is_dir():
            index.duplicate_paths.add(path)
        index.members[path] = entry
        if path.endswith("/"):
            index.children.setdefault(path, {})
        while path:
            name_start = path.rfind("/", 0, -1) + 1
            siblings = index.children.setdefault(path[:name_start], {})
            is_indexed, siblings[path[name_start:]] = bool(siblings), None
            path = "" if is_indexed else path[:name_start]
    return index


def _get_member_mode(entry: zipfile.ZipInfo | None, is_directory: bool) -> int:
    stored_mode = entry.external_attr >> 16 if entry else 0
    file_type = stat.S_IFDIR if is_directory else stat.S_IFMT(stored_mode) or stat.S_IFREG
    return file_type | (stored_mode & 0o777 or (0o755 if is_directory else 0o644))


def _get_member_stat(entry: zipfile.ZipInfo | None) -> FileStat:
    """Return the stat of `entry`. Its CRC replaces the ctime, which members lack."""
    if entry is None:
        return FileStat(0, 0, 0)
    minute_start = _get_hour_timestamp(*entry.date_time[:4]) + 60 * entry.date_time[4]
    return FileStat(entry.file_size, (minute_start + entry.date_time[5]) * 10**9, entry.CRC)


@lru_cache(200_000)
def _get_hour_timestamp(year: int, month: int, day: int, hour: int) -> int:
    return int(time.mktime((year, month, day, hour, 0, 0, 0, 0, -1)))


def _iter_member_chunks(archive: str, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the content of `entry` in `archive`.

    `ZipFile.open` would re-read the central directory, or need the zip to stay open.
    """
    if entry.flag_bits & 1:
        raise DocumentError("the zip member is encrypted", ErrorCode.READ_FAILED)
    try:
        with open(to_native_path(archive), "rb") as file:
            file.seek(entry.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
            member, remaining_bytes = zipfile.ZipExtFile(file, "r", entry), entry.file_size
            while chunk := member.read(_CHUNK_BYTES):
                remaining_bytes -= len(chunk)
                yield chunk
            if remaining_bytes:
                raise EOFError
    except _CORRUPTION_ERRORS:
        raise DocumentError("the zip is corrupt", ErrorCode.READ_FAILED) from None


class ZipStorage(LocalStorage):
    """Lists, reads and removes zip members like files. `repack` adds members."""

    def __init__(self, archive_pattern: str) -> None:
        """`archive_pattern` is a regex that matches the locations of the zips."""
        super().__init__()
        self._archive_pattern = re.compile(f"(?:{archive_pattern})(?=/)")
        self._removed: dict[str, set[str]] = defaultdict(set)

    def _resolve_member(self, location: str) -> tuple[str, _ZipIndex, str] | None:
        """Return the zip that contains `location`, its index and the member path, or None."""
        match = self._archive_pattern.match(location)
        if match is None:
            return None
        archive, path = match[0], encode_path(location[match.end() + 1 :]).decode()
        return archive, _get_index(archive, super().stamp(archive)), path

    def is_archive(self, location: str) -> bool:
        return bool(self._archive_pattern.match(location + "/"))

    def list(self, folder: str, only: Sequence[bytes] | None = None) -> Listing:
        if (resolved_member := self._resolve_member(folder)) is None:
            return self._mark_archives_as_directories(folder, super().list(folder, only))
        _, index, path = resolved_member
        names: list[bytes] = []
        records, errors = [], {}
        for name in _get_children(index, path):
            entry = index.members.get(path + name)
            size, mtime, ctime = _get_member_stat(entry)
            mode = _get_member_mode(entry, name.endswith("/")) & (index.mask | ~0o777)
            if path + name in index.duplicate_paths or f"{path}{name}/" in index.children:
                errors[len(names)] = "the zip contains two members with the same name"
            names.append(name.removesuffix("/").encode())
            times = (0, 0, *divmod(ctime, 10**9), *divmod(mtime, 10**9))
            records.append(RECORD.pack(0, 0, 0, mode, 0, size, *times))
        return Listing(names, b"".join(records), {}, errors)

    def _mark_archives_as_directories(self, directory: str, listing: Listing) -> Listing:
        records = bytearray(listing.records)
        for entry_index in find_indexes_by_type(stat.S_IFREG, listing.records):
            name = listing.names[entry_index]
            if name[-4:].lower() == b".zip" and self.is_archive(directory + decode_path(name)):
                struct.pack_into(
                    "<H", records, entry_index * RECORD.size + MODE_OFFSET, stat.S_IFDIR | 0o755
                )
        return listing._replace(records=bytes(records))

    def names(self, folder: str) -> tuple[Sequence[bytes], Sequence[bytes]]:
        if (resolved_member := self._resolve_member(folder)) is None:
            directories, others = super().names(folder)
            zips = {name for name in others if self.is_archive(folder + decode_path(name))}
            return [*directories, *zips], [name for name in others if name not in zips]
        names = [name.encode() for name in _get_children(*resolved_member[1:])]
        return [entry_name[:-1] for entry_name in names if entry_name[-1:] == b"/"], [
            entry_name for entry_name in names if entry_name[-1:] != b"/"
        ]

    def stamp(self, location: str) -> FileStat | None:
        try:
            resolved_member = self._resolve_member(location)
        except FileNotFoundError:
            return None
        if resolved_member is None:
            return super().stamp(location)
        _, index, path = resolved_member
        exists = path in index.members or path in index.children or path + "/" in index.children
        return _get_member_stat(index.members.get(path)) if exists else None

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        if (resolved_member := self._resolve_member(location)) is None:
            yield from super().read(location, expect, limit)
            return
        archive, index, path = resolved_member
        if (entry := index.members.get(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "no such member in the zip")
        if expect is not None and tuple(expect) != _get_member_stat(entry):
            raise DocumentError(
                "the file changed after it was examined; run the job again",
                ErrorCode.SOURCE_CHANGED,
            )
        remaining_bytes = entry.file_size + 1 if limit is None else limit
        for chunk in _iter_member_chunks(archive, entry):
            yield chunk[:remaining_bytes]
            if (remaining_bytes := remaining_bytes - len(chunk)) <= 0:
                return

    def remove(self, location: str) -> None:
        """Remove `location`. Members are removed by the next `flush`, to rewrite each zip once."""
        if (resolved_member := self._resolve_member(location)) is None:
            return super().remove(location)
        archive, index, path = resolved_member
        if archive not in self._removed:
            # The remaining members must be copied later, so detect unreadable ones now.
            for entry in index.members.values():
                deque(_iter_member_chunks(archive, entry), 0)
        removed_members = self._removed[archive]
        if any(path + name not in removed_members for name in index.children.get(path, ())):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        return removed_members.add(path)

    def flush(self, folder: str) -> None:
        while self._removed:
            archive, removed_members = self._removed.popitem()
            file_stat = super().stamp(archive)
            if _get_index(archive, file_stat).members.keys() <= removed_members:
                super().remove(archive)
            elif removed_members:
                parent, _, name = archive.rpartition("/")
                super().remove(new_location := f"{parent}/.{name}.new")
                repack(archive, new_location, {}, removed_members)
                super().flush(folder)
                self.publish(new_location, archive, file_stat)
        super().flush(folder)


def _get_children(index: _ZipIndex, directory: str) -> Collection[str]:
    if directory not in index.children:
        raise FileNotFoundError(errno.ENOENT, "no such directory in the zip")
    return index.children[directory]


class Member(NamedTuple):
    """A file or directory to add to a zip."""

    mode: int
    date: tuple[int, int, int, int, int, int] = _MIN_DATE
    size: int = 0
    checksum: int = 0
    chunks: Iterable[bytes] = ()


class MemberBuffer:
    """Buffers pending zip members in one file, which is much faster than one file per member."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._end, self._lock = file, 0, threading.Lock()
        self.members: dict[str, Member] = {}

    def write(
        self, location: str, chunks: Iterable[bytes], mode: int, mtime: int | None = None
    ) -> None:
        spans, size, checksum = [], 0, 0
        for chunk in chunks:
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            with self._lock:
                spans.append((self._end, len(chunk)))
                self._end += self._file.write(chunk)
        date = _MIN_DATE
        if mtime is not None:
            seconds = min(max(mtime // 10**9, 0), 2**33)
            date = min(max(time.localtime(seconds)[:6], _MIN_DATE), _MAX_DATE)
        self.members[location] = Member(
            stat.S_IFREG | mode, date, size, checksum, self._read_spans(spans)
        )

    def remove(self, location: str) -> None:
        self.members.pop(location, None)

    def _read_spans(self, spans: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        for start, length in spans:
            self._file.seek(start)
            yield self._file.read(length)


def repack(
    old_location: str | None,
    new_location: str,
    added: Mapping[str, Member],
    removed: Collection[str] = (),
) -> None:
    """Write `new_location` with the members of `old_location`, plus `added`, minus `removed`.

    Members are stored uncompressed, since most documents are already compressed. The zip is
    world-readable only if all its members are.
    """
    old_entries = (
        _get_index(old_location, LocalStorage().stamp(old_location)).members if old_location else {}
    )
    members = {
        path: Member(
            _get_member_mode(old_entry, old_entry.is_dir()),
            old_entry.date_time,
            old_entry.file_size,
            old_entry.CRC,
            _iter_member_chunks(old_location, old_entry),
        )
        for path, old_entry in old_entries.items()
        if old_location and path not in removed
    } | dict(added)
    is_public = all(member.mode & 0o44 == 0o44 for member in members.values())
    opener = partial(os.open, mode=0o644 if is_public else 0o600)
    with (
        open(to_native_path(new_location), "xb", _CHUNK_BYTES, opener=opener) as file,
        zipfile.ZipFile(file, "w") as zip_file,
    ):
        for path, member in sorted(members.items()):
            entry = zipfile.ZipInfo(path, member.date)
            entry.external_attr, entry.CRC = member.mode << 16, member.checksum
            entry.file_size = entry.compress_size = member.size
            # `ZipFile.open` would seek back to each header to write values that are already known
            # here.
            entry.header_offset = zip_file.start_dir
            zip_file.start_dir += file.write(entry.FileHeader()) + sum(
                map(file.write, member.chunks)
            )
            zip_file.filelist.append(entry)
