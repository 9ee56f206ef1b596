"""Tar archives, and single files or tars compressed by gzip, bzip2 or xz."""

import bz2
import gzip
import io
import lzma
import tarfile
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Any, Self, cast

from reshelve.content import ExtractionError, ExtractionOptions, Member, type_detection
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    iter_file_chunks,
    open_chunk_stream,
)
from reshelve.content.containers.zip import decode_unflagged_name


class _StrictTarInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # By default, tarfile treats an invalid header as the end of the archive.
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise ExtractionError("failed", "the tar archive is corrupt or truncated") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        # tarfile loads long names and extended attributes into memory with no size limit.
        if self.type in b"LKxgX" and self.size > 16 * CHUNK_BYTES:
            raise ExtractionError("failed", "the tar archive is corrupt")
        return cast(Any, super())._proc_member(archive)


def iter_tar_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    with tarfile.TarFile(fileobj=file, tarinfo=_StrictTarInfo, encoding="utf-8") as tar:
        while header := tar.next():
            # tarfile otherwise caches every header.
            cast(Any, tar).members.clear()
            if not header.isreg():
                declare_size(0, tarfile.BLOCKSIZE)
                continue
            declare_size(1, header.size)
            name = decode_unflagged_name(
                header.name.encode(errors="surrogateescape"), settings, "latin-1"
            )
            content = open_chunk_stream(iter_file_chunks(cast(IO[bytes], tar.extractfile(header))))
            yield Member(name.removeprefix("./"), _to_datetime(header.mtime), content)


def iter_compressed_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    head = file.read(4096)
    file.seek(0)
    opener: Any = {0x1F: gzip.open, ord("B"): bz2.open}.get(head[0], lzma.open)
    with opener(file) as decompressed_file:
        is_tar = type_detection.is_tar(decompressed_file.read(512))
        decompressed_file.seek(0)
        if not is_tar:
            name, modified = (
                _parse_gzip_header(head, settings) if opener is gzip.open else ("", None)
            )
            yield Member(name, modified, open_chunk_stream(iter_file_chunks(decompressed_file)))
            return
        yield from iter_tar_members(decompressed_file, settings, declare_size)
        # Read to the end of the stream, so that the checksum is verified.
        for padding in iter_file_chunks(decompressed_file):
            declare_size(0, len(padding))


def _parse_gzip_header(head: bytes, settings: ExtractionOptions) -> tuple[str, datetime | None]:
    """Return the file name and modification time from the gzip header in `head`."""
    optional_fields = io.BytesIO(head[10:])
    has_extra, has_name = head[3] & 4, head[3] & 8
    if has_extra:
        optional_fields.read(int.from_bytes(optional_fields.read(2), "little"))
    name = optional_fields.read().partition(b"\0")[0] if has_name else b""
    return decode_unflagged_name(name, settings, "latin-1"), _to_datetime(
        int.from_bytes(head[4:8], "little")
    )


def _to_datetime(epoch_seconds: float) -> datetime | None:
    try:
        return datetime.fromtimestamp(epoch_seconds, UTC) if epoch_seconds else None
    except OverflowError, OSError, ValueError:
        return None
