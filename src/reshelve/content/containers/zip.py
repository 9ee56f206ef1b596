"""Zip archives.

`zipfile` is unsuitable: it loads the whole central directory, decompresses bzip2 and LZMA without a
size limit, and rejects a truncated archive or one with an incorrectly encoded name.
"""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import IO, Any, NamedTuple

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    iter_byte_range,
    open_chunk_stream,
    translate_parser_errors,
)
from reshelve.errors import format_install_hint

_CENTRAL_HEADER = struct.Struct("<4s4xHHIIIIHHH8xI")
_LOCAL_HEADER = struct.Struct("<4s2xHHIIIIHH")
_ENCRYPTED_FLAG, DATA_DESCRIPTOR_FLAG, UTF8_FLAG = 1, 8, 0x800
_STORED, _DEFLATE, _DEFLATE64, _BZIP2, _LZMA, _XZ = 0, 8, 9, 12, 14, 95
_ZIP64, _UNIX_TIME, _UNICODE_NAME = 1, 0x5455, 0x7075
_ZIP64_SENTINEL = 0xFFFFFFFF
_CORRUPT_REASON = "the zip archive is corrupt or truncated"


class Entry(NamedTuple):
    name: bytes
    flags: int
    method: int
    dos_timestamp: int
    crc: int
    compressed_size: int
    size: int
    offset: int
    extra: bytes

    @property
    def is_directory(self) -> bool:
        return not self.size and self.name.endswith((b"/", b"\\"))


def iter_zip_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    if _find_central_directory(file):
        for entry in _iter_readable_entries(file):
            if not entry.is_directory:
                declare_size(1, entry.size)
    for entry in iter_zip_entries(file):
        if not entry.is_directory:
            yield Member(
                decode_entry_name(entry, settings),
                _parse_modified_time(entry),
                open_entry(file, entry),
            )


def iter_metadata_text(file: IO[bytes], settings: ExtractionOptions) -> Iterator[str]:
    """Yield the names of empty directories and the archive comment, which no member contains."""
    sorted_names = sorted(
        (decode_entry_name(entry, settings), entry.is_directory)
        for entry in _iter_readable_entries(file)
    )
    for (name, is_directory), (next_name, _) in pairwise([*sorted_names, ("", False)]):
        if is_directory and not next_name.startswith(name):
            yield name
    file.seek(max(file.seek(0, io.SEEK_END) - 65_557, 0))
    _, signature, end_record = file.read().rpartition(b"PK\5\6")
    if signature and (comment_length := int.from_bytes(end_record[16:18], "little")):
        yield decode_unflagged_name(end_record[18 : 18 + comment_length], settings, "cp437")


def _iter_readable_entries(file: IO[bytes]) -> Iterator[Entry]:
    with suppress(ExtractionError):
        yield from iter_zip_entries(file)


def iter_zip_entries(file: IO[bytes]) -> Iterator[Entry]:
    """Yield the entries of `file`; if it is corrupt, raise `ExtractionError` after the readable
    ones.
    """
    with translate_parser_errors(_CORRUPT_REASON):
        if (location := _find_central_directory(file)) is None:
            yield from _scan_local_headers(file)
            raise ExtractionError("failed", _CORRUPT_REASON)
        start, size, prefix_size = location
        central_directory = open_chunk_stream(iter_byte_range(file, start, size))
        while (header := central_directory.read(_CENTRAL_HEADER.size)).startswith(b"PK\1\2"):
            _, *fields, name_length, extra_length, comment_length, offset = _CENTRAL_HEADER.unpack(
                header
            )
            variable_fields = central_directory.read(name_length + extra_length + comment_length)
            entry = Entry._make(
                (
                    variable_fields[:name_length],
                    *fields,
                    offset,
                    variable_fields[name_length : name_length + extra_length],
                )
            )
            if _ZIP64_SENTINEL in (entry.compressed_size, entry.size, offset):
                entry = _apply_zip64_fields(entry)
            yield entry._replace(offset=entry.offset + prefix_size) if prefix_size else entry
        if header and not header.startswith(b"PK"):
            raise ExtractionError("failed", _CORRUPT_REASON)


