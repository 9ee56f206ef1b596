"""Splitting a MIME message into parts by searching for boundaries.

The `email` package parses every line of every attachment, and cannot return the original bytes of
an attached message.
"""

import binascii
import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from reshelve.content import ExtractionError
from reshelve.content.containers.streams import CHUNK_BYTES
from reshelve.content.mail.headers import parse_header, parse_header_parameters
from reshelve.content.mail.transfer_encoding import decode_base64_chunks, decode_uuencoded

_MAX_MESSAGE_BYTES = 400_000_000
MAX_PART_DEPTH = 100
_BOM_ENCODINGS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
MESSAGE_TYPES = ("message/rfc822", "message/global", "message/news")
RTF_TYPES = ("text/rtf", "application/rtf")
PLAIN_TEXT_TYPES = ("text/plain", "text/enriched", "text/richtext", "message/delivery-status")


class Part(NamedTuple):
    fields: dict[bytes, bytes]
    media_type: str
    parameters: dict[str, str]
    content: memoryview
    group: int

    def get_disposition(self) -> tuple[str, dict[str, str]]:
        return parse_header_parameters(self.fields.get(b"content-disposition", b""))

    def get_file_name(self) -> str:
        return self.get_disposition()[1].get("filename") or self.parameters.get("name", "")

    def is_body(self) -> bool:
        is_text = self.media_type in (*PLAIN_TEXT_TYPES, *RTF_TYPES, "text/html")
        return is_text and self.get_disposition()[0] != "attachment" and not self.get_file_name()

    def is_encrypted(self) -> bool:
        is_enveloped = "enveloped" in self.parameters.get("smime-type", "").lower()
        return is_enveloped or self.media_type == "multipart/encrypted"

    def iter_chunks(self) -> Iterator[bytes]:
        transfer_encoding = self.fields.get(b"content-transfer-encoding", b"").lower()
        content = self.content
        raw_chunks = (
            bytes(content[offset : offset + CHUNK_BYTES])
            for offset in range(0, len(content), CHUNK_BYTES)
        )
        if transfer_encoding.startswith(b"base64"):
            yield from decode_base64_chunks(raw_chunks)
        elif transfer_encoding.startswith(b"quoted-printable"):
            yield binascii.a2b_qp(content)
        elif b"uue" in transfer_encoding:
            yield decode_uuencoded(bytes(content))
        else:
            yield from raw_chunks


def load_message(file: IO[bytes]) -> tuple[bytes, int]:
    """Return the message in an ASCII-compatible encoding, and the offset of its header."""
    if file.seek(0, io.SEEK_END) > _MAX_MESSAGE_BYTES:
        raise ExtractionError(
            "too_large", f"the message exceeds the size limit of {_MAX_MESSAGE_BYTES:,} bytes"
        )
    file.seek(0)
    data = file.read()
    utf16_encoding = _BOM_ENCODINGS.get(data[:2]) or {0: "utf-16-be", 1: "utf-16-le"}.get(
        data.find(0, 0, 2)
    )
    if utf16_encoding:
        data = data.decode(utf16_encoding, "replace").encode()
        data = re.sub(rb"(?i)(charset=\"?)utf-16(?:-?[bl]e)?", rb"\1utf-8", data)
    if data.find(b"\n", 0, 8192) < 0:
        data = data.replace(b"\r", b"\n")
    head = data[:1024]
    return data, len(head) - len(head.removeprefix(b"\xef\xbb\xbf").lstrip())


def iter_mime_parts(
    data: bytes,
    start: int,
    end: int,
    group_ids: Iterator[int],
    group: int | None = None,
    default_media_type: str = "text/plain",
    depth: int = 0,
) -> Iterator[Part]:
    """Yield the leaf parts of `data[start:end]`, drawing new group numbers from `group_ids`."""
    if depth > MAX_PART_DEPTH:
        raise ExtractionError(
            "too_large", f"MIME part nesting exceeds the depth limit of {MAX_PART_DEPTH}"
        )
    fields, start = parse_header(data, start, end)
    media_type, parameters = parse_header_parameters(fields.get(b"content-type", b""))
    media_type = media_type if "/" in media_type else default_media_type
    if media_type.startswith("multipart/") and media_type != "multipart/encrypted":
        if spans := find_part_ranges(data, start, end, parameters.get("boundary", "").encode()):
            if media_type == "multipart/alternative" and group is None:
                group = next(group_ids)
            default_media_type = (
                MESSAGE_TYPES[0] if media_type == "multipart/digest" else "text/plain"
            )
            for part_start, part_end in spans:
                yield from iter_mime_parts(
                    data, part_start, part_end, group_ids, group, default_media_type, depth + 1
                )
                # Only the first part of a related or mixed multipart belongs to the alternative
                # group.
                group = group if media_type == "multipart/alternative" else None
            return
        media_type = "text/plain"
    content = memoryview(data)[start:end]
    yield Part(fields, media_type, parameters, content, next(group_ids) if group is None else group)


def find_part_ranges(data: bytes, start: int, end: int, boundary: bytes) -> list[tuple[int, int]]:
    """Return the (start, end) offsets of the parts delimited by `boundary`."""
    boundary_suffix = re.compile(rb"(--)?[ \t]*(?:\r?\n|\Z)")
    delimiter, part_start, offset = b"\n--" + boundary, None, start - 1
    spans: list[tuple[int, int]] = []
    while boundary and (delimiter_offset := data.find(delimiter, max(offset, 0), end)) >= 0:
        offset = delimiter_offset + len(delimiter)
        if not (suffix_match := boundary_suffix.match(data, offset, end)):
            continue
        if part_start is not None and delimiter_offset > part_start:
            spans.append((part_start, delimiter_offset - data.endswith(b"\r", 0, delimiter_offset)))
        if suffix_match[1]:
            return spans
        part_start = suffix_match.end()
    return spans if part_start is None or part_start == end else [*spans, (part_start, end)]
