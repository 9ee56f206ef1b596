"""Adapters between chunk iterators and file objects."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from reshelve.content import ExtractionError, ExtractionOptions

CHUNK_BYTES = 1 << 20
#: The limit applies to each nesting level separately.
MAX_IN_MEMORY_BYTES = 8 << 20

#: Called with (member count, byte count) before reading, so that limits are enforced early.
SizeCallback = Callable[[int, int], None]


@contextmanager
def translate_parser_errors(reason: str) -> Iterator[None]:
    """Convert parser exceptions to `ExtractionError` with `reason`.

    Parsers raise arbitrary exceptions on invalid input, and their messages may quote the document.
    """
    try:
        yield
    except ExtractionError, MemoryError:
        raise
    except Exception as error:
        # An errno indicates a disk or network share failure, which may succeed on retry.
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        raise ExtractionError("failed", reason) from error


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._remaining = memoryview(b"")
        self._error: ExtractionError | None = None

    def readable(self) -> bool:
        return True

    def _read_next_chunk(self) -> bytes:
        if self._error:
            raise self._error
        try:
            with translate_parser_errors("the member is corrupt"):
                return next(filter(None, self._chunks), b"")
        except ExtractionError as error:
            self._error = error
            raise

    def readinto(self, buffer: Any) -> int:
        remaining = self._remaining or memoryview(self._read_next_chunk())
        size = min(len(buffer), len(remaining))
        buffer[:size], self._remaining = remaining[:size], remaining[size:]
        return size

    def readall(self) -> bytes:
        remaining, self._remaining = bytes(self._remaining), memoryview(b"")
        return b"".join([remaining, *iter(self._read_next_chunk, b"")])


def open_chunk_stream(chunks: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkReader(chunks))


def iter_file_chunks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def iter_byte_range(file: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    """Yield `size` bytes from offset `start`. Seeks before each read, so `file` can be shared."""
    end = start + size
    while start < end:
        file.seek(start)
        if not (chunk := file.read(min(CHUNK_BYTES, end - start))):
            raise ExtractionError("failed", "the file is truncated")
        start += len(chunk)
        yield chunk


def take_bytes(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield the first `size` bytes of `chunks`; raise `ExtractionError` if there are fewer."""
    for chunk in chunks if size else ():
        yield chunk[:size]
        if (size := size - len(chunk)) <= 0:
            break
    if size > 0:
        raise ExtractionError("failed", "the member is truncated")


@contextmanager
def spool_stream(content: IO[bytes], settings: ExtractionOptions) -> Iterator[IO[bytes]]:
    """Copy the rest of `content` to a seekable file: in memory if small, else a temporary file."""
    buffered_chunks, size = [], 0
    for chunk in iter_file_chunks(content):
        buffered_chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_IN_MEMORY_BYTES:
            break
    else:
        data = b"".join(buffered_chunks)
        buffered_chunks.clear()
        yield io.BytesIO(data)
        return
    with tempfile.TemporaryFile(dir=settings.spill) as file:
        file.writelines(buffered_chunks)
        buffered_chunks.clear()
        shutil.copyfileobj(content, file, CHUNK_BYTES)
        file.seek(0)
        yield file


def find_marker_ends(file: IO[bytes], marker: bytes) -> Iterator[int]:
    """Yield the end offset of each `marker`. Seeks before each read, so `file` can be shared."""
    for window_offset in range(0, file.seek(0, io.SEEK_END), CHUNK_BYTES):
        file.seek(window_offset)
        window, index = file.read(CHUNK_BYTES + len(marker) - 1), -1
        while (index := window.find(marker, index + 1)) >= 0:
            yield window_offset + index + len(marker)
