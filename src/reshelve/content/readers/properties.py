"""Document metadata from OLE property sets: title, author, dates and page count."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from reshelve.content import ExtractionError
from reshelve.content.charset_detection import get_code_page_codec
from reshelve.content.dates import parse_filetime
from reshelve.content.ole.reader import Entry
from reshelve.content.readers import ExtractionState

SUMMARY = "\x05summaryinformation"
#: Title, subject, author, keywords, comments and last author; category, manager and company.
TEXT_PROPERTIES = {SUMMARY: (2, 3, 4, 5, 6, 8), "\x05documentsummaryinformation": (2, 14, 15)}
VT_I4, VT_LPSTR, VT_LPWSTR, VT_FILETIME = 3, 30, 31, 64


def read_property_sets(state: ExtractionState, root: Entry) -> None:
    """Read the property sets under `root`. Malformed ones are common, and are ignored."""
    for name, property_ids in TEXT_PROPERTIES.items():
        if name not in root.children:
            continue
        with suppress(struct.error, ExtractionError):
            data = root.children[name].read()
            section_offsets = struct.unpack_from(
                "<I16xI" if data[24:25] == b"\2" else "<I", data, 44
            )
            standard_values = dict(_parse_section(data, section_offsets[0]))
            if name == SUMMARY:
                result = state.result
                result.title, result.author = (
                    _get_typed_value(str, standard_values, 2),
                    _get_typed_value(str, standard_values, 4),
                )
                result.created, result.modified = (
                    _get_typed_value(datetime, standard_values, 12),
                    _get_typed_value(datetime, standard_values, 13),
                )
                result.pages = _get_typed_value(int, standard_values, 14)
            state.write_metadata(
                "\n".join(
                    filter(
                        None, (_get_typed_value(str, standard_values, key) for key in property_ids)
                    )
                )
            )
            custom_values = (
                value for start in section_offsets[1:] for _, value in _parse_section(data, start)
            )
            state.write_metadata(
                "\n".join(value for value in custom_values if isinstance(value, str))
            )


def _get_typed_value[Value](
    value_type: type[Value], values: Mapping[int, object], key: int
) -> Value | None:
    value = values.get(key)
    return value if value and isinstance(value, value_type) else None


def _parse_section(data: bytes, start: int) -> Iterator[tuple[int, object]]:
    (property_count,) = struct.unpack_from("<I", data, start + 4)
    offsets = dict(
        struct.iter_unpack("<II", data[start + 8 : start + 8 + 8 * min(property_count, 1000)])
    )
    code_page_id = (
        struct.unpack_from("<H", data, start + offsets[1] + 4)[0] if 1 in offsets else 1252
    )
    offsets.pop(0, None)
    for key, relative_offset in offsets.items():
        offset = start + relative_offset + 8
        value_type, number = struct.unpack("<II", data[offset - 8 : offset].ljust(8, b"\0"))
        if value_type in (VT_LPSTR, VT_LPWSTR):
            encoding, char_size = (
                (get_code_page_codec(code_page_id), 1)
                if value_type == VT_LPSTR
                else ("utf-16-le", 2)
            )
            text = data[offset : offset + number * char_size].decode(encoding, "replace")
            yield key, text.partition("\0")[0].strip()
        elif value_type == VT_FILETIME:
            ticks = int.from_bytes(data[offset - 4 : offset + 4], "little")
            yield key, parse_filetime(ticks - ticks % 10**7)
        elif value_type == VT_I4:
            yield key, number