def _find_central_directory(file: IO[bytes]) -> tuple[int, int, int] | None:
    """Return the central directory's (offset, size, bytes prepended to the archive), or None."""
    file_size = file.seek(0, io.SEEK_END)
    for tail_size in (256, 1 << 17):
        file.seek(window_offset := max(file_size - tail_size, 0))
        tail = file.read(tail_size)
        index = len(tail) - 18
        while (index := tail.rfind(b"PK\5\6", 0, max(index, 0))) >= 0:
            size, declared_offset = struct.unpack_from("<II", tail, index + 12)
            end = window_offset + index
            file.seek(max(end - 76, 0))
            if (zip64_data := file.read(76)).startswith(b"PK\6\6") and len(zip64_data) == 76:
                (size, declared_offset), end = struct.unpack_from("<QQ", zip64_data, 40), end - 76
            if size > end or (not size and end):
                continue
            prefix_size = end - size - declared_offset
            # If the archive is truncated, the last end record may belong to a stored inner zip.
            file.seek(0)
            if prefix_size and file.read(4) == b"PK\3\4":
                file.seek(min(declared_offset, file_size))
                if file.read(4) == b"PK\1\2":
                    return declared_offset, size, 0
                continue
            file.seek(end - size)
            if not size or file.read(4) == b"PK\1\2":
                return end - size, size, prefix_size
    return None


def _scan_local_headers(file: IO[bytes]) -> Iterator[Entry]:
    """Yield entries from the local headers, for an archive without a central directory."""
    file.seek(offset := 0)
    while (header := file.read(_LOCAL_HEADER.size)).startswith(b"PK\3\4"):
        _, *fields, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        entry = _apply_zip64_fields(
            Entry._make((file.read(name_length), *fields, offset, file.read(extra_length)))
        )
        start = file.tell()
        offset = start + entry.compressed_size
        if entry.flags & DATA_DESCRIPTOR_FLAG:
            entry, offset = _read_data_descriptor(file, entry, start)
        yield entry
        file.seek(offset)


def _read_data_descriptor(file: IO[bytes], entry: Entry, start: int) -> tuple[Entry, int]:
    """Return `entry` updated from its data descriptor, and the offset of the next header."""
    window_offset = start
    while len(window := file.read(CHUNK_BYTES + 28)) >= 16:
        index = -1
        while 0 <= (index := window.find(b"PK\7\b", index + 1)) < CHUNK_BYTES:
            for layout in ("<4xIII", "<4xIQQ"):
                end = index + struct.calcsize(layout)
                if end <= len(window) and b"PK".startswith(window[end : end + 2]):
                    crc, compressed_size, size = struct.unpack_from(layout, window, index)
                    if compressed_size == window_offset + index - start:
                        return entry._replace(
                            crc=crc, compressed_size=compressed_size, size=size
                        ), window_offset + end
        file.seek(window_offset := window_offset + CHUNK_BYTES)
    raise ExtractionError("failed", _CORRUPT_REASON)


def _get_extra_field(entry: Entry, field_id: int) -> bytes:
    index = 0
    while index + 4 <= len(entry.extra):
        current_id, size = struct.unpack_from("<HH", entry.extra, index)
        if current_id == field_id:
            return entry.extra[index + 4 : index + 4 + size]
        index += 4 + size
    return b""


def _apply_zip64_fields(entry: Entry) -> Entry:
    zip64_data = io.BytesIO(_get_extra_field(entry, _ZIP64))
    size, compressed_size, offset = (
        int.from_bytes(zip64_data.read(8), "little") or value if value == _ZIP64_SENTINEL else value
        for value in (entry.size, entry.compressed_size, entry.offset)
    )
    return entry._replace(size=size, compressed_size=compressed_size, offset=offset)


def decode_entry_name(entry: Entry, settings: ExtractionOptions) -> str:
    unicode_field = _get_extra_field(entry, _UNICODE_NAME)
    if entry.flags & UTF8_FLAG:
        name = entry.name.decode(errors="replace")
    elif unicode_field[1:5] == struct.pack("<I", zlib.crc32(entry.name)):
        name = unicode_field[5:].decode(errors="replace")
    else:
        name = decode_unflagged_name(entry.name, settings, "cp437")
    return name.replace("\\", "/")


def decode_unflagged_name(name: bytes, settings: ExtractionOptions, fallback_encoding: str) -> str:
    """Decode `name` as `settings.code_page`, else as UTF-8, else as `fallback_encoding`."""
    # macOS and Unix write UTF-8 without the flag, and other encodings are rarely valid UTF-8.
    for encoding in filter(None, (settings.code_page, "utf-8")):
        with suppress(UnicodeDecodeError):
            return name.decode(encoding)
    return name.decode(fallback_encoding)


