"""MIME messages: headers, bodies and attachments."""

import re
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import SizeCallback, open_chunk_stream
from reshelve.content.mail.headers import (
    decode_header_value,
    parse_addresses,
    parse_header,
    parse_header_date,
)
from reshelve.content.mail.message import Body, Mail, find_codec, sanitize_attachment_name
from reshelve.content.mail.mime_parts import (
    MESSAGE_TYPES,
    PLAIN_TEXT_TYPES,
    RTF_TYPES,
    iter_mime_parts,
    load_message,
)

#: The media type of a placeholder part, and our access type for an unreadable attachment.
EXTERNAL_BODY, UNREAD_ACCESS_TYPE = "message/external-body", "x-unread"
#: Fields that are extracted separately or are only machine-readable.
_STANDARD_FIELDS = re.compile(
    rb"(?im)^(?:>?From .*|(?:from|to|b?cc|subject|date|sender|reply-to|message-id|references"
    rb"|in-reply-to|return-path|delivered-to|importance|priority|precedence|status|user-agent"
    rb"|(?:x-|content-|mime-|received|dkim-|domainkey-|arc-|authentication-|auto-|autocrypt"
    rb"|thread-|list-|accept-?language)[\w-]*)[ \t]*:.*(?:\n[ \t].*)*)\n?"
)


def read_eml(file: IO[bytes]) -> Mail:
    """Parse the headers and bodies of `file`. Attachments are listed but not decoded."""
    data, start = load_message(file)
    fields, end = parse_header(data, start, len(data))
    mail = Mail(
        subject=decode_header_value(fields.get(b"subject", b"")) or None,
        sender=", ".join(parse_addresses(fields.get(b"from") or fields.get(b"sender", b"")))
        or None,
        to=parse_addresses(fields.get(b"to", b"")),
        cc=parse_addresses(fields.get(b"cc", b"")),
        bcc=parse_addresses(fields.get(b"bcc", b"")),
        date=parse_header_date(fields.get(b"date", b"").decode("latin-1")),
    )
    address_lists = (parse_addresses(fields.get(name, b"")) for name in (b"reply-to", b"sender"))
    mail.details = [
        address for addresses in address_lists for address in addresses if address != mail.sender
    ]
    # A memo or form may be detected as a message and have custom fields.
    mail.details += map(
        decode_header_value, _STANDARD_FIELDS.sub(b"", data[start:end]).strip().splitlines()
    )
    for part in iter_mime_parts(data, start, len(data), count()):
        if part.is_encrypted():
            mail.error_status = "encrypted"
        elif part.is_body():
            charset = find_codec(part.parameters.get("charset"))
            body = Body("text", b"".join(part.iter_chunks()), charset, part.group)
            if part.media_type not in PLAIN_TEXT_TYPES:
                body = body._replace(kind="rtf" if part.media_type in RTF_TYPES else "html")
            mail.bodies.append(body)
        else:
            content_id = part.fields.get(b"content-id", b"").decode("latin-1")
            mail.attachments.append((sanitize_attachment_name(part.get_file_name()), content_id))
    return mail


def iter_mime_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    data, start = load_message(file)
    for part in iter_mime_parts(data, start, len(data), count()):
        if part.is_body():
            continue
        name = sanitize_attachment_name(part.get_file_name())
        modified = parse_header_date(part.get_disposition()[1].get("modification-date", ""))
        if part.is_encrypted():
            yield Member(name, modified, ExtractionError("encrypted", "the message is encrypted"))
        elif part.media_type == EXTERNAL_BODY:
            if part.parameters.get("access-type") == UNREAD_ACCESS_TYPE:
                yield Member(name, modified, _build_placeholder_error(part.parameters))
        elif part.media_type in MESSAGE_TYPES:
            subject_name, sent_date = parse_name_and_date(next(part.iter_chunks(), b""))
            file_name = name if name.lower().endswith((".eml", ".mht")) else name and name + ".eml"
            yield Member(
                file_name or subject_name,
                modified or sent_date,
                open_chunk_stream(part.iter_chunks()),
            )
        else:
            yield Member(name, modified, open_chunk_stream(part.iter_chunks()))


def _build_placeholder_error(parameters: dict[str, str]) -> ExtractionError:
    # The placeholder is untrusted input, so its parameters are not copied into the reason.
    if parameters.get("status") == "failed":
        return ExtractionError("failed", "the message part is corrupt in the mailbox")
    return ExtractionError(
        "unsupported", "the message part could not be extracted from the mailbox"
    )


def parse_name_and_date(head: bytes) -> tuple[str, datetime | None]:
    """Return a file name and a date derived from the message header in `head`."""
    fields, _ = parse_header(head, 0, len(head))
    name = build_message_name(decode_header_value(fields.get(b"subject", b"")), ".eml")
    return name, parse_header_date(fields.get(b"date", b"").decode("latin-1"))


def build_message_name(subject: str | None, extension: str) -> str:
    return (
        sanitize_attachment_name(" ".join((subject or "").split()))[:100] or "message"
    ) + extension
