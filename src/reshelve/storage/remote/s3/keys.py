"""Keys as paths, and listings as entries.

A key is any UTF-8, so a byte that is not UTF-8 can mark a step that no path could hold: an empty
one, "." or "..", or the name of an object that is also a prefix.
"""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from urllib.parse import unquote_to_bytes
from xml.etree.ElementTree import Element

from reshelve.storage.remote.client import DIRECTORY_MODE, FILE_MODE, Entry

MARK, _NUL = b"\xff", b"\xfe"


def key_of(path: bytes) -> bytes:
    return path.replace(MARK, b"").replace(_NUL, b"\0")


def _name_of(step: bytes) -> bytes:
    return MARK * (step in (b"", b".", b"..")) + step.replace(b"\0", _NUL)


def version_of(etag: str | None) -> int:
    """It takes the place of a change time, and shows every change."""
    tag = (etag or "").removeprefix("W/").strip('"')
    return int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=8).digest()) >> 1


def keys_in(page: Element, path: str) -> Iterator[bytes]:
    """Not every server encodes them when asked to."""
    is_encoded = page.findtext("EncodingType") == "url"
    for element in page.iterfind(path):
        text = element.text or ""
        yield unquote_to_bytes(text.replace("+", " ")) if is_encoded else text.encode()


def entries_in(page: Element, prefix: bytes) -> Iterator[Entry]:
    for key in keys_in(page, "CommonPrefixes/Prefix"):
        if key != prefix:
            yield Entry(_name_of(key[len(prefix) : -1]), DIRECTORY_MODE)
    for key, found in zip(keys_in(page, "Contents/Key"), page.iterfind("Contents"), strict=True):
        step, size = key[len(prefix) :], int(found.findtext("Size") or 0)
        if step.endswith(b"/"):
            # Some servers list the marker of an empty folder in place of its prefix.
            yield Entry(_name_of(step[:-1]), DIRECTORY_MODE)
        elif step or size:
            written = datetime.fromisoformat(found.findtext("LastModified") or "").timestamp()
            version = version_of(found.findtext("ETag"))
            yield Entry(_name_of(step), FILE_MODE, size, int(written) * 10**9, version)
