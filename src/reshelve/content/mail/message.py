"""A format-independent model of a mail message."""

import codecs
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from reshelve.content.charset_detection import SUPERSET_ENCODINGS


class Body(NamedTuple):
    kind: Literal["text", "html", "rtf"]
    data: bytes
    #: A Python codec name, or None if the message declares none.
    charset: str | None = None
    #: Bodies in the same group are alternative representations of the same content.
    group: int = 0

    @property
    def text(self) -> str:
        return decode_with_fallback(self.data, self.charset)


@dataclass
class Mail:
    subject: str | None = None
    #: The sender and recipients are `Name <address>`, or whichever part is known.
    sender: str | None = None
    to: list[str] = field(default_factory=list)
    cc: list[str] = field(default_factory=list)
    bcc: list[str] = field(default_factory=list)
    date: datetime | None = None
    bodies: list[Body] = field(default_factory=list)
    #: Other text fields: reply-to addresses, contact numbers and addresses, meeting location.
    details: list[str] = field(default_factory=list)
    #: The name and the content id of each attachment. Either may be empty.
    attachments: list[tuple[str, str]] = field(default_factory=list)
    #: The error status if a body could not be read.
    error_status: Literal["encrypted", "failed"] | None = None

    @property
    def recipients(self) -> list[str]:
        return [*self.to, *self.cc, *self.bcc]


def find_codec(charset: str | None) -> str | None:
    """Return the Python codec for `charset`; None if unknown or ASCII, a common false default."""
    label = (charset or "").strip("\"' ").lower().removeprefix("x-").removesuffix("-i")
    try:
        name = codecs.lookup(label.replace("windows-", "cp").replace("cp31j", "cp932")).name
        b"abcd".decode(name, "replace")
    except LookupError, ValueError:
        return None
    return None if name == "ascii" else SUPERSET_ENCODINGS.get(name, name)


def decode_with_fallback(data: bytes, charset: str | None) -> str:
    with suppress(UnicodeError):
        return data.decode(charset or "utf-8")
    with suppress(UnicodeError):
        return data.decode()
    return data.decode(charset or "cp1252", "replace")


def format_address(name: str | None, mailbox: str | None) -> str:
    return f"{name} <{mailbox}>" if name and mailbox and name != mailbox else name or mailbox or ""


def sanitize_attachment_name(name: str | None) -> str:
    """Return `name` with path separators replaced and NUL characters removed."""
    return (name or "").strip().replace("/", "_").replace("\\", "_").replace("\0", "")
