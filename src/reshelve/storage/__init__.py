"""The interface through which sources and outputs access files.

A location is a string with forward slashes, and a directory's location ends with a slash.
Implementations are pickled to workers. They raise `OSError` on I/O errors, and `Stopped` when their
server is unavailable.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from reshelve.storage.acls import Acl, RemoteAcl

#: One listing entry. This is the start of Linux's `struct statx`, so the kernel fills it with no
#: Python work. Fields: mask of valid fields; owner; group; mode; inode; size; then seconds and
#: nanoseconds of creation time, ctime and mtime.
RECORD = struct.Struct("<I16xIIH2xQQ32xqI4xqI4xqI4x")
HAS_OWNER, HAS_CREATED = 0x8, 0x800
#: The permission bits of the mode are synthetic. Linux never sets this mask bit.
SYNTHETIC_MODE = 0x8000_0000


class FileStat(NamedTuple):
    """The attributes used for change detection. Times are nanoseconds, compared modulo 2**64."""

    size: int
    mtime: int
    ctime: int


class Listing(NamedTuple):
    """The entries of one directory. `link_targets`, `errors` and `acls` are keyed by name index."""

    names: Sequence[bytes]
    records: bytes
    #: The target of each symbolic link.
    link_targets: dict[int, str]
    errors: dict[int, str]
    #: Names deferred to another call, so that workers can share a large directory. A remote storage
    #: may return a continuation token instead.
    remaining: Sequence[bytes] = ()
    #: The entries that have an access control list.
    acls: Mapping[int, Acl | RemoteAcl] = {}


class StorageWrapper:
    """A storage that delegates to `wrapped` every method that it does not override."""

    wrapped: Storage

    def __getattr__(self, name: str) -> Any:
        # `wrapped` is not set during unpickling.
        if name.startswith("_") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)


class Storage(Protocol):
    def list(self, folder: str, only: Sequence[bytes] | None = None) -> Listing:
        """List the directory `folder`, or `only` the named entries. Links are not followed."""

    def names(self, folder: str) -> tuple[Sequence[bytes], Sequence[bytes]]:
        """Return the names of the subdirectories and of the other entries of `folder`."""

    def stamp(self, location: str) -> FileStat | None:
        """Return the current size and times of `location`, or None if it does not exist."""

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        """Yield the content of the regular file at `location`, or its first `limit` bytes.

        Raises `DocumentError` if the file's size and times differ from `expect`.
        """

    def write(
        self, location: str, chunks: Iterable[bytes], mode: int, mtime: int | None = None
    ) -> None:
        """Create the file `location`, which must not exist, from `chunks`."""

    def restamp(self, location: str, mode: int, mtime: int | None = None) -> None:
        """Remove the permissions of `location` that are not in `mode`, and set its `mtime`."""

    def make_folder(self, folder: str, mode: int) -> None:
        """Create the directory `folder`. An existing entry must be a directory, not a link."""

    def publish(self, staged: str, location: str, replace: FileStat | None = None) -> None:
        """Rename `staged` to `location`, overwriting only a file whose stat equals `replace`."""

    def publish_folder(self, staged: str, folder: str) -> bool:
        """Rename `staged` to `folder` atomically. Return False if that fails or would overwrite."""

    def remove(self, location: str) -> None:
        """Delete the file or empty directory at `location`."""

    def discard(self, folder: str) -> None:
        """Delete the staging directory `folder` recursively."""

    def flush(self, folder: str) -> None:
        """Make all writes under `folder` durable."""


def is_remote(*storages: object) -> bool:
    """Return whether any of `storages` needs a network round trip for each request."""
    return any(getattr(storage, "remote", False) for storage in storages)
