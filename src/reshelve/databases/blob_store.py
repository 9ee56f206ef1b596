"""Stores binary column values by hash in a private directory, until the run ends."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reshelve.storage import Storage, StorageWrapper
from reshelve.storage.local import LocalStorage
from reshelve.storage.spelling import location_of

#: A blob's location is this prefix followed by its SHA-256.
BLOB_LOCATION_PREFIX = "fetched:"


def store_blob(content: bytes, directory: str | None) -> str:
    """Store `content` under `directory` and return its SHA-256; only hash it if that is None."""
    digest = hashlib.sha256(content).hexdigest()
    if directory:
        shard_directory = os.path.join(directory, "fetched", digest[:2])
        os.makedirs(shard_directory, exist_ok=True)
        with suppress(FileExistsError):
            LocalStorage().write(location_of(shard_directory) + digest, [content], 0o600)
    return digest


class BlobStorage(StorageWrapper):
    """Reads the blobs that `store_blob` wrote, and delegates other locations to `wrapped`."""

    def __init__(self, wrapped: Storage, directory: str) -> None:
        self.wrapped, self.blob_root = wrapped, f"{location_of(directory)}fetched/"

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        if not location.startswith(BLOB_LOCATION_PREFIX):
            return self.wrapped.read(location, expect, limit)
        digest = location.removeprefix(BLOB_LOCATION_PREFIX)
        return LocalStorage().read(f"{self.blob_root}{digest[:2]}/{digest}", None, limit)
