"""Objects embedded in RTF, which are hex-encoded OLE 1 objects."""

import binascii
import re
import struct
from collections.abc import Iterator
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    SizeCallback,
    find_marker_ends,
    iter_byte_range,
    iter_file_chunks,
    open_chunk_stream,
    take_bytes,
    translate_parser_errors,
)
from reshelve.content.ole import embedded_objects

_EMBEDDED_FORMAT_ID = 2
_WINDOW_BYTES = 1 << 16
_NOT_HEX = bytes(set(range(256)) - set(b"0123456789abcdefABCDEF"))
_CONTROL = re.compile(rb"\\([a-zA-Z]*)(-?\d+)? ?")


def iter_rtf_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    for number, start in enumerate(find_marker_ends(file, b"\\objdata"), 1):
        # After an odd number of backslashes, the match is escaped text.
        file.seek(prefix_start := max(start - 72, 0))
        prefix = file.read(start - prefix_start - len(b"\\objdata"))
        if (len(prefix) - len(prefix.rstrip(b"\\"))) % 2:
            continue
        name = f"object{number}"
        try:
            with translate_parser_errors("the embedded object is corrupt"):
                yield from _parse_ole1_object(
                    open_chunk_stream(_decode_group_data(file, start)), name, settings, declare_size
                )
        except ExtractionError as error:
            if error.status == "too_large":
                raise
            yield Member(name, None, error)


def _parse_ole1_object(
    data: IO[bytes], name: str, settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    if data.read(8)[4:] != struct.pack("<I", _EMBEDDED_FORMAT_ID):
        return
    class_name, _topic, _item = (
        data.read(min(_read_uint32(data), _WINDOW_BYTES)).lower() for _ in range(3)
    )
    native_data = take_bytes(iter_file_chunks(data), _read_uint32(data))
    if class_name.startswith(b"package"):
        # Some producers also wrap the packaged file in a compound file.
        source = open_chunk_stream(native_data)
        if source.peek(2)[:2] == b"\2\0":
            yield from embedded_objects.unwrap_packager_object(source, name)
            return
        native_data = iter_file_chunks(source)
    if not class_name.startswith((b"equation", b"forms.")):
        yield from embedded_objects.iter_object_members(native_data, name, settings, declare_size)


def _read_uint32(data: IO[bytes]) -> int:
    return int.from_bytes(data.read(4), "little")


def _decode_group_data(file: IO[bytes], offset: int) -> Iterator[bytes]:
    """Yield the decoded hex and binary data from `offset` to the end of the RTF group."""
    depth, pending_digit = 0, b""
    while True:
        file.seek(offset)
        if not (window := file.read(_WINDOW_BYTES)):
            return
        delimiter_offsets = [
            index for delimiter in b"\\{}" if (index := window.find(delimiter)) >= 0
        ]
        end = min(delimiter_offsets, default=len(window))
        digits = pending_digit + (b"" if depth else window[:end].translate(None, _NOT_HEX))
        even_length = len(digits) & ~1
        offset, pending_digit = offset + end, digits[even_length:]
        file.seek(offset)
        lookahead = file.read(48) if delimiter_offsets else b""
        yield binascii.a2b_hex(digits[:even_length])
        if control := _CONTROL.match(lookahead):
            offset += max(control.end(), 2)
            if control[1] == b"bin" and (size := int(control[2] or 0)) > 0:
                yield from () if depth else iter_byte_range(file, offset, size)
                offset += size
        elif lookahead:
            offset, depth = offset + 1, depth + (1 if lookahead.startswith(b"{") else -1)
            if depth < 0:
                return