def _parse_modified_time(entry: Entry) -> datetime | None:
    unix_field = _get_extra_field(entry, _UNIX_TIME)
    if len(unix_field) >= 5 and unix_field[0] & 1:
        return datetime.fromtimestamp(int.from_bytes(unix_field[1:5], "little"), UTC)
    # A DOS timestamp has no time zone. Assuming UTC makes the result machine-independent.
    dos_date, dos_time = divmod(entry.dos_timestamp, 1 << 16)
    try:
        date = 1980 + (dos_date >> 9), dos_date >> 5 & 15, dos_date & 31
        return datetime(*date, dos_time >> 11, dos_time >> 5 & 63, (dos_time & 31) * 2, tzinfo=UTC)
    except ValueError:
        return None


def open_entry(file: IO[bytes], entry: Entry) -> IO[bytes] | ExtractionError:
    return _get_unreadable_error(entry) or open_chunk_stream(iter_entry_chunks(file, entry))


def _get_unreadable_error(entry: Entry) -> ExtractionError | None:
    """Return the error if `entry` is encrypted or its compression is unsupported, else None."""
    if entry.flags & _ENCRYPTED_FLAG:
        return ExtractionError("encrypted", "the member is password-protected")
    if entry.method == _DEFLATE64:
        from importlib.util import find_spec

        if not find_spec("inflate64"):
            return ExtractionError(
                "unsupported",
                f"Deflate64 requires an optional dependency; {format_install_hint('7z')}",
            )
    elif entry.method not in (_STORED, _DEFLATE, _BZIP2, _LZMA, _XZ):
        return ExtractionError(
            "unsupported", f"zip compression method {entry.method} is not supported"
        )
    return None


def iter_entry_chunks(file: IO[bytes], entry: Entry) -> Iterator[bytes]:
    if error := _get_unreadable_error(entry):
        raise error
    with translate_parser_errors("the member is corrupt"):
        file.seek(entry.offset)
        signature, *_, name_length, extra_length = _LOCAL_HEADER.unpack(
            file.read(_LOCAL_HEADER.size)
        )
        if signature != b"PK\3\4":
            raise ValueError("invalid local header signature")
        crc = size = 0
        for chunk in _decompress_entry(
            file, entry, entry.offset + _LOCAL_HEADER.size + name_length + extra_length
        ):
            crc, size = zlib.crc32(chunk, crc), size + len(chunk)
            # Old writers overflow the 32-bit size field, so only a large member may exceed it.
            if size > entry.size and entry.compressed_size < _ZIP64_SENTINEL // 1100:
                raise ValueError("decompressed size exceeds the declared size")
            yield chunk
        if crc != entry.crc:
            raise ValueError("CRC-32 mismatch")


def inflate_chunks(
    compressed_chunks: Iterable[bytes], window_bits: int = zlib.MAX_WBITS
) -> Iterator[bytes]:
    inflater = zlib.decompressobj(window_bits)
    for chunk in compressed_chunks:
        while not inflater.eof and (output := inflater.decompress(chunk, CHUNK_BYTES)):
            yield output
            chunk = inflater.unconsumed_tail


def _decompress_entry(file: IO[bytes], entry: Entry, start: int) -> Iterator[bytes]:
    compressed_chunks = iter_byte_range(file, start, entry.compressed_size)
    if entry.method == _STORED:
        yield from compressed_chunks
    elif entry.method == _DEFLATE:
        yield from inflate_chunks(compressed_chunks, -zlib.MAX_WBITS)
    elif entry.method == _DEFLATE64:
        import inflate64

        # inflate64 has no output limit, so it is given small input chunks.
        inflater, source = inflate64.Inflater(), open_chunk_stream(compressed_chunks)
        yield from map(inflater.inflate, iter(lambda: source.read(4096), b""))
    else:
        import bz2
        import lzma

        source = open_chunk_stream(compressed_chunks)
        decompressor: Any = (
            bz2.BZ2Decompressor() if entry.method == _BZIP2 else lzma.LZMADecompressor()
        )
        if entry.method == _LZMA:
            decompressor.decompress(source.read(9)[4:] + struct.pack("<q", -1))
        while not decompressor.eof:
            chunk = source.read(CHUNK_BYTES) if decompressor.needs_input else b""
            if decompressor.needs_input and not chunk:
                return
            yield decompressor.decompress(chunk, CHUNK_BYTES)
