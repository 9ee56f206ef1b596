"""Redact MIME messages and web archives. A part without terms keeps its original bytes."""

import base64
import binascii
import io
import re

from reshelve.content import ExtractionError, type_detection
from reshelve.content.charset_detection import detect_encoding, iter_decoded_chunks
from reshelve.content.mail import mime_parts
from reshelve.content.mail.headers import parse_header, parse_header_parameters
from reshelve.content.mail.message import find_codec
from reshelve.redaction import (
    RedactionError,
    RedactionState,
    charsets,
    mail_headers,
    markup,
    plain_text,
)

_MESSAGE_TYPES = (*mime_parts.MESSAGE_TYPES, "text/rfc822-headers", "message/global-headers")
_TEXT_TYPES = (
    type_detection.TEXT,
    type_detection.HTML,
    type_detection.XML,
    type_detection.SVG,
    type_detection.UNKNOWN,
)
#: Non-base64 lines, such as the footer that a mailing list appends to a base64 body.
_NOT_BASE64 = re.compile(rb"(?:^.*[^A-Za-z0-9+/=\s].*\n?|^.*\S[ \t]+\S.*\n?)+", re.MULTILINE)
_CONTENT_DEPENDENT_FIELDS = (b"content-md5", b"content-length")
_TRANSFER_ENCODING_FIELD = b"content-transfer-encoding"


def edit_message(data: bytes, state: RedactionState) -> bytes:
    try:
        message, start = mime_parts.load_message(io.BytesIO(data))
    except ExtractionError as error:
        raise RedactionError(str(error)) from None
    newline = b"\r\n" if b"\r\n" in message[start : start + 1000] else b"\n"
    copy = message[:start] + _MessageEditor(state, newline).edit_entity(
        message[start:], "text/plain", 0
    )
    return data if copy == message else copy


