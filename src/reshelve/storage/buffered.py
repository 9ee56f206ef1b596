"""A storage wrapper that first copies each document to a temporary file, with a timeout."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import IO

from reshelve.errors import DocumentError, ErrorCode
from reshelve.storage import Storage, StorageWrapper

#: Precedes and separates the timeout, capacity, directory and location. No URL or absolute path
#: starts with it.
BUFFER_SEPARATOR = "\1"
_CHUNK_BYTES = 1 << 18
_capacity_changed = threading.Condition()
_reserved_bytes = 0


class BufferedStorage(StorageWrapper):
    is_buffered = True

    def __init__(self, wrapped: Storage) -> None:
        self.wrapped = wrapped

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        global _reserved_bytes
        if not location.startswith(BUFFER_SEPARATOR):
            yield from self.wrapped.read(location, expect, limit)
            return
        _, timeout_seconds, capacity, directory, location = location.split(BUFFER_SEPARATOR, 4)
        size = min(
            expect[0] if expect else 0, int(capacity) if limit is None else limit, int(capacity)
        )
        with _capacity_changed:
            _capacity_changed.wait_for(lambda: _reserved_bytes + size <= int(capacity))
            _reserved_bytes += size
        try:
            with tempfile.TemporaryFile(dir=directory or None) as file:
                _copy_with_timeout(file, self.read(location, expect, limit), float(timeout_seconds))
                file.seek(0)
                yield from iter(partial(file.read, _CHUNK_BYTES), b"")
        finally:
            with _capacity_changed:
                _reserved_bytes -= size
                _capacity_changed.notify_all()


def _copy_with_timeout(file: IO[bytes], chunks: Iterator[bytes], timeout_seconds: float) -> None:
    """Write `chunks` to `file` on a thread, since a read from a hung share is uninterruptible."""
    future: Future[None] = Future()

    def copy_chunks() -> None:
        try:
            future.set_result(file.writelines(chunks))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=copy_chunks, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if not future.done():
        raise DocumentError(
            f"cannot buffer the file within {timeout_seconds:g} s; increase timeout",
            ErrorCode.READ_FAILED,
        )
    future.result()
