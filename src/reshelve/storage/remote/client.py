"""The interface that each remote protocol implements.

A path is relative to the share, the bucket or the root. A directory path is empty or ends with a
slash.
"""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from reshelve.errors import DocumentError, ErrorCode
from reshelve.storage.acls import RemoteAcl
from reshelve.storage.urls import Url

FILE_MODE, DIRECTORY_MODE, LINK_MODE = (
    stat.S_IFREG | 0o600,
    stat.S_IFDIR | 0o700,
    stat.S_IFLNK | 0o600,
)
#: Matches the run's staging directory, optionally followed by a task's subdirectory.
STAGING_PATTERN = re.compile(rb"(?:^|/)\.reshelve-[^/]+/(?:[^/]+/)?")
_MIN_READ_TIMEOUT_SECONDS = 15.0
_DELETE_CONCURRENCY = 16


@dataclass(frozen=True)
class ConnectionOptions:
    """How to connect. `url` has no credentials. One connection serves all paths under its root."""

    url: Url
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    endpoint: str | None = None
    region: str | None = None
    key_file: str | None = None
    host_key: str | None = None
    known_hosts: str | None = None
    #: How many seconds the server may be unreachable.
    timeout: float = 30.0
    keep_private: bool = True

    @property
    def read_timeout(self) -> float:
        """Seconds without a response after which the connection counts as lost."""
        return max(self.timeout, _MIN_READ_TIMEOUT_SECONDS)


class ConnectionLostError(Exception):
    """The connection was lost or the server was unavailable. The request may have been executed."""


class Entry(NamedTuple):
    name: bytes
    mode: int
    size: int = 0
    #: Nanoseconds. `ctime` is any number that changes with the file.
    mtime: int | None = None
    ctime: int = 0
    created: int | None = None
    inode: int = 0
    #: Whether the permission bits in `mode` come from the server.
    has_mode: bool = False
    access: RemoteAcl | None = None
    link: str | None = None
    error: str | None = None


class RemoteClient(ABC):
    """A thread-safe connection. The constructor raises `Refused` or `ConnectionLostError`."""

    can_rename_directories: ClassVar[bool] = True

    @abstractmethod
    def list_entries(self, directory: bytes, page_token: bytes) -> tuple[Sequence[Entry], bytes]:
        """Return one page of the entries of `directory`, and a page token if more may follow."""

    def load_acls(self, directory: bytes, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Return `entries` with their ACLs, for protocols where that needs extra requests."""
        return entries

    @abstractmethod
    def get_entry(self, path: bytes) -> Entry | None: ...

    @abstractmethod
    def read(self, path: bytes, start: int, end: int | None) -> Generator[bytes | Entry]:
        """Yield the file's `Entry`, its bytes from `start` to `end`, and again its `Entry`.

        The last is omitted if the file cannot change during the read.
        """

    @abstractmethod
    def create(
        self, path: bytes, chunks: Iterable[bytes], mode: int, mtime: int | None
    ) -> None: ...

    @abstractmethod
    def set_attributes(self, path: bytes, current: Entry, mode: int, mtime: int | None) -> None: ...

    @abstractmethod
    def make_directory(self, directory: bytes, mode: int) -> None: ...

    @abstractmethod
    def rename(self, old_path: bytes, new_path: bytes, replace: bool) -> None: ...

    @abstractmethod
    def remove(self, path: bytes) -> None:
        """Delete the file or empty directory at `path`."""

    def remove_tree(self, directory: bytes) -> None:
        """Delete `directory` recursively, one level at a time."""

        def list_children(directory: bytes) -> list[bytes]:
            with suppress(FileNotFoundError):
                entries, _ = self.list_entries(directory, b"")
                return [
                    directory + child_entry.name + (b"/" if stat.S_ISDIR(child_entry.mode) else b"")
                    for child_entry in entries
                ]
            return []

        def remove_if_exists(path: bytes) -> None:
            with suppress(FileNotFoundError):
                self.remove(path)

        levels = [[directory]] if self.get_entry(directory.rstrip(b"/")) else []
        with ThreadPoolExecutor(_DELETE_CONCURRENCY) as executor:
            while levels and (directories := [path for path in levels[-1] if path.endswith(b"/")]):
                levels.append(
                    [
                        path
                        for children in executor.map(list_children, directories)
                        for path in children
                    ]
                )
            for level in reversed(levels):
                deque(executor.map(remove_if_exists, level), 0)

    def flush(self) -> None:  # noqa: B027
        """Finish any deferred requests."""

    def close(self) -> None:  # noqa: B027
        """Close the connection. Pending requests raise `ConnectionLostError`."""


def build_os_error(code: int, message: str | None = None) -> OSError:
    return OSError(code, message or os.strerror(code))


def build_permissions_error(reason: str) -> DocumentError:
    return DocumentError(
        f"the source file is private and {reason}; "
        "set keep_private = false on the output to allow it",
        ErrorCode.PERMISSIONS_TOO_WIDE,
    )


def is_staging(directory: bytes) -> bool:
    """Return whether `directory` is a run's or task's staging directory, not one to publish."""
    return (match := STAGING_PATTERN.search(directory)) is not None and match.end() == len(
        directory
    )


def is_private(mode: int) -> bool:
    return not mode & stat.S_IROTH


def pipeline_requests[Item, Result](
    send: Callable[[Item], Result], items: Iterable[Item], max_pending: int
) -> Iterator[Result]:
    """Yield `send` of each of `items` in order, with up to `max_pending` requests in flight."""
    pending_results: deque[Result] = deque()
    for item in items:
        pending_results.append(send(item))
        if len(pending_results) >= max_pending:
            yield pending_results.popleft()
    while pending_results:
        yield pending_results.popleft()


def iter_blocks(chunks: Iterable[bytes], sizes: Iterator[int]) -> Iterator[tuple[int, bytes, bool]]:
    """Re-split `chunks` into blocks of `sizes`. Yield at least one (offset, block, is_last)."""
    buffer, offset, size = bytearray(), 0, next(sizes)
    for chunk in chunks:
        buffer += chunk
        while len(buffer) > size:
            yield offset, bytes(memoryview(buffer)[:size]), False
            del buffer[:size]
            offset, size = offset + size, next(sizes)
    yield offset, bytes(buffer), True
