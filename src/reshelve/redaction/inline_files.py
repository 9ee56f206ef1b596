"""Redact files that are embedded in text as base64 or uuencoding."""

import base64
import binascii
from collections.abc import Iterator

from reshelve.content import encoded_files
from reshelve.redaction import RedactionError, RedactionState, escapes
from reshelve.redaction.offset_map import OPAQUE, Change, MappedText


def edit_inline_files(source: str, state: RedactionState) -> tuple[MappedText, list[Change]]:
    """Return a view of `source` without its inline files, and the changes that redact them."""
    placeholders, changes = [], []
    for match in encoded_files.find_encoded_files(source):
        if match["encrypted"]:
            raise RedactionError("the document contains an encrypted block")
        start, end = match.span(encoding := match.lastgroup or "")
        placeholders.append((start, end, OPAQUE))
        data = encoded_files.decode_file(match)
        if (copy := state.redact_nested(data)) is not data:
            encoded_text = (
                base64.b64encode(copy).decode()
                if encoding == "base64"
                else "".join(_iter_uuencoded_lines(copy))
            )
            changes.append(
                (
                    start,
                    end,
                    encoded_text.replace("\n", "\r\n") if "\r" in match[0] else encoded_text,
                )
            )
            state.dropped_texts.append(match[encoding])
    return MappedText(source, placeholders, is_syntax=True).apply_decoders(
        escapes.decode_invalid_bytes
    ), changes


def _iter_uuencoded_lines(data: bytes) -> Iterator[str]:
    for offset in range(0, len(data), 45):
        yield binascii.b2a_uu(data[offset : offset + 45], backtick=True).decode()
    yield "`\n"
