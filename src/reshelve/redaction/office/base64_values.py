"""Redact base64 values, such as citation data or an image in custom XML."""

import base64
import binascii
import io
import re

from reshelve.content import type_detection
from reshelve.redaction import RedactionState, verification

#: Matches, in the XML source of a part, any value that `decode_payload` would decode.
SOURCE_PATTERN = re.compile(r'[>"]\s*[A-Za-z0-9+/]{16,}[=\s"<]')
_BASE64 = re.compile(r"\s*(?:[A-Za-z0-9+/]{16,}\s+)*[A-Za-z0-9+/]*={0,2}\s*")
_CONTAINER_SIGNATURE = re.compile(
    rb"PK\x03\x04|\x1f\x8b\x08|^.{0,8}\x78[\x01\x9c\xda]|%PDF-|\xd0\xcf\x11\xe0"
)


def decode_payload(value: str) -> bytes:
    """Return `value` decoded from base64, or empty bytes if it does not look like base64.

    Long words and hexadecimal strings are rejected, although they would decode to garbage.
    """
    if len(value) < 16 or not _BASE64.fullmatch(value) or value.lower() == value:
        return b""
    try:
        data = base64.b64decode(value)
    except binascii.Error:
        return b""
    is_text = re.fullmatch(rb"[\0\t\r\n -~]*", data)
    return data if is_text or len(data) > 100 or value.rstrip().endswith("=") else b""


def is_raster_image(data: bytes) -> bool:
    return type_detection.detect_media_type(io.BytesIO(data)) in type_detection.RASTER


def may_contain_terms(data: bytes, state: RedactionState) -> bool:
    """Return whether `data` contains a term, or is a container that a byte search cannot read."""
    return bool(_CONTAINER_SIGNATURE.search(data)) or verification.has_terms_in_bytes(data, state)


def edit_base64_value(value: str, state: RedactionState) -> str:
    """Redact the base64 `value`: edit an image, and remove other data that may contain a term."""
    if not (data := decode_payload(value)):
        return value
    if is_raster_image(data):
        copy = state.redact_nested(data)
        return value if copy is data else base64.b64encode(copy).decode()
    if not may_contain_terms(data, state):
        return value
    state.notes["encoded data removed"] += 1
    state.dropped_texts.append(value)
    return ""