class _MessageEditor:
    def __init__(self, state: RedactionState, newline: bytes) -> None:
        self._state, self._newline = state, newline

    def edit_entity(self, data: bytes, default_type: str, depth: int) -> bytes:
        """Redact the MIME entity `data`. `default_type` applies if it declares no Content-Type."""
        if depth > mime_parts.MAX_PART_DEPTH:
            raise RedactionError(
                f"MIME parts are nested more than {mime_parts.MAX_PART_DEPTH} levels deep"
            )
        fields, start = parse_header(data, 0, len(data))
        media_type, parameters = parse_header_parameters(fields.get(b"content-type", b""))
        media_type, body = media_type if "/" in media_type else default_type, data[start:]
        part = mime_parts.Part(fields, media_type, parameters, memoryview(body), 0)
        if part.is_encrypted() or media_type == "message/partial":
            raise RedactionError(
                "a MIME part is encrypted, or is a message fragment (message/partial)"
            )
        header = mail_headers.edit_header(data[:start], self._state, self._newline)
        boundary = parameters.get("boundary", "").encode()
        if not media_type.startswith("multipart/"):
            header, copy = self._edit_leaf(header, part, depth)
        elif spans := mime_parts.find_part_ranges(data, start, len(data), boundary):
            default_type = _MESSAGE_TYPES[0] if media_type == "multipart/digest" else "text/plain"
            content_type = parse_header(header, 0, len(header))[0][b"content-type"]
            delimiters = (
                b"--" + boundary,
                b"--" + parse_header_parameters(content_type)[1]["boundary"].encode(),
            )
            chunks = []
            for part_start, part_end in spans:
                chunks.append(self._edit_between_parts(data[start:part_start], *delimiters))
                chunks.append(self.edit_entity(data[part_start:part_end], default_type, depth + 1))
                start = part_end
            copy = b"".join([*chunks, self._edit_between_parts(data[start:], *delimiters)])
        else:
            header, copy = self._edit_leaf(header, part._replace(media_type="text/plain"), depth)
        return (
            header if copy == body else _remove_fields(header, *_CONTENT_DEPENDENT_FIELDS)
        ) + copy

    def _edit_between_parts(self, data: bytes, boundary: bytes, new_boundary: bytes) -> bytes:
        """Redact the preamble or epilogue in `data`, and replace `boundary` by `new_boundary`."""
        chunks = re.split(rb"(?m)^%b(?=(?:--)?[ \t]*\r?$)" % re.escape(boundary), data)
        if any(re.search(rb"(?im)^content-transfer-encoding:\s*[bq]", chunk) for chunk in chunks):
            raise RedactionError("the message has an encoded part outside its MIME boundaries")
        return new_boundary.join(plain_text.edit_plain_text(chunk, self._state) for chunk in chunks)

    def _edit_leaf(self, header: bytes, part: mime_parts.Part, depth: int) -> tuple[bytes, bytes]:
        """Return the header and the redacted, transfer-encoded body of the non-multipart `part`."""
        body, transfer_encoding = (
            bytes(part.content),
            part.fields.get(_TRANSFER_ENCODING_FIELD, b"").lower(),
        )
        if b"uue" in transfer_encoding and re.search(
            rb"(?m)^begin [0-7]{3,4} .*\n(?:[ -`]*\r?\n)+?end\b", body
        ):
            return header, plain_text.edit_plain_text(body, self._state)
        if b"uue" in transfer_encoding:
            raise RedactionError("a uuencoded MIME part is corrupt")
        if transfer_encoding.startswith(b"base64"):
            edited_body = _NOT_BASE64.sub(
                lambda match: plain_text.edit_plain_text(match[0], self._state), body
            )
            if edited_body != body:
                # The extractors also decode these lines as base64, which produces garbage.
                self._state.dropped_texts += iter_decoded_chunks(
                    io.BytesIO(b"".join(part.iter_chunks()))
                )
                body, part = edited_body, part._replace(content=memoryview(edited_body))
        data = b"".join(part.iter_chunks())
        copy = self._edit_content(data, part, depth)
        if transfer_encoding.startswith(b"base64"):
            return header, body if copy == data else self._encode_base64(copy)
        if copy == data:
            return header, body
        is_text = part.media_type.startswith(("text/", "message/")) and b"\0" not in copy
        if is_text and transfer_encoding.startswith(b"quoted-printable"):
            return header, re.sub(rb"\r?\n", self._newline, binascii.b2a_qp(copy))
        if is_text:
            return header, copy
        lines = (
            _remove_fields(header, _TRANSFER_ENCODING_FIELD).rstrip(b"\r\n"),
            b"Content-Transfer-Encoding: base64",
        )
        return self._newline.join([*filter(None, lines), b"", b""]), self._encode_base64(copy)

    def _encode_base64(self, data: bytes) -> bytes:
        return base64.encodebytes(data).replace(b"\n", self._newline)

    def _edit_content(self, data: bytes, part: mime_parts.Part, depth: int) -> bytes:
        """Redact `data`, the transfer-decoded body of `part`."""
        media_type, charset = (
            type_detection.detect_media_type(io.BytesIO(data)),
            find_codec(part.parameters.get("charset")),
        )
        if part.media_type in _MESSAGE_TYPES and media_type in _TEXT_TYPES[:-1]:
            # The message has too few header fields for type detection to recognize it.
            return self.edit_entity(data, "text/plain", depth + 1)
        if not (part.is_body() and media_type in _TEXT_TYPES):
            data = self._state.redact_nested(data)
            if not (charset and media_type in _TEXT_TYPES[:2]):
                return data
        is_html = part.media_type == "text/html" or (
            media_type == type_detection.HTML and not part.is_body()
        )
        if charset is None:
            charset = markup.detect_markup_encoding(data) if is_html else detect_encoding(data)
        elif not _is_decodable(data, charset) and _is_decodable(data, "utf-8"):
            charset = "utf-8"
        editor = markup.edit_html_text if is_html else plain_text.edit_text
        return charsets.edit_encoded_text(data, charset, editor, self._state)


def _is_decodable(data: bytes, charset: str) -> bool:
    return data.decode(charset, "ignore") == data.decode(charset, "replace")


def _remove_fields(header: bytes, *names: bytes) -> bytes:
    """Return `header` without the fields whose lowercase names are in `names`."""
    return mail_headers.FIELD_PATTERN.sub(
        lambda match: b"" if (match[1] or b"").lower() in names else match[0], header
    )
