"""Extracting a document's text, and listing its sub-files."""

from __future__ import annotations

import hashlib
import io
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, Any

from reshelve.content import ExtractionError, ExtractionOptions
from reshelve.errors import DocumentError, ErrorCode
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.storage import Storage
from reshelve.storage.spelling import decode_path
from reshelve.storage.text_store import TextWriter

if TYPE_CHECKING:
    from reshelve.content.containers import LimitTracker

_MAX_IN_MEMORY_BYTES = 32_000_000
_MAX_VALUE_CHARS = 2_000
_CHUNK_BYTES = 1 << 18
_NO_SUBFILES_RESULT = ("complete", None, False, 0, None)
#: Types that are detected from their first bytes and contain no files.
_NON_CONTAINER_TYPES = ("audio/", "image/", "video/", "text/plain")


@contextmanager
def open_seekable_copy(
    storage: Storage,
    location: str,
    expect: Sequence[int] | None,
    spill_directory: str | None,
    on_disk: bool = False,
) -> Iterator[IO[bytes]]:
    """Yield a seekable copy of the document at `location`, which cannot change during parsing."""
    chunks = storage.read(location, expect)
    if not on_disk and expect is not None and expect[0] <= _MAX_IN_MEMORY_BYTES:
        yield io.BytesIO(b"".join(chunks))
        return
    with tempfile.TemporaryFile(dir=spill_directory) as file:
        file.writelines(chunks)
        file.seek(0)
        yield file


