"""7z archives.

py7zr parses the headers and decompresses. Its extraction API is push-based and renames duplicate
names, so this module reads from its decompressors directly.
"""

import io
import zlib
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, cast

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    open_chunk_stream,
    translate_parser_errors,
)
from reshelve.content.dates import parse_filetime
from reshelve.errors import format_install_hint

_AES = b"\x06\xf1\x07\x01"
_ENCRYPTED_REASON = "the member is password-protected"


class _UnnamedFile(io.IOBase):
    """Hides `file.name`, which py7zr would use as the name of an unnamed member."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


class _SolidBlock:
    """Members that are compressed as one stream and must be read sequentially."""

    def __init__(
        self, file: IO[bytes], block_header: Any, start: int, compressed_size: int
    ) -> None:
        from py7zr import UnsupportedCompressionMethodError

        self._file, self._offset, self._header = file, start, block_header
        self._needs_input = True
        self._output_offset = self._next_member_offset = 0
        self.error = None
        if any(coder["method"] == _AES for coder in block_header.coders):
            self.error = ExtractionError("encrypted", _ENCRYPTED_REASON)
            return
        try:
            self._decompressor = block_header.get_decompressor(compressed_size)
        except UnsupportedCompressionMethodError:
            self.error = ExtractionError(
                "unsupported", "the member's 7z compression method is not supported"
            )

    def read(self, size: int) -> bytes:
        """Supply input to py7zr, limiting `size` because it reads and buffers on every call."""
        self._file.seek(self._offset)
        data = self._file.read(min(size, 1 << 16 if self._needs_input else 16))
        self._offset += len(data)
        return data

    def _decompress_until(self, end: int) -> Iterator[bytes]:
        while self._output_offset < end:
            requested_size, previous_offset, needed_input = (
                min(CHUNK_BYTES, end - self._output_offset),
                self._offset,
                self._needs_input,
            )
            chunk = self._decompressor.decompress(self, requested_size)
            if not chunk and self._offset == previous_offset and needed_input:
                raise ExtractionError("failed", "the 7z archive is corrupt or truncated")
            self._needs_input = len(chunk) < requested_size
            self._output_offset += len(chunk)
            yield chunk

    def open_next_member(self, size: int, expected_crc: int | None) -> IO[bytes]:
        start, self._next_member_offset = self._next_member_offset, self._next_member_offset + size
        return open_chunk_stream(self._iter_verified_chunks(start, start + size, expected_crc))

    def _iter_verified_chunks(
        self, start: int, end: int, expected_crc: int | None
    ) -> Iterator[bytes]:
        for _ in self._decompress_until(start):
            pass
        actual_crc = 0
        for chunk in self._decompress_until(end):
            actual_crc = zlib.crc32(chunk, actual_crc)
            yield chunk
        if expected_crc not in (None, actual_crc):
            raise ExtractionError("failed", "the member is corrupt")

    def close(self) -> None:
        # Release the decompressor, whose dictionary uses many megabytes.
        self._header.decompressor = self._decompressor = None


def iter_7z_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    try:
        import py7zr
    except ImportError:
        raise ExtractionError(
            "unsupported", f"7z requires an optional dependency; {format_install_hint('7z')}"
        ) from None
    try:
        archive: Any = py7zr.SevenZipFile(cast(BinaryIO, _UnnamedFile(file)))
    except py7zr.PasswordRequired:
        raise ExtractionError("encrypted", "the 7z archive is password-protected") from None
    entries = [entry for entry in archive.files if not entry.is_directory]
    declare_size(len(entries), sum(entry.uncompressed for entry in entries))
    block_ranges, block, block_header = _locate_blocks(archive), None, None
    for entry in entries:
        content: IO[bytes] | ExtractionError = open_chunk_stream(())
        if not entry.emptystream:
            if block is None or entry.folder is not block_header:
                if block:
                    block.close()
                block_header = entry.folder
                with translate_parser_errors("the 7z archive is corrupt"):
                    block = _SolidBlock(file, block_header, *block_ranges[id(block_header)])
            content = block.error or block.open_next_member(entry.uncompressed, entry.crc32)
        if not entry.is_symlink:
            yield Member(entry.filename, parse_filetime(entry.lastwritetime or 0), content)


def _locate_blocks(archive: Any) -> dict[int, tuple[int, int]]:
    """Map the `id` of each block header in `archive` to its (offset, compressed size)."""
    if (streams := archive.header.main_streams) is None:
        return {}
    block_ranges, index, sizes = {}, 0, streams.packinfo.packsizes
    start = archive.afterheader + streams.packinfo.packpos
    for block_header in streams.unpackinfo.folders:
        stream_count = max(len(block_header.packed_indices), 1)
        compressed_size = sum(sizes[index : index + stream_count])
        block_ranges[id(block_header)] = start, compressed_size
        start, index = start + compressed_size, index + stream_count
    return block_ranges
