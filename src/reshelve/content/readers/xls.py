"""Excel 5 to 2003: formatted cells, comments, text boxes, headers, links and charts."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from reshelve.content.charset_detection import get_code_page_codec
from reshelve.content.metafile_records import is_metafile
from reshelve.content.ole.reader import MAGIC, CompoundFile
from reshelve.content.readers import (
    DAMAGED_REASON,
    EncryptedDocumentError,
    ExtractionState,
    UnsupportedVariantError,
    metafiles,
    ocr,
    office_art,
)
from reshelve.content.readers.number_formats import (
    BUILT_IN_FORMATS,
    Formatter,
    build_formatter,
    format_general,
    strip_header_codes,
)
from reshelve.content.readers.properties import read_property_sets
from reshelve.content.readers.tables import format_sparse_row

BEGIN, END, EXCEL_97 = 0x809, 0x0A, 0x600
SHARED_CELL, NUMBER, RK_NUMBER = 0xFD, 0x203, 0x27E
ERRORS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!"}
_HEADER, _CELL = struct.Struct("<HH"), struct.Struct("<HHHi")
_NUMBER, _DOUBLE = struct.Struct("<HHHd"), struct.Struct("<d")
_UTF16_RUN = re.compile(rb"(?:[\x20-\x7e\xa0-\xff]\0|[\0-\xff][\x01-\x06]){5,}(?=\0\0)")


def read_xls(state: ExtractionState) -> None:
    if state.file.read(8) != MAGIC:
        raise UnsupportedVariantError
    root = CompoundFile(state.file).root
    data = (root.children.get("workbook") or root.children["book"]).read()
    if data[:2] != b"\x09\x08":
        raise UnsupportedVariantError
    _WorkbookReader(state, data).read_workbook()
    read_property_sets(state, root)
    if any(not entry.is_stream for entry in root.children.values()):
        state.extract_members()


def _decode_rk_number(number: int) -> float:
    value = (
        float(number >> 2) if number & 2 else _DOUBLE.unpack(struct.pack("<4xi", number & ~3))[0]
    )
    return value / 100 if number & 1 else value


class _ContinuedRecord:
    """A record with its CONTINUE records. A split string repeats its flags in each segment."""

    def __init__(self, segments: list[bytes], offset: int) -> None:
        self._remaining, self._segment, self._offset = iter(segments[1:]), segments[0], offset

    def read_next_string(self) -> str:
        while self._offset >= len(self._segment):
            self._offset -= len(self._segment)
            self._segment = next(self._remaining)
        segment, offset = self._segment, self._offset
        char_count, flags, extra_size = (
            segment[offset] | segment[offset + 1] << 8,
            segment[offset + 2],
            0,
        )
        offset += 3
        if flags & 8:
            extra_size, offset = (
                4 * int.from_bytes(segment[offset : offset + 2], "little"),
                offset + 2,
            )
        if flags & 4:
            extra_size, offset = (
                extra_size + int.from_bytes(segment[offset : offset + 4], "little"),
                offset + 4,
            )
        text = ""
        while True:
            char_size = 1 + (flags & 1)
            encoded_text = segment[offset : offset + char_count * char_size]
            text += encoded_text.decode("utf-16-le" if flags & 1 else "latin-1", "surrogatepass")
            char_count -= len(encoded_text) // char_size
            if not char_count:
                break
            segment = next(self._remaining)
            flags, offset = segment[0], 1
        if segment is not self._segment:
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        self._segment, self._offset = segment, offset + len(encoded_text) + extra_size
        return text


class _WorkbookReader:
    def __init__(self, state: ExtractionState, data: bytes) -> None:
        self.state, self.data = state, data
        self.is_unicode = int.from_bytes(data[4:6], "little") >= EXCEL_97
        self.encoding, self.uses_1904_epoch = "cp1252", False
        self.format_codes = dict(BUILT_IN_FORMATS)
        self.formatters: dict[int, Formatter] = {}
        self.strings: list[str] = []
        self.unused_indexes: set[int] = set()
        self.sheets: dict[int, str] = {}
        self.sheet, self.depth, self.formula_position = "", 0, (0, 0)
        self.drawing: list[bytes] = []
        self.rows: defaultdict[int, dict[int, str]] = defaultdict(dict)
        self.extra_text: list[str] = []
        self.links: list[str] = []

    def read_workbook(self) -> None:
        self.read_records()
        if self.depth or self.sheets:
            self.state.record_error("failed", DAMAGED_REASON)
        self.write_sheet()
        self.state.write_line(
            "\n".join(self.strings[index] for index in sorted(self.unused_indexes))
        )
        drawing = b"".join(self.drawing)
        office_art.read_shapes(self.state, drawing)
        office_art.read_images(self.state, drawing)

    def read_records(self) -> None:
        data, offset, last_offset = self.data, 0, len(self.data) - 4
        while offset <= last_offset:
            record_type, size = _HEADER.unpack_from(data, offset)
            start, offset = offset + 4, offset + 4 + size
            if record_type == SHARED_CELL:
                row, column, _, number = _CELL.unpack_from(data, start)
                self.unused_indexes.discard(number)
                self.add_cell(row, column, self.strings[number])
            elif record_type == NUMBER:
                self.add_number(*_NUMBER.unpack_from(data, start))
            elif record_type == RK_NUMBER:
                row, column, style, number = _CELL.unpack_from(data, start)
                self.add_number(row, column, style, _decode_rk_number(number))
            elif record_type == BEGIN:
                self.begin_substream(start - 4)
            elif record_type == END:
                self.depth -= 1
                # What follows the last sheet is padding.
                if not self.depth and not self.sheets:
                    return
            elif handler := _HANDLERS.get(record_type):
                segments = [data[start:offset]]
                while data[offset : offset + 2] == b"\x3c\0":
                    start, offset = offset + 4, offset + 4 + _HEADER.unpack_from(data, offset)[1]
                    segments.append(data[start:offset])
                handler(self, segments)

    def begin_substream(self, offset: int) -> None:
        if offset and not self.depth and self.sheets:
            self.sheet = self.sheets.pop(
                offset if offset in self.sheets else next(iter(self.sheets))
            )
        self.write_sheet()
        self.state.write_metadata(self.sheet)
        self.depth += 1

    def write_sheet(self) -> None:
        text = "".join([format_sparse_row(self.state, self.rows[row]) for row in sorted(self.rows)])
        self.state.write_line(text)
        self.state.write_line("\n".join(filter(None, self.extra_text)))
        self.state.write_label("\n".join(self.links))
        self.links.clear()
        self.rows.clear()
        self.extra_text.clear()

    def add_cell(self, row: int, column: int, text: str) -> None:
        cells = self.rows[row]
        # A chart stores its values and its categories at the same cell coordinates.
        if column in cells:
            self.extra_text.append(text)
        else:
            cells[column] = text

    def add_number(self, row: int, column: int, style: int, value: float) -> None:
        self.add_cell(row, column, self.formatters.get(style, format_general)(value))

    def read_string(self, segments: list[bytes], offset: int, length_size: int = 2) -> str:
        record = segments[0]
        length_bytes = record[offset : offset + length_size]
        if not (char_count := int.from_bytes(length_bytes, "little")):
            return ""
        if not self.is_unicode:
            return b"".join(segments)[offset + length_size :][:char_count].decode(
                self.encoding, "replace"
            )
        first_segment = length_bytes.ljust(2, b"\0") + record[offset + length_size :]
        try:
            return _ContinuedRecord([first_segment, *segments[1:]], 0).read_next_string()
        except StopIteration, IndexError:
            return first_segment[3:].decode(
                "utf-16-le" if first_segment[2:3] == b"\1" else "latin-1", "replace"
            )

    def read_short_string(self, segments: list[bytes], offset: int) -> str:
        """Read a string whose length field is one byte before Excel 97 and two bytes since."""
        return self.read_string(segments, offset, 2 if self.is_unicode else 1)

    def on_password(self, segments: list[bytes]) -> None:
        raise EncryptedDocumentError

    def on_code_page(self, segments: list[bytes]) -> None:
        if (code_page_id := int.from_bytes(segments[0], "little")) != 1200:
            self.encoding = get_code_page_codec(code_page_id)

    def on_date_system(self, segments: list[bytes]) -> None:
        self.uses_1904_epoch = segments[0][:1] == b"\1"

    def on_format(self, segments: list[bytes]) -> None:
        self.format_codes[int.from_bytes(segments[0][:2], "little")] = self.read_short_string(
            segments, 2
        )

    def on_style(self, segments: list[bytes]) -> None:
        code = self.format_codes.get(int.from_bytes(segments[0][2:4], "little"), "")
        self.formatters[len(self.formatters)] = build_formatter(code, self.uses_1904_epoch)

    def on_sheet(self, segments: list[bytes]) -> None:
        # A macro module is listed here but has no records.
        if segments[0][5] != 6:
            self.sheets[int.from_bytes(segments[0][:4], "little")] = self.read_string(
                segments, 6, 1
            )

    def on_shared_strings(self, segments: list[bytes]) -> None:
        source = _ContinuedRecord(segments, 8)
        # Some writers overstate the string count; a cell that references a missing string raises
        # later.
        with suppress(StopIteration, IndexError):
            for _ in range(int.from_bytes(segments[0][4:8], "little")):
                self.strings.append(source.read_next_string())
        self.unused_indexes = set(range(len(self.strings)))

    def on_multiple_rk(self, segments: list[bytes]) -> None:
        row, first_column = _HEADER.unpack_from(segments[0])
        for column, (style, number) in enumerate(
            struct.iter_unpack("<Hi", segments[0][4:-2]), first_column
        ):
            self.add_number(row, column, style, _decode_rk_number(number))

    def on_formula(self, segments: list[bytes]) -> None:
        record = segments[0]
        row, column, style, value = _NUMBER.unpack_from(record)
        if record[12:14] != b"\xff\xff":
            self.add_number(row, column, style, value)
        elif record[6] in (1, 2):
            self.add_boolean_or_error(row, column, record[8], is_error=record[6] == 2)
        else:
            self.formula_position = row, column

    def on_formula_text(self, segments: list[bytes]) -> None:
        self.add_cell(*self.formula_position, self.read_string(segments, 0))

    def on_boolean_or_error(self, segments: list[bytes]) -> None:
        self.add_boolean_or_error(*struct.unpack_from("<HH2xB?", segments[0]))

    def add_boolean_or_error(self, row: int, column: int, value: int, is_error: bool) -> None:
        text = ERRORS.get(value, "#N/A") if is_error else "TRUE" if value else "FALSE"
        self.add_cell(row, column, text)

    def on_label(self, segments: list[bytes]) -> None:
        row, column = _HEADER.unpack_from(segments[0])
        self.add_cell(row, column, self.read_string(segments, 6))

    def on_header(self, segments: list[bytes]) -> None:
        self.extra_text.append(strip_header_codes(self.read_short_string(segments, 0)))

    def on_other_headers(self, segments: list[bytes]) -> None:
        source = _ContinuedRecord(segments, 38)
        with suppress(StopIteration, IndexError, struct.error):
            for _ in filter(None, struct.unpack_from("<4H", segments[0], 30)):
                self.extra_text.append(strip_header_codes(source.read_next_string()))

    def on_text_box(self, segments: list[bytes]) -> None:
        if len(segments) > 1:
            self.extra_text.append(
                self.read_string([segments[0][10:12] + segments[1], *segments[2:]], 0)
            )
            self.drawing += segments[3:]

    def on_note(self, segments: list[bytes]) -> None:
        """Read the author of a comment or, before Excel 97, its text."""
        self.extra_text.append(self.read_string(segments, 8 if self.is_unicode else 4))

    def on_object(self, segments: list[bytes]) -> None:
        self.drawing += segments[1:]
        # Before Excel 97, a text box stored its text inline after a variable-length header.
        if not self.is_unicode and segments[0][4:6] in (b"\6\0", b"\7\0"):
            for text in re.findall(rb"[\n\x20-\xfe]{4,}", b"".join(segments)[70:]):
                self.extra_text.append(text.decode(self.encoding, "replace"))

    def on_chart_text(self, segments: list[bytes]) -> None:
        self.extra_text.append(self.read_string(segments, 2, 1))

    def on_link(self, segments: list[bytes]) -> None:
        """Search for UTF-16 strings, which are unaligned and mixed with several moniker types."""
        matches = _UTF16_RUN.findall(segments[0], 32)
        self.links += [text.decode("utf-16-le", "replace") for text in matches]

    def on_drawing(self, segments: list[bytes]) -> None:
        self.drawing += segments

    def on_image(self, segments: list[bytes]) -> None:
        data = b"".join(segments)
        # The header before a metafile is eight bytes longer than before a bitmap.
        if data[:1] == b"\2" and is_metafile(data[16:80]):
            metafiles.write_metafile_text(self.state, data[16:])
        else:
            ocr.read_embedded_image(self.state, data[8:])


_HANDLERS: dict[int, Callable[[_WorkbookReader, list[bytes]], None]] = {
    0x2F: _WorkbookReader.on_password,
    0x42: _WorkbookReader.on_code_page,
    0x22: _WorkbookReader.on_date_system,
    0x41E: _WorkbookReader.on_format,
    0xE0: _WorkbookReader.on_style,
    0x85: _WorkbookReader.on_sheet,
    0xFC: _WorkbookReader.on_shared_strings,
    0xBD: _WorkbookReader.on_multiple_rk,
    0x06: _WorkbookReader.on_formula,
    0x406: _WorkbookReader.on_formula,
    0x207: _WorkbookReader.on_formula_text,
    0x205: _WorkbookReader.on_boolean_or_error,
    0x204: _WorkbookReader.on_label,
    0xD6: _WorkbookReader.on_label,
    0x14: _WorkbookReader.on_header,
    0x15: _WorkbookReader.on_header,
    0x89C: _WorkbookReader.on_other_headers,
    0x1B6: _WorkbookReader.on_text_box,
    0x1C: _WorkbookReader.on_note,
    0x5D: _WorkbookReader.on_object,
    0x100D: _WorkbookReader.on_chart_text,
    0x1B8: _WorkbookReader.on_link,
    0xEB: _WorkbookReader.on_drawing,
    0xEC: _WorkbookReader.on_drawing,
    0x7F: _WorkbookReader.on_image,
}