def get_file_size(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size


def _sanitize_text(value: str | None) -> str | None:
    """Return `value` truncated, and without characters that tables and sidecars cannot store."""
    if value is None:
        return None
    valid_text = value[:_MAX_VALUE_CHARS].encode(errors="replace").decode()
    return valid_text.replace("\0", "").replace("\uffff", "").strip() or None


def _normalize_time(value: datetime | None) -> datetime | None:
    """Return `value` in UTC, or None if its year is out of range."""
    if value is None or not 1601 < value.year < 9999:
        return None
    return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


@dataclass(frozen=True)
class ExtractText:
    """Returns the stored text's path and size, the status and its reason, then the metadata."""

    settings: ExtractionOptions
    limits: ResourceLimits
    #: The text store directory. If None, only metadata is extracted.
    text_directory: str | None
    on_disk: bool

    def __call__(
        self, storage: Storage, location: str, expect: Sequence[int] | None
    ) -> tuple[Any, ...]:
        from reshelve.content.extraction import extract_document

        spill_directory = self.limits.spill_directory
        with (
            open_seekable_copy(storage, location, expect, spill_directory, self.on_disk) as file,
            closing(TextWriter(self.text_directory, spill_directory)) as writer,
        ):
            with self.limits.enforce(location, get_file_size(file)):
                result = extract_document(
                    file, writer.write if self.text_directory else len, self.settings
                )
            if result.status == "failed":
                raise DocumentError(
                    f"cannot extract text: {result.reason}", ErrorCode.TEXT_UNREADABLE
                )
            path = writer.commit() if writer.size else None
        return (
            *(path, writer.size, result.status, _sanitize_text(result.reason), result.needs_ocr),
            *(result.media_type, _sanitize_text(result.title), _sanitize_text(result.author)),
            *(
                _normalize_time(result.created),
                _normalize_time(result.modified),
                result.pages,
                _sanitize_text(result.sender),
            ),
            [name for name in map(_sanitize_text, result.recipients) if name] or None,
            _sanitize_text(result.subject),
        )


@dataclass(frozen=True)
class ListSubfiles:
    """Returns the status, its reason, whether it is an archive, a count and sub-file records."""

    settings: ExtractionOptions
    limits: ResourceLimits

    def __call__(
        self, storage: Storage, location: str, expect: Sequence[int] | None
    ) -> tuple[Any, ...]:
        from reshelve.content import containers, type_detection

        if expect is not None and expect[0] > _MAX_IN_MEMORY_BYTES:
            header = io.BytesIO(b"".join(storage.read(location, expect, _CHUNK_BYTES)))
            if type_detection.detect_media_type(header).startswith(_NON_CONTAINER_TYPES):
                return _NO_SUBFILES_RESULT
        records: list[dict[str, Any]] = []
        with open_seekable_copy(storage, location, expect, self.limits.spill_directory) as file:
            if not containers.is_container(type_detection.detect_media_type(file)):
                return _NO_SUBFILES_RESULT
            size = get_file_size(file)
            with self.limits.enforce(location, size):
                budget = containers.LimitTracker(self.settings.limits, size)
                try:
                    attributes = self._list_members(file, budget, [], [], records)
                except ExtractionError as error:
                    return error.status, str(error), False, 0, None
        keys: dict[tuple[int, ...], list[str]] = {(): []}
        for record in records:
            index_path = tuple(record["place"])
            record["keys"] = keys[index_path] = [*keys[index_path[:-1]], record.pop("key")]
        return (
            attributes["status"],
            attributes["why"],
            attributes["is_archive"],
            attributes["children"],
            records or None,
        )

    def _list_members(
        self,
        file: IO[bytes],
        budget: LimitTracker,
        index_path: list[int],
        names: list[str],
        records: list[dict[str, Any]],
    ) -> dict[str, Any]:
        """Append the members of `file` to `records` recursively, and return its attributes.

        Only an exceeded limit raises `ExtractionError`.
        """
        from reshelve.content import containers, type_detection

        media_type = type_detection.detect_media_type(file)
        children: list[dict[str, Any]] = []
        name_counts: Counter[str] = Counter()
        status, reason = "complete", None
        try:
            for number, member in enumerate(
                budget.iter_members(file, media_type, self.settings, len(index_path)), 1
            ):
                raw_name = member.name.encode(
                    errors="surrogateescape" if _is_surrogate_escaped(member.name) else "replace"
                )
                segments = [
                    segment
                    for segment in decode_path(raw_name).replace("\0", "").split("/")
                    if segment not in ("", ".")
                ]
                member_index_path, path = (
                    [*index_path, number],
                    [*names, "/".join(segments) or f"unnamed {number}"],
                )
                name_counts[path[-1]] += 1
                member_key = path[-1] + (
                    f"//{name_counts[path[-1]]}" if name_counts[path[-1]] > 1 else ""
                )
                record = {
                    "place": member_index_path,
                    "names": path,
                    "key": member_key,
                    "modified": _normalize_time(member.modified),
                }
                children.append(record)
                records.append(record)
                record |= self._inspect_member(
                    member.content, budget, member_index_path, path, records
                )
        except ExtractionError as error:
            if error.status == "too_large":
                raise
            status, reason = "partial" if children else error.status, str(error)
        if not reason and (
            incomplete_count := sum(record["status"] != "complete" for record in children)
        ):
            status, reason = (
                "partial",
                f"incompletely read subfiles: {incomplete_count:,}",
            )
        is_archive = containers.is_archive(media_type)
        return {
            "status": status,
            "why": reason,
            "is_archive": is_archive,
            "children": len(children),
            "type": media_type,
        }

    def _inspect_member(
        self,
        content: IO[bytes] | ExtractionError,
        budget: LimitTracker,
        index_path: list[int],
        names: list[str],
        records: list[dict[str, Any]],
    ) -> dict[str, Any]:
        from reshelve.content import containers

        try:
            if isinstance(content, ExtractionError):
                raise content
            with containers.spool_stream(content, self.settings) as copy:
                digest = hashlib.sha256()
                while chunk := copy.read(_CHUNK_BYTES):
                    digest.update(chunk)
                attributes = {"size": get_file_size(copy), "hash": digest.hexdigest()}
                return attributes | self._list_members(copy, budget, index_path, names, records)
        except ExtractionError as error:
            if error.status == "too_large":
                raise
            return {"status": error.status, "why": str(error)}


def _is_surrogate_escaped(name: str) -> bool:
    return all(
        "\udc80" <= character <= "\udcff" for character in name if "\ud800" <= character <= "\udfff"
    )
