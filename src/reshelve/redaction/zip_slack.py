"""Detect slack: bytes of a zip that belong to no member, and require it to be rewritten."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence

from reshelve.content.containers.zip import DATA_DESCRIPTOR_FLAG, Entry
from reshelve.redaction import RedactionState, charsets

#: The extra fields that contain only timestamps.
TIMESTAMP_FIELD_IDS = (0x000A, 0x5455)
#: The extra fields that contain only numbers, padding or a copy of the name.
_SAFE_FIELD_IDS = (*TIMESTAMP_FIELD_IDS, 0x0001, 0x5855, 0x7855, 0x7875, 0x7075, 0xA220, 0xCAFE)


def iter_extra_fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the ID and the bytes of each field in `extra`. The ID of a truncated field is -1."""
    while extra:
        field_id, size = struct.unpack_from("<HH", extra.ljust(4))
        yield field_id if len(extra) >= 4 + size else -1, extra[: 4 + size]
        extra = extra[4 + size :]


def has_slack(
    data: bytes, entries: Sequence[Entry], comment_size: int, state: RedactionState
) -> bool:
    """Return whether `data` has bytes outside `entries`, such as a deleted member.

    `comment_size` is the total size of the comments that the caller has checked.
    """
    offset = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        name_length, extra_length = struct.unpack_from("<HH", data, entry.offset + 26)
        start = entry.offset + 30 + name_length + extra_length
        extras = entry.extra + data[start - extra_length : start]
        if (
            entry.offset != offset
            or data[offset + 30 : offset + 30 + name_length] != entry.name
            or any(field_id not in _SAFE_FIELD_IDS for field_id, _ in iter_extra_fields(extras))
            or charsets.record_terms_in_bytes(extras, state)
            or not _is_fully_consumed(data[start : start + entry.compressed_size], entry)
        ):
            return True
        offset = start + entry.compressed_size
        if entry.flags & DATA_DESCRIPTOR_FLAG:
            descriptor_pattern = rb"(?s)(?:PK\x07\x08)?.{12}(?:.{8})??(?=PK[\x01\x03])"
            offset += (
                len(match[0])
                if (match := re.match(descriptor_pattern, data[offset : offset + 28]))
                else 0
            )
    offset += sum(46 + len(entry.name + entry.extra) for entry in entries)
    # Zip64 has two more records before the end of central directory record.
    zip64_size = 76 * (data.find(b"PK\6\6", offset) >= 0)
    return len(data) != offset + comment_size + zip64_size + 22


def _is_fully_consumed(member_data: bytes, entry: Entry) -> bool:
    """Return whether the content of `entry` uses all of `member_data`, with no trailing bytes."""
    if entry.method != zipfile.ZIP_DEFLATED:
        return entry.method == zipfile.ZIP_STORED and len(member_data) == entry.size
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    inflater.decompress(member_data, entry.size + 1)
    return inflater.eof and not inflater.unused_data
