"""Deterministic, streaming serialization of an Outlook item as an eml."""

import base64
import re
from collections.abc import Iterable, Iterator
from email.utils import format_datetime
from typing import NamedTuple
from urllib.parse import quote

from reshelve.content import ExtractionError, type_detection
from reshelve.content.containers.streams import open_chunk_stream
from reshelve.content.mail.message import Body, Mail
from reshelve.content.mail.mime import EXTERNAL_BODY, UNREAD_ACCESS_TYPE

_BODY_MEDIA_TYPES = {"text": "text/plain", "html": "text/html", "rtf": "text/rtf"}
_FIELD = re.compile(r"^([!-9;-~]+):.*(?:\n[ \t].*\S.*)*", re.MULTILINE)
_ADDRESS = re.compile(r"(?:(.*) <)?([!-;=?-~]+@[!-;=?-~]+)>?", re.DOTALL)
_FILE_TYPE = re.compile(r"(?!multipart/|message/)[\w.+-]+/[\w.+-]+", re.ASCII | re.IGNORECASE)
# A multiple of 57, so that each block encodes to whole base64 lines.
_BLOCK_BYTES = 57 << 12


class Attachment(NamedTuple):
    name: str
    content: Iterable[bytes] | ExtractionError
    media_type: str | None = None
    content_id: str | None = None
    #: True for output of `serialize_eml`, whose lines cannot collide with the parent's boundary.
    is_generated_eml: bool = False


def serialize_eml(
    mail: Mail, transport_headers: str | None, attachments: Iterable[Attachment], depth: int
) -> Iterator[bytes]:
    """Yield `mail` and its `attachments` as MIME chunks.

    `transport_headers` is the header as received. `depth` makes nested boundaries unique.
    """
    boundary = f"=_part_{depth}_"
    delimiter = f"\r\n--{boundary}\r\n".encode()
    content_type = f'Content-Type: multipart/mixed; boundary="{boundary}"'
    yield _encode_header(
        "MIME-Version: 1.0", content_type, *_iter_header_fields(mail, transport_headers or "")
    )
    if len(mail.bodies) > 1:
        yield delimiter + _encode_header(
            f'Content-Type: multipart/alternative; boundary="{boundary}body"'
        )
        for body in mail.bodies:
            yield f"\r\n--{boundary}body\r\n".encode() + _encode_body(body)
        yield f"\r\n--{boundary}body--".encode()
    else:
        yield delimiter + _encode_body(mail.bodies[0] if mail.bodies else Body("text", b""))
    if mail.details:
        yield delimiter + _encode_body(Body("text", "\n".join(mail.details).encode(), "utf-8"))
    if mail.error_status:
        yield delimiter + _encode_error_placeholder("", mail.error_status)
    for attachment in attachments:
        yield delimiter
        try:
            yield from _encode_attachment(attachment)
        except ExtractionError as error:
            # Write a placeholder and continue with the rest of the message.
            if not isinstance(attachment.content, ExtractionError):
                yield delimiter
            yield _encode_error_placeholder(attachment.name, error.status)
    yield f"\r\n--{boundary}--\r\n".encode()


def _encode_header(*fields: str) -> bytes:
    return "".join(f"{field}\r\n" for field in (*fields, "")).encode(errors="replace")


def _iter_header_fields(mail: Mail, transport_headers: str) -> Iterator[str]:
    generated_fields = {
        "From": _encode_address(mail.sender or ""),
        "To": ",\r\n ".join(map(_encode_address, mail.to)),
        "Cc": ",\r\n ".join(map(_encode_address, mail.cc)),
        "Bcc": ",\r\n ".join(map(_encode_address, mail.bcc)),
        "Subject": _encode_words(mail.subject or ""),
        "Date": format_datetime(mail.date) if mail.date else "",
    }
    # Exchange appends the part headers to the message headers.
    original_header = transport_headers.replace("\r", "").strip().partition("\n\n")[0]
    original_fields = [
        match
        for match in _FIELD.finditer(original_header)
        if not re.match("(?i)content-|mime-", match[1])
    ]
    names = {field[1].title() for field in original_fields}
    yield from (
        f"{name}: {value}"
        for name, value in generated_fields.items()
        if value and name not in names
    )
    yield from (field[0].replace("\n", "\r\n") for field in original_fields)


def _encode_words(text: str) -> str:
    """Return `text` unchanged if it is safe in a header, else as RFC 2047 encoded words."""
    if text.isascii() and text.isprintable() and len(text) < 900 and "=?" not in text:
        return text
    chunks = (
        text[offset : offset + 11].encode(errors="replace") for offset in range(0, len(text), 11)
    )
    return "\r\n ".join(f"=?utf-8?b?{base64.b64encode(chunk).decode()}?=" for chunk in chunks)


def _encode_address(text: str) -> str:
    match = _ADDRESS.fullmatch(text)
    name, mailbox = match.groups("") if match else (text, "")
    if name and (name := _encode_words(name)) in text:
        name = '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", name))
    return f"{name} <{mailbox}>" if name and mailbox else name or mailbox


def _encode_body(body: Body) -> bytes:
    if body.charset:
        content_type, data = (
            f"{_BODY_MEDIA_TYPES[body.kind]}; charset=utf-8",
            body.text.encode(errors="replace"),
        )
    else:
        content_type, data = _BODY_MEDIA_TYPES[body.kind], body.data
    return _encode_header(
        f"Content-Type: {content_type}", "Content-Transfer-Encoding: base64"
    ) + _encode_base64_lines(data)


def _encode_base64_lines(data: bytes) -> bytes:
    return base64.encodebytes(data).replace(b"\n", b"\r\n")


def _format_disposition(name: str) -> str:
    filename_parameter = (
        f"; filename*=utf-8''{quote(name, safe='', errors='replace')}" if name else ""
    )
    return f"Content-Disposition: attachment{filename_parameter}"


def _encode_error_placeholder(name: str, status: str) -> bytes:
    content_type = (
        f"Content-Type: {EXTERNAL_BODY}; access-type={UNREAD_ACCESS_TYPE}; status={status}"
    )
    return _encode_header(content_type, _format_disposition(name))


def _encode_attachment(attachment: Attachment) -> Iterator[bytes]:
    name, content, content_type, content_id, is_generated_eml = attachment
    if isinstance(content, ExtractionError):
        raise content
    fields = [_format_disposition(name)]
    if content_id and content_id.isascii() and content_id.isprintable():
        fields.append(f"Content-ID: <{content_id.strip('<>')}>")
    source = open_chunk_stream(content)
    if is_generated_eml:
        yield _encode_header(f"Content-Type: {type_detection.EML}", *fields)
        yield from iter(lambda: source.read(_BLOCK_BYTES), b"")
        return
    content_type = (
        content_type
        if content_type and _FILE_TYPE.fullmatch(content_type)
        else type_detection.UNKNOWN
    )
    yield _encode_header(
        f"Content-Type: {content_type}", "Content-Transfer-Encoding: base64", *fields
    )
    while block := source.read(_BLOCK_BYTES):
        yield _encode_base64_lines(block)
