"""mbox mailboxes: concatenated messages, each preceded by a line that starts with `From `."""

import io
import re
from collections.abc import Iterator
from typing import IO

from reshelve.content import ExtractionOptions, Member
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    iter_byte_range,
    open_chunk_stream,
)
from reshelve.content.mail.mime import parse_name_and_date

# Some producers do not escape "From " in a body, so a header field must follow the separator.
_SEPARATOR = re.compile(rb"\nFrom (?:[^\n]{0,400}\d:\d\d[^\n]{0,80}|\S{0,400}\s?)\n(?=[!-9;-~]+:)")
_OVERLAP_BYTES = 2048
_ESCAPED_FROM = re.compile(rb"\n>(>*From )")


def iter_mbox_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    for start, end in iter_message_ranges(file):
        head = b"".join(iter_byte_range(file, start, min(end - start, 1 << 16)))
        yield Member(
            *parse_name_and_date(head),
            open_chunk_stream(_unescape_from_lines(iter_byte_range(file, start, end - start))),
        )


def iter_message_ranges(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) offsets of each message in `file`."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = len(file.readline(_OVERLAP_BYTES))
    for window_offset in range(0, file_size, CHUNK_BYTES):
        file.seek(window_offset)
        window = file.read(CHUNK_BYTES + _OVERLAP_BYTES)
        for match in _SEPARATOR.finditer(window):
            if (offset := match.start()) < CHUNK_BYTES and window_offset + offset >= start:
                yield start, _trim_blank_line(file, start, window_offset + offset + 1)
                start = window_offset + match.end()
    if start < file_size:
        yield start, _trim_blank_line(file, start, file_size)


def _trim_blank_line(file: IO[bytes], start: int, end: int) -> int:
    """Return `end`, moved back over a trailing blank line if there is one."""
    file.seek(offset := max(end - 3, start))
    tail = file.read(end - offset)
    return end - (2 if tail == b"\n\r\n" else tail.endswith(b"\n\n"))


def _unescape_from_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    remainder = b""
    for chunk in chunks:
        chunk = remainder + chunk
        split_index = chunk.rfind(b"\n", -_OVERLAP_BYTES)
        chunk, remainder = (
            (chunk, b"") if split_index < 0 else (chunk[:split_index], chunk[split_index:])
        )
        yield _ESCAPED_FROM.sub(rb"\n\1", chunk)
    yield _ESCAPED_FROM.sub(rb"\n\1", remainder)
