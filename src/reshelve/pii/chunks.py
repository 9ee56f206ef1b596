"""Splits a text of any length into overlapping chunks that can be scanned independently."""

import codecs
from collections.abc import Iterable, Iterator
from typing import NamedTuple

#: The size of each chunk that is read from a text.
CHUNK_BYTES = 500_000
#: Repeated on each side of a chunk boundary, for values and context words that cross it.
_OVERLAP_CHARACTERS = 2_000
_MAX_HEADER_LINES, _MAX_HEADER_CHARACTERS = 5, 20_000


class TextChunk(NamedTuple):
    text: str
    #: A finding belongs to this chunk if it starts in the range from `start` to `end`.
    start: int
    end: int


def iter_text_chunks(byte_chunks: Iterable[bytes]) -> Iterator[TextChunk]:
    """Decode `byte_chunks` to text chunks. One that starts in a table repeats its header."""
    decoded_chunks = codecs.iterdecode(byte_chunks, "utf-8")
    header, overlap, current_chunk = None, "", next(decoded_chunks, "")
    while current_chunk:
        next_chunk = next(decoded_chunks, "")
        start = len(header or "") + len(overlap)
        yield TextChunk(
            f"{header or ''}{overlap}{current_chunk}{next_chunk[:_OVERLAP_CHARACTERS]}",
            start,
            start + len(current_chunk),
        )
        if next_chunk:
            preceding_text = overlap + current_chunk
            blank_line_index = max(
                preceding_text.rfind(separator, 0, len(separator) - _OVERLAP_CHARACTERS)
                for separator in ("\n\n", "\n\r\n")
            )
            if blank_line_index >= 0 or header is None:
                table_start = preceding_text[max(blank_line_index, 0) :][
                    :_MAX_HEADER_CHARACTERS
                ].lstrip("\r\n")
                # The ellipsis stops a line break at the boundary from ending the table.
                header = "\n".join([*table_start.split("\n")[:-1][:_MAX_HEADER_LINES], "…"])
        overlap, current_chunk = current_chunk[-_OVERLAP_CHARACTERS:], next_chunk
