"""Parser that locates the text, bitmap and comment records of EMF and WMF metafiles."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from reshelve.content.charset_detection import FONT_CODE_PAGES, get_code_page_codec

_PLACEABLE_SIGNATURE = b"\xd7\xcd\xc6\x9a"
#: Maps a bitmap record type to the position of its header and pixel offset and size fields.
_EMF_BITMAPS = {76: 84, 77: 84, 80: 48, 81: 48, 114: 84}
#: Maps a bitmap record type to the offset of its bitmap.
_WMF_BITMAPS = {0x0940: 22, 0x0B41: 26, 0x0F43: 28}
_GLYPH_INDEX_FLAG = 0x10
_EMF_COMMENT, _WMF_ESCAPE = 70, 0x0626
#: Text and bitmap record types that this parser does not support.
_EMF_OTHER_TEXT, _EMF_OTHER_BITMAPS = {96, 97, 108}, {78, 79, 93, 94, 116}
_WMF_OTHER_BITMAPS = {0x0142, 0x01F9, 0x0922, 0x0B23, 0x0D33}
#: A bitmap up to this size is treated as a fill pattern.
MAX_PATTERN_BYTES = 2048


class TextRecord(NamedTuple):
    start: int
    end: int
    encoding: str
    #: The separator from the preceding text. It may be empty, since a word can span records.
    separator: str = "\n"

    def read_text(self, data: bytes) -> str:
        return data[self.start : self.end].decode(self.encoding, "replace")


class BitmapRecord(NamedTuple):
    header: slice
    bits: slice

    def read_bytes(self, data: bytes) -> bytes:
        return data[self.header] + data[self.bits]


class CommentRecord(NamedTuple):
    """A record that rendering does not need. It may duplicate the image as EMF+ or PDF."""

    start: int
    end: int


#: None represents an unreadable record.
Record = TextRecord | BitmapRecord | CommentRecord | None


def is_metafile(head: bytes) -> bool:
    return head[40:44] == b" EMF" or head.startswith(
        (_PLACEABLE_SIGNATURE, b"\1\0\x09\0", b"\2\0\x09\0")
    )


def iter_metafile_records(data: bytes) -> Iterator[Record]:
    try:
        yield from _iter_emf_records(data) if data[40:44] == b" EMF" else _iter_wmf_records(data)
    except struct.error:
        yield None


def _iter_emf_records(data: bytes) -> Iterator[Record]:
    position, previous_end_x, previous_y = 0, 0, None
    while position + 8 <= len(data):
        record_type, size = struct.unpack_from("<II", data, position)
        if size < 8:
            yield None if any(data[position:]) else CommentRecord(position, len(data))
            return
        if record_type in (83, 84):
            x, y, char_count, offset, options = struct.unpack_from("<iiIII", data, position + 36)
            char_size, encoding = (2, "utf-16-le") if record_type == 84 else (1, "cp1252")
            if options & _GLYPH_INDEX_FLAG or (
                char_count and offset + char_count * char_size > size
            ):
                yield None
            elif char_count:
                separator = "\n" if y != previous_y else " " if abs(x - previous_end_x) > 1 else ""
                yield TextRecord(
                    position + offset,
                    position + offset + char_count * char_size,
                    encoding,
                    separator,
                )
                (advances_offset,) = struct.unpack_from("<I", data, position + 72)
                has_advances = 0 < advances_offset <= size - 4 * char_count
                widths = (
                    struct.unpack_from(f"<{char_count}i", data, position + advances_offset)
                    if has_advances
                    else (-9,)
                )
                previous_end_x, previous_y = x + sum(widths), y
        elif record_type in _EMF_BITMAPS and size > 200:
            header_offset, header_size, bits_offset, bits_size = struct.unpack_from(
                "<4I", data, position + _EMF_BITMAPS[record_type]
            )
            header_offset, bits_offset = position + header_offset, position + bits_offset
            yield BitmapRecord(
                slice(header_offset, header_offset + header_size),
                slice(bits_offset, bits_offset + bits_size),
            )
        elif record_type == _EMF_COMMENT:
            yield CommentRecord(position + 12, position + size)
        elif record_type in _EMF_OTHER_TEXT or (
            record_type in _EMF_OTHER_BITMAPS and size > MAX_PATTERN_BYTES
        ):
            yield None
        position += size


def _iter_wmf_records(data: bytes) -> Iterator[Record]:
    position, encoding = 40 if data.startswith(_PLACEABLE_SIGNATURE) else 18, "cp1252"
    while position + 6 <= len(data):
        word_count, record_type = struct.unpack_from("<IH", data, position)
        end = position + 2 * word_count
        if word_count < 3 or not record_type:
            yield CommentRecord(position + 6, len(data))
            return
        if record_type == 0x02FB:
            encoding = get_code_page_codec(
                FONT_CODE_PAGES.get(struct.unpack_from("B", data, position + 19)[0], 1252)
            )
        elif record_type == 0x0521:
            (char_count,) = struct.unpack_from("<H", data, position + 6)
            yield TextRecord(position + 8, min(position + 8 + char_count, end), encoding)
        elif record_type == 0x0A32:
            char_count, options = struct.unpack_from("<HH", data, position + 10)
            start = min(position + (22 if options & 6 else 14), end)
            yield TextRecord(start, min(start + char_count, end), encoding)
        elif record_type in _WMF_BITMAPS and word_count > 100:
            yield BitmapRecord(slice(0), slice(position + _WMF_BITMAPS[record_type], end))
        elif record_type == _WMF_ESCAPE and data[position + 6 : position + 8] == b"\x0f\0":
            yield CommentRecord(position + 10, end)
        elif record_type in _WMF_OTHER_BITMAPS and 2 * word_count > MAX_PATTERN_BYTES:
            yield None
        position = end
