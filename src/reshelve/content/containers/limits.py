"""Enforcement of the limits on nesting depth, member count and expanded size."""

from collections.abc import Iterator
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, Limits, Member
from reshelve.content.containers.registry import iter_members
from reshelve.content.containers.streams import iter_file_chunks, open_chunk_stream


class LimitTracker:
    """Counts the members and bytes of a top-level document, including all nested containers."""

    def __init__(self, limits: Limits, size: int) -> None:
        self._limits = limits
        self._max_bytes = max(limits.expansion * size, limits.allowance)
        # Declared sizes reject a decompression bomb early; actual counts catch false declarations.
        self._declared_members = self._declared_bytes = 0
        self._member_count = self._bytes_read = 0

    def iter_members(
        self, file: IO[bytes], media_type: str, settings: ExtractionOptions, depth: int
    ) -> Iterator[Member]:
        """Yield the members of `file`, raising `ExtractionError` when a limit is exceeded.

        `depth` is the nesting depth of `file`: 0 for the top-level document, 1 for its members.
        """
        for member in iter_members(file, media_type, settings, self._add_declared_size):
            if depth >= self._limits.depth:
                reason = f"member nesting exceeds the depth limit of {self._limits.depth}"
                raise ExtractionError("too_large", reason)
            self._member_count += 1
            self._check_limits()
            if isinstance(member.content, ExtractionError):
                yield member
            else:
                yield member._replace(
                    content=open_chunk_stream(self._iter_counted_chunks(member.content))
                )
            self._check_limits()

    def _add_declared_size(self, member_count: int, byte_count: int) -> None:
        self._declared_members += member_count
        self._declared_bytes += byte_count
        self._check_limits()

    def _iter_counted_chunks(self, content: IO[bytes]) -> Iterator[bytes]:
        for chunk in iter_file_chunks(content):
            self._bytes_read += len(chunk)
            self._check_limits()
            yield chunk

    def _check_limits(self) -> None:
        limits = self._limits
        if max(self._member_count, self._declared_members) > limits.members:
            raise ExtractionError(
                "too_large", f"the member count exceeds the limit of {limits.members:,} members"
            )
        if max(self._bytes_read, self._declared_bytes) > self._max_bytes:
            raise ExtractionError(
                "too_large",
                "the total member size exceeds the expansion limit "
                f"({limits.expansion} times the document size, "
                f"or {limits.allowance:,} bytes if greater)",
            )
