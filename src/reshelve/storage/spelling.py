"""Lossless conversion between file name bytes and valid Unicode strings.

A byte that is not UTF-8 is escaped as U+FFFD and two hex digits. A real U+FFFD that looks like an
escape is itself escaped, so distinct names never decode to the same string.
"""

import os
import re

_ESCAPE_PREFIX = "\ufffd"
_NEEDS_ESCAPE = re.compile("[\udc80-\udcff]|\ufffd(?=[89A-F][0-9A-F])")
_ESCAPE_SEQUENCE = re.compile(_ESCAPE_PREFIX.encode() + rb"([89A-F][0-9A-F])")


def decode_path(raw: bytes) -> str:
    text = raw.decode("utf-8", "replace")
    if _ESCAPE_PREFIX not in text:
        return text
    return _NEEDS_ESCAPE.sub(_escape_match, raw.decode("utf-8", "surrogateescape"))


def encode_path(text: str) -> bytes:
    if _ESCAPE_PREFIX not in text:
        return text.encode()
    return _ESCAPE_SEQUENCE.sub(lambda match: bytes([int(match[1], 16)]), text.encode())


def location_of(folder: str | os.PathLike[str]) -> str:
    """Return the location of the local directory `folder`, with links resolved."""
    text = decode_path(os.fsencode(os.path.realpath(folder)))
    return text.replace(os.sep, "/").rstrip("/") + "/"


def _escape_match(match: re.Match[str]) -> str:
    return "".join(
        f"{_ESCAPE_PREFIX}{byte:02X}" for byte in match[0].encode("utf-8", "surrogateescape")
    )
