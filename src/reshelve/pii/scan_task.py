"""The worker task: extracts each document's text, then scans all texts of the task together."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

import polars as pl

from reshelve.content import ExtractionOptions
from reshelve.errors import ErrorCode, Failure
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.pii import terms
from reshelve.pii.chunks import CHUNK_BYTES, TextChunk, iter_text_chunks
from reshelve.pii.scanner import BUFFER_CHARACTERS, TIMEOUT_KIND, Scanner
from reshelve.storage import Storage, text_store
from reshelve.tasks.extract_text import get_file_size, open_seekable_copy
from reshelve.tasks.read_content import Result

PATTERN_TIMEOUT_REASON = "a regex in patterns timed out; simplify the regex"
_MAX_IN_MEMORY_BYTES = 32_000_000


@dataclass(frozen=True)
class TextReader:
    """A reader that returns text chunks, the reason if incomplete, and whether OCR is needed."""

    settings: ExtractionOptions
    resource_limits: ResourceLimits

    @cached_property
    def _spool_file(self) -> IO[bytes]:
        """An anonymous temporary file that stores the concatenated texts of one task."""
        return tempfile.SpooledTemporaryFile(
            _MAX_IN_MEMORY_BYTES, dir=self.resource_limits.spill_directory
        )

    def __call__(
        self, storage: Storage, location: str, expected_stat: Sequence[int] | None
    ) -> tuple[Any, ...]:
        from reshelve.content.extraction import extract_document

        with (
            open_seekable_copy(
                storage, location, expected_stat, self.resource_limits.spill_directory
            ) as file,
            self.resource_limits.enforce(location, get_file_size(file)),
        ):
            start = self._spool_file.tell()
            extraction = extract_document(
                file,
                lambda fragment: self._spool_file.write(text_store.encode_text(fragment)),
                self.settings,
            )
            text = self._read_range(start, self._spool_file.tell())
        is_complete = extraction.status in ("complete", "empty")
        return (
            text,
            None if is_complete else extraction.reason or extraction.status,
            extraction.needs_ocr,
        )

    def _read_range(self, start: int, end: int) -> Iterator[bytes]:
        self._spool_file.seek(start)
        for offset in range(start, end, CHUNK_BYTES):
            yield self._spool_file.read(min(CHUNK_BYTES, end - offset))


def read_stored_text(
    storage: Storage, location: str, expected_stat: Sequence[int]
) -> tuple[Any, ...]:
    """Return the same tuple as `TextReader`, for the text stored in the history at `location`."""

    def iter_byte_chunks() -> Iterator[bytes]:
        with text_store.open_text(location, expected_stat[0]) as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    # Opening it now makes a missing text fail only its own document.
    text_store.open_text(location, expected_stat[0]).close()
    return iter_byte_chunks(), None, False


@dataclass(frozen=True)
class FindingAggregator:
    """Replaces each text in the results with its count per kind, or its stored term list."""

    scanner: Scanner
    #: The directory for term lists and the directory for temporary files. If None, findings are
    #: only counted.
    directories: tuple[str | None, str | None] | None = None

    def __call__(self, results: list[Result]) -> list[Result]:
        texts = {
            index: result[0]
            for index, result in enumerate(results)
            if not isinstance(result, Failure)
        }
        counts_by_document: dict[int, dict[Any, int]] = {index: {} for index in texts}
        for batch in _iter_batches(texts):
            self._count_batch(batch, counts_by_document)
        return [
            result
            if isinstance(result, Failure)
            else self._build_result(counts_by_document[index], *result[1:])
            for index, result in enumerate(results)
        ]

    def _count_batch(
        self, batch: list[tuple[int, TextChunk]], counts_by_document: dict[int, dict[Any, int]]
    ) -> None:
        """Scan `batch`, and add its findings to `counts_by_document`."""
        chunk_bounds = pl.DataFrame(
            [(index, chunk.start, chunk.end) for index, chunk in batch],
            ["document", "first", "last"],
            orient="row",
        )
        spans = self.scanner.find_spans(
            [chunk.text for _, chunk in batch], include_values=bool(self.directories)
        )
        starts_in_chunk = pl.col("start").is_between("first", "last", closed="left")
        spans = spans.hstack(chunk_bounds[spans["text_index"]]).filter(
            starts_in_chunk | (pl.col("kind") == TIMEOUT_KIND)
        )
        keys = ["kind", "value"] if self.directories else ["kind"]
        for index, *key, finding_count in spans.group_by("document", *keys).len().iter_rows():
            counts = counts_by_document[index]
            if len(counts) <= terms.MAX_TERM_COUNT:
                counts[tuple(key)] = counts.get(tuple(key), 0) + finding_count

    def _build_result(
        self, counts: dict[Any, int], incomplete_reason: str | None, needs_ocr: bool
    ) -> Result:
        if any(key[0] == TIMEOUT_KIND for key in counts):
            return Failure(ErrorCode.TIMEOUT, PATTERN_TIMEOUT_REASON)
        if self.directories is None:
            return (
                incomplete_reason,
                needs_ocr,
                *(counts.get((kind,)) for kind in self.scanner.all_kinds),
            )
        if len(counts) > terms.MAX_TERM_COUNT:
            return terms.TOO_MANY_TERMS_REASON, needs_ocr, None, None
        return (
            incomplete_reason,
            needs_ocr,
            *terms.store_terms(terms.to_terms(counts), *self.directories),
        )


def _iter_batches(texts: dict[int, Iterable[bytes]]) -> Iterator[list[tuple[int, TextChunk]]]:
    """Group the chunks of `texts` into batches of about `BUFFER_CHARACTERS` characters."""
    batch, character_count = [], 0
    for index, byte_chunks in texts.items():
        for chunk in iter_text_chunks(byte_chunks):
            batch.append((index, chunk))
            if (character_count := character_count + len(chunk.text)) >= BUFFER_CHARACTERS:
                yield batch
                batch, character_count = [], 0
    if batch:
        yield batch
