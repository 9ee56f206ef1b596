"""Lenient parsing of MIME header fields."""

import binascii
import re
from datetime import UTC, datetime
from email.utils import getaddresses, parsedate_to_datetime
from urllib.parse import unquote_to_bytes

from reshelve.content.mail.message import decode_with_fallback, find_codec, format_address
from reshelve.content.mail.transfer_encoding import decode_base64_chunks

_FIELD = re.compile(rb"([!-9;-~]+)[ \t]*:[ \t]*(.*(?:\n[ \t].*)*)\n?")
_ENVELOPE = re.compile(rb">?From [^:].*\n(?=[!-9;-~]+:)")
_MALFORMED_LINE = re.compile(
    rb"[^\r\n].*\n(?=(?:.+\n){0,3}?(?i:content-|mime-|subject:|to:|from:))"
)
_PARAMETER = re.compile(rb'[;\s]([\w-]+)(?:\*(\d{1,4}))?(\*)?\s*=\s*(?:"((?:\\.|[^"])*)"?|([^;]*))')
_ENCODED_WORD = re.compile(r"=\?([^?\s*]+)[^?\s]*\?([bq])\?([^?]*)\?=", re.IGNORECASE)
_ENCODED_WORDS = re.compile(
    rf"{_ENCODED_WORD.pattern}(?:\s*{_ENCODED_WORD.pattern})*", re.IGNORECASE
)


def parse_header(data: bytes, offset: int, end: int) -> tuple[dict[bytes, bytes], int]:
    """Parse the header in `data[offset:end]`; return its fields and the offset of the body."""
    fields: dict[bytes, bytes] = {}
    if envelope := _ENVELOPE.match(data, offset, end):
        offset = envelope.end()
    while match := _FIELD.match(data, offset, end) or (
        fields and _MALFORMED_LINE.match(data, offset, end)
    ):
        offset = match.end()
        if match.re is _FIELD:
            name, value = match[1].lower(), match[2].translate(None, b"\r\n").strip()
            if name not in fields:
                fields[name] = value
            elif name in (b"to", b"cc", b"bcc"):
                fields[name] += b", " + value
    offset += data.startswith(b"\r", offset, end)
    return fields, offset + data.startswith(b"\n", offset, end)


def parse_header_parameters(field: bytes) -> tuple[str, dict[str, str]]:
    """Return the lowercase main value of `field` and its RFC 2231-decoded parameters."""
    sections: dict[bytes, dict[int, bytes]] = {}
    charsets: dict[bytes, str | None] = {}
    for name, number, is_extended, quoted_value, unquoted_value in _PARAMETER.findall(field):
        name, section_index = name.lower(), int(number or 0)
        value = quoted_value.replace(b'\\"', b'"').replace(b"\\\\", b"\\") or unquoted_value.strip()
        if is_extended and not section_index and value.count(b"'") >= 2:
            charset, _, value = value.split(b"'", 2)
            charsets[name] = find_codec(charset.decode("latin-1"))
        if is_extended or section_index not in sections.get(name, ()):
            sections.setdefault(name, {})[section_index] = (
                unquote_to_bytes(value) if is_extended else value
            )
    parameters = {}
    for name, parts in sections.items():
        value = decode_with_fallback(
            b"".join(parts[index] for index in sorted(parts)), charsets.get(name)
        )
        parameters[name.decode()] = value if name == b"boundary" else _decode_encoded_words(value)
    main_value = field.partition(b";")[0].split() or [b""]
    return main_value[0].strip(b'"').lower().decode("latin-1"), parameters


def decode_header_value(field: bytes) -> str:
    return _decode_encoded_words(decode_with_fallback(field, None))


def _decode_encoded_words(text: str) -> str:
    return _ENCODED_WORDS.sub(_decode_word_sequence, text) if "=?" in text else text


def _decode_word_sequence(match: re.Match[str]) -> str:
    # Adjacent words are joined before decoding, since a character may span two of them.
    runs: list[tuple[str, bytearray]] = []
    for charset, encoding, text in _ENCODED_WORD.findall(match[0]):
        if not runs or runs[-1][0] != charset:
            runs.append((charset, bytearray()))
        if encoding in "bB":
            runs[-1][1].extend(b"".join(decode_base64_chunks(iter([text.encode()]))))
        else:
            runs[-1][1].extend(binascii.a2b_qp(text.encode(), header=True))
    return "".join(decode_with_fallback(bytes(data), find_codec(charset)) for charset, data in runs)


def parse_addresses(field: bytes) -> list[str]:
    if not field:
        return []
    text = decode_with_fallback(field, None)
    pairs = [pair for pair in getaddresses([text]) if any(pair)]
    # Return an invalid address list as one string, since parsing it would drop words.
    if not pairs or not all("@" in mailbox for _, mailbox in pairs):
        return [_decode_encoded_words(text)]
    return [format_address(_decode_encoded_words(name), mailbox) for name, mailbox in pairs]


def parse_header_date(text: str) -> datetime | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat) if text else ():
        try:
            timestamp: datetime = parse(text)
            return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
        except ValueError, OverflowError:
            continue
    return None
