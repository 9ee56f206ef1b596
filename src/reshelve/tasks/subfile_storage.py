"""Reading sub-files through the storage interface.

A sub-file's location is its top-level container's location and size, then its position at each
level. Each process unpacks a container once, into an anonymous temporary file, and keeps an LRU
cache of them.
"""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reshelve.content import ExtractionError, ExtractionOptions
from reshelve.errors import DocumentError, ErrorCode
from reshelve.execution.resource_limits import PARSER_LOCK
from reshelve.storage import Storage, StorageWrapper
from reshelve.tasks.extract_text import open_seekable_copy

#: No path contains it.
LEVEL_SEPARATOR = "\0"
_CHUNK_BYTES = 1 << 18
#: The minimum covers the deepest nesting, and is cached regardless of size.
_MIN_CACHED_CONTAINERS, _MAX_CACHED_CONTAINERS, _MAX_CACHED_BYTES = 20, 200, 2_000_000_000


class _UnpackedContainer:
    def __init__(self, storage: NestedStorage, location: str, expect: Sequence[int] | None) -> None:
        from reshelve.content import containers, type_detection

        settings = storage.settings
        self.spool = tempfile.SpooledTemporaryFile(_CHUNK_BYTES, dir=settings.spill)  # noqa: SIM115
        weakref.finalize(self, self.spool.close)
        self.spans: list[tuple[int, int] | None] = []
        with (
            open_seekable_copy(storage, location, expect, settings.spill) as file,
            suppress(ExtractionError),
        ):
            for member in containers.iter_members(
                file, type_detection.detect_media_type(file), settings
            ):
                start = self.spool.tell()
                self.spans.append(None)
                with suppress(ExtractionError):
                    if not isinstance(member.content, ExtractionError):
                        while chunk := member.content.read(_CHUNK_BYTES):
                            self.spool.write(chunk)
                        self.spans[-1] = start, self.spool.tell()
        self.size = self.spool.tell()


_container_cache: dict[tuple[str, int, int], _UnpackedContainer] = {}


class NestedStorage(StorageWrapper):
    def __init__(self, wrapped: Storage, settings: ExtractionOptions) -> None:
        self.wrapped, self.settings = wrapped, settings
        # Workers get unpickled copies, which skip this, but they exit with the run.
        weakref.finalize(self, _container_cache.clear)

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        if LEVEL_SEPARATOR not in location:
            yield from self.wrapped.read(location, expect, limit)
            return
        container, _, position = location.rpartition(LEVEL_SEPARATOR)
        unpacked_container = self._unpack_container(container, expect)
        span = (
            unpacked_container.spans[int(position) - 1]
            if int(position) <= len(unpacked_container.spans)
            else None
        )
        if span is None:
            raise DocumentError(
                "the subfile can no longer be read from its container; run the job with --full",
                ErrorCode.SOURCE_CHANGED,
            )
        start, end = span
        end = end if limit is None else min(end, start + limit)
        for offset in range(start, end, _CHUNK_BYTES):
            with PARSER_LOCK:
                unpacked_container.spool.seek(offset)
                chunk = unpacked_container.spool.read(min(_CHUNK_BYTES, end - offset))
            yield chunk

    def _unpack_container(self, container: str, expect: Sequence[int] | None) -> _UnpackedContainer:
        """Return `container` unpacked. `expect` has the times of the top-level container."""
        top_location, size, *nested_levels = container.split(LEVEL_SEPARATOR)
        top_stat = None if expect is None else (int(size), expect[1], expect[2])
        key = (container, *(top_stat[1:] if top_stat else (0, 0)))
        with PARSER_LOCK:
            unpacked_container = _container_cache.pop(key, None)
            if unpacked_container is None:
                # The size of a nested container is unknown, so assume that it is large.
                expected_stat = (2**62, *top_stat[1:]) if nested_levels and top_stat else top_stat
                unpacked_container = _UnpackedContainer(
                    self, container if nested_levels else top_location, expected_stat
                )
                while len(_container_cache) > _MAX_CACHED_CONTAINERS or (
                    len(_container_cache) > _MIN_CACHED_CONTAINERS
                    and sum(cached_container.size for cached_container in _container_cache.values())
                    > _MAX_CACHED_BYTES
                ):
                    del _container_cache[next(iter(_container_cache))]
            _container_cache[key] = unpacked_container
        return unpacked_container
