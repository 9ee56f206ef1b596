"""Word 97 to 2003. The piece table covers all text: body, notes, headers and text boxes."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from reshelve.content import ExtractionError
from reshelve.content.ole.reader import CompoundFile, Entry
from reshelve.content.readers import (
    DAMAGED_REASON,
    EncryptedDocumentError,
    ExtractionState,
    office_art,
)
from reshelve.content.readers.doc_formatting import (
    WordFile,
    find_deletion_boundaries,
    find_list_items,
)
from reshelve.content.readers.properties import read_property_sets

WORD_97, ENCRYPTED, SECOND_TABLE, HAS_PICTURES = 0xC0, 0x100, 0x200, 0x08
PIECE_TABLE, COMMENT_AUTHORS, DRAWINGS, REVISION_AUTHORS = 33, 36, 50, 51
COMPRESSED_FLAG = 1 << 30
_CONTROL_REPLACEMENTS = {
    **dict.fromkeys("\x0b\x0c\x0e", "\n"),
    **dict.fromkeys("\x01\x08\x13\x14\x15", " "),
    "\x07": "\t",
    "\x1e": "-",
    "\x1f": "\xad",
}
_CONTROL_CHAR = re.compile("[\0-\x08\x0b-\x1f]")
_FIELD_CODE = re.compile("\x13([^\x13\x14\x15]*)(?:\x14([^\x13\x14\x15]*))?\x15")


class Piece(NamedTuple):
    """A byte range of text in the main stream, as listed in Word's piece table."""

    start: int
    end: int
    encoding: str


def read_doc(state: ExtractionState) -> None:
    root = CompoundFile(state.file).root
    main_stream = root.children["worddocument"].read()
    version, flags = struct.unpack_from("<2xH6xH", main_stream)
    if flags & ENCRYPTED:
        raise EncryptedDocumentError
    if version < WORD_97:
        _read_word_6(state, flags)
    else:
        table_stream = root.children["1table" if flags & SECOND_TABLE else "0table"].read()
        _read_word_97(state, WordFile(main_stream, table_stream), root.children.get("data"))
    read_property_sets(state, root)
    if "objectpool" in root.children:
        state.extract_members()


def _read_word_6(state: ExtractionState, flags: int) -> None:
    from office_oxide import Document

    try:
        state.write_line(Document.from_bytes(state.read_bytes(), "doc").plain_text())
    except BaseException as error:
        # A Rust panic is not a subclass of `Exception`.
        if type(error).__name__ != "PanicException":
            raise
        raise ExtractionError("failed", DAMAGED_REASON) from None
    state.has_unread_images |= bool(flags & HAS_PICTURES)


def _read_word_97(state: ExtractionState, file: WordFile, data: Entry | None) -> None:
    pieces = list(_parse_piece_table(file.get_structure(PIECE_TABLE)))
    if not pieces or any(piece.end > len(file.main) for piece in pieces):
        state.record_error("failed", DAMAGED_REASON)
    items_by_offset: dict[int, tuple[int, int]] = {}
    deletion_boundaries: list[int] = []
    # Invalid formatting data must not prevent text extraction.
    with suppress(struct.error, IndexError):
        deletion_boundaries = find_deletion_boundaries(file)
        numbering, items_by_offset = find_list_items(file)
    boundaries = sorted({*items_by_offset, *deletion_boundaries})
    visible_text: list[str] = []
    deleted_text: list[str] = []
    for piece in pieces:
        inner_boundaries = boundaries[
            bisect_right(boundaries, piece.start) : bisect_right(boundaries, piece.end - 1)
        ]
        for start, end in pairwise([piece.start, *inner_boundaries, piece.end]):
            text = file.main[start:end].decode(piece.encoding, "replace")
            if start in items_by_offset:
                visible_text.append(numbering.format_next_number(*items_by_offset[start]))
            if bisect_right(deletion_boundaries, start) % 2:
                deleted_text.append(text + "\n" if end in deletion_boundaries else text)
            else:
                visible_text.append(text)
    _write_text(state, "".join([*visible_text, "\n", *deleted_text]))
    authors = file.get_structure(COMMENT_AUTHORS) + file.get_structure(REVISION_AUTHORS)[6:]
    state.write_metadata(
        "\n".join(name for name in _parse_author_names(authors) if name != "Unknown")
    )
    data_bytes = data.read() if data else b""
    office_art.read_shapes(state, file.get_structure(DRAWINGS) + data_bytes)
    office_art.read_images(state, data_bytes)
    if file.get_structure(DRAWINGS):
        office_art.read_images(state, file.main)


def _parse_piece_table(data: bytes) -> Iterator[Piece]:
    offset = 0
    while data[offset] == 1:
        offset += 3 + int.from_bytes(data[offset + 1 : offset + 3], "little")
    piece_count = (struct.unpack_from("<I", data, offset + 1)[0] - 4) // 12
    positions = struct.unpack_from(f"<{piece_count + 1}I", data, offset + 5)
    descriptors = struct.iter_unpack(
        "<2xI2x", data[offset + 9 + 4 * piece_count :][: 8 * piece_count]
    )
    for (start_position, end_position), (file_offset,) in zip(
        pairwise(positions), descriptors, strict=True
    ):
        if file_offset & COMPRESSED_FLAG:
            start = (file_offset ^ COMPRESSED_FLAG) // 2
            yield Piece(start, start + end_position - start_position, "cp1252")
        else:
            yield Piece(file_offset, file_offset + 2 * (end_position - start_position), "utf-16-le")


def _parse_author_names(data: bytes) -> Iterator[str]:
    offset = 0
    while offset < len(data):
        start, offset = (
            offset + 2,
            offset + 2 + 2 * int.from_bytes(data[offset : offset + 2], "little"),
        )
        yield data[start:offset].decode("utf-16-le", "replace")


def _write_text(state: ExtractionState, text: str) -> None:
    """Write `text` with field results inline, then the field codes, which contain link targets."""
    codes: list[str] = []

    def replace_field(field: re.Match[str]) -> str:
        codes.append(field[1])
        return field[2] or ""

    # Replace fields from the innermost outwards; Word limits nesting to 20 levels.
    for _ in range(20):
        if "\x13" not in text:
            break
        text = _FIELD_CODE.sub(replace_field, text)
    state.write_hyphenated_text(_replace_control_chars(text) + "\n")
    state.write_label(_replace_control_chars("\n".join(codes)))


def _replace_control_chars(text: str) -> str:
    return _CONTROL_CHAR.sub(
        lambda match: _CONTROL_REPLACEMENTS.get(match[0], ""), text.replace("\r", "\n")
    )
