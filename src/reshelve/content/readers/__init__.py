"""Format readers. Each is a function that takes an `ExtractionState` and writes text to it."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, ExtractionResult, Status

DAMAGED_REASON = "the document is corrupt, so the extracted text may be incomplete"
PASSWORD_REASON = "the document is password-protected"
UNREAD_IMAGES_REASON = "embedded images were not read"
#: Text is buffered up to this size, so that a fallback reader can still discard it and restart.
MAX_BUFFERED_CHARS = 1 << 21


class UnsupportedVariantError(Exception):
    """The document is valid, but its format variant must be read by Tika."""


class EncryptedDocumentError(UnsupportedVariantError):
    """The document is encrypted, possibly with Office's default password, which Tika tries."""


class FatalExtractionError(Exception):
    """Wraps an environment error so that handlers for document errors do not catch it."""


def reraise_if_fatal(error: Exception) -> None:
    """Raise `error` if it is a `FatalExtractionError`, out of memory, or out of disk space."""
    if isinstance(error, FatalExtractionError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise error


@dataclass
class ExtractionState:
    """The input file, output buffer and accumulated errors for one document's extraction."""

    file: IO[bytes]
    settings: ExtractionOptions
    result: ExtractionResult
    sink: Callable[[str], object]
    #: Callback that extracts the members that `containers` lists.
    read_members: Callable[[ExtractionState], None]
    #: Callback that extracts an embedded file that the format reader located itself.
    read_embedded: Callable[[ExtractionState, str, bytes], None]
    depth: int = 0
    #: True if Tika already supplied the text, so that only OCR output is written.
    is_text_suppressed: bool = False
    has_text: bool = False
    has_labels: bool = False
    has_unread_images: bool = False
    flushed: bool = False
    #: A warning about text that was extracted completely.
    warning: str | None = None
    #: Predicate on member names: True for an image that is displayed inline in the text.
    is_inline_image: Callable[[str], bool] = lambda name: False
    #: Maps each error reason to the status it would produce on its own.
    errors: dict[str, Status] = field(default_factory=dict)
    #: Characters written so far for long runs of empty cells and for repeated rows.
    padding_chars: int = 0
    _deferred_labels: list[str] | None = None
    _buffer: list[str] = field(default_factory=list)
    _buffered_chars: int = 0

    def read_bytes(self) -> bytes:
        self.file.seek(0)
        return self.file.read()

    def get_size(self) -> int:
        size = self.file.seek(0, 2)
        self.file.seek(0)
        return size

    def write_text(self, text: str) -> None:
        self.has_text = self.has_text or bool(text.strip())
        if not self.is_text_suppressed:
            self.buffer_text(text)

    def write_line(self, text: str | None) -> None:
        if text:
            self.write_text(text + "\n")

    def write_hyphenated_text(self, text: str) -> None:
        """Write `text` without soft hyphens, then its hyphenated words verbatim as a label."""
        self.write_text(text.replace("\xad", ""))
        if "\xad" in text:
            self.write_label(" ".join(word for word in text.split() if "\xad" in word))

    def write_label(self, text: str | None) -> None:
        """Write auxiliary `text`, such as a name or link target, without setting `has_text`."""
        self.has_labels = self.has_labels or bool(text and text.strip())
        self.write_metadata(text)

    def write_metadata(self, text: str | None) -> None:
        """Write `text` that even an empty document has, such as a property or sheet name."""
        if text and not text.isspace() and not self.is_text_suppressed:
            (self.buffer_text if self._deferred_labels is None else self._deferred_labels.append)(
                f"\n{text}\n"
            )

    def defer_labels(self) -> None:
        """Buffer labels until `flush_labels`, so that they do not interrupt a table."""
        self._deferred_labels = self._deferred_labels or []

    def flush_labels(self) -> None:
        labels, self._deferred_labels = self._deferred_labels, None
        self.buffer_text("".join(labels or ()))

    def write_ocr_text(self, text: str) -> None:
        if text.strip():
            self.has_text = True
            self.buffer_text(f"\n{text}\n")

    def buffer_text(self, text: str) -> None:
        self._buffer.append(text)
        self._buffered_chars += len(text)
        if self._buffered_chars > MAX_BUFFERED_CHARS:
            self.flush()

    def flush(self) -> None:
        text, self._buffer, self._buffered_chars = "".join(self._buffer), [], 0
        if text:
            self.flushed = True
            self.sink(text)

    def create_retry_state(self) -> ExtractionState:
        """Return an empty state for another attempt at the same document."""
        result = ExtractionResult(media_type=self.result.media_type)
        callbacks = self.read_members, self.read_embedded
        return ExtractionState(
            self.file,
            self.settings,
            result,
            self.sink,
            *callbacks,
            self.depth,
            self.is_text_suppressed,
        )

    def extract_members(self) -> None:
        self.file.seek(0)
        self.read_members(self)

    def extract_embedded(self, name: str, data: bytes) -> None:
        self.read_embedded(self, name, data)

    def record_error(self, status: Status, reason: str) -> None:
        self.errors.setdefault(reason, status)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Record non-fatal exceptions in the block, so that extraction continues after it."""
        try:
            yield
        except ExtractionError as extraction_error:
            self.record_error(extraction_error.status, str(extraction_error))
        except Exception as error:
            reraise_if_fatal(error)
            self.record_error("failed", DAMAGED_REASON)

    def build_result(self) -> ExtractionResult:
        """Flush the text and return `result` with its final status and reason."""
        self.flush()
        result, statuses = self.result, set(self.errors.values())
        result.needs_ocr |= self.has_unread_images or "needs_ocr" in statuses
        result.error_statuses, reasons = frozenset(statuses), list(self.errors)[:3]
        if self.has_unread_images and not self.has_text:
            statuses.add("needs_ocr")
        if not statuses:
            result.status = "complete" if self.has_text or self.has_labels else "empty"
        elif self.has_text:
            result.status = "partial"
        else:
            result.status = statuses.pop() if len(statuses) == 1 else "partial"
        if not reasons:
            image_reason = UNREAD_IMAGES_REASON if self.has_unread_images else None
            reasons = list(filter(None, [image_reason, self.warning]))
        result.reason = "; ".join(reasons) or None
        return result
