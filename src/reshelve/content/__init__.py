"""Extraction of text, metadata and member files from documents.

This package runs in workers and imports each parser lazily. Results depend only on the content and
the options, never on the file name, so they can be cached by content hash.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Literal, NamedTuple

#: Changing this invalidates cached text. Increment it whenever a reader's output changes.
VERSION = 4

Status = Literal[
    "complete", "partial", "empty", "needs_ocr", "encrypted", "unsupported", "too_large", "failed"
]


@dataclass(frozen=True)
class Limits:
    """Resource limits for one top-level document, including all nested members."""

    depth: int = 16
    members: int = 1_000_000
    #: The total size of members is limited to `max(expansion * document size, allowance)` bytes.
    expansion: int = 200
    allowance: int = 1_000_000_000


@dataclass(frozen=True)
class ExtractionOptions:
    #: "auto": native readers with Tika as fallback. "tika": embedded Tika only. "server": the Tika
    #: server at `tika_url`.
    engine: Literal["auto", "tika", "server"] = "auto"
    tika_url: str | None = None
    #: Tesseract languages, such as `eng+deu`. None disables OCR.
    ocr: str | None = None
    #: The encoding of zip entry names that lack the UTF-8 flag.
    code_page: str | None = None
    #: If False, members affect the document's status but their text is omitted.
    member_text: bool = True
    limits: Limits = Limits()
    #: A private directory for temporary files, which are anonymous or deleted right after use.
    spill: str | None = None


class ExtractionError(Exception):
    """A document or member is wholly or partly unreadable. The message is the failure reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Member(NamedTuple):
    """A file inside a container."""

    #: The name in the container, with slashes only as directory separators. Empty if unnamed.
    name: str
    #: Timezone-aware.
    modified: datetime | None
    #: A sequential stream, valid until the next member is requested; reading it may raise
    #: `ExtractionError`. For an unreadable member, the error instead.
    content: IO[bytes] | ExtractionError


@dataclass
class ExtractionResult:
    status: Status = "complete"
    #: Describes the unread content. Always set unless `status` is "complete" or "empty".
    reason: str | None = None
    media_type: str = "application/octet-stream"
    #: True if a page or image that may contain text was not read.
    needs_ocr: bool = False
    #: The statuses of the individual extraction errors.
    error_statuses: frozenset[Status] = frozenset()
    title: str | None = None
    author: str | None = None
    created: datetime | None = None
    modified: datetime | None = None
    pages: int | None = None
    sender: str | None = None
    recipients: list[str] = field(default_factory=list)
    subject: str | None = None
