"""Sanitize a TIFF file, or an EXIF block, which has the same structure. Offsets are preserved."""

import struct
from collections.abc import Callable

_TYPE_SIZES = {
    1: 1,
    2: 1,
    3: 2,
    4: 4,
    5: 8,
    6: 1,
    7: 1,
    8: 2,
    9: 4,
    10: 8,
    11: 4,
    12: 8,
    13: 4,
    16: 8,
    18: 8,
}
_INTEGER_FORMATS = {3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}
_BYTE_TYPES = (1, 2, 6, 7)
#: EXIF, GPS and interoperability.
_SUBDIRECTORY_TAGS = (34665, 34853, 40965)
#: Maps the strip and tile offset tags to their byte count tags.
_PIXEL_DATA_TAGS = {273: 279, 324: 325}
_JPEG_TABLES = 347
#: IPTC text is often declared with a numeric type.
_IPTC = 33723
#: Tags that contain or reference other images, or use a proprietary format.
_REMOVED_TAGS = (330, 513, 514, 37500, 37724, 32932, 50740)


def sanitize_tiff(data: bytes, is_clean: Callable[[bytes], bool], has_pages: bool) -> bytes:
    """Return `data` with all zeroed except its image data and the tags that pass `is_clean`."""
    tiff = _TiffCopier(data, is_clean, has_pages)
    link_offset = tiff.pointer_size
    tiff.copy_range(0, 2 * tiff.pointer_size)
    while (
        start := tiff.read_integer(link_offset, tiff.pointer_format)
    ) and start not in tiff.visited:
        tiff.write_integer(tiff.link_offset or link_offset, start)
        link_offset = tiff.copy_directory(start)
        # The second directory of an EXIF block is its thumbnail.
        if not has_pages:
            break
    return bytes(tiff.copy)


class _TiffCopier:
    def __init__(self, data: bytes, is_clean: Callable[[bytes], bool], has_pages: bool) -> None:
        self._data, self._is_clean, self._has_pages = data, is_clean, has_pages
        self._byte_order = "<" if data.startswith(b"II") else ">"
        is_bigtiff = b"+" in data[2:4]
        self.pointer_size, self.pointer_format, self._count_format = (
            (8, "Q", "Q") if is_bigtiff else (4, "I", "H")
        )
        self.copy = bytearray(len(data))
        self.visited: set[int] = set()
        #: The offset of the next-directory pointer in the last directory copied.
        self.link_offset = 0

    def read_integer(self, offset: int, format_code: str) -> int:
        return int(struct.unpack_from(self._byte_order + format_code, self._data, offset)[0])

    def write_integer(self, offset: int, value: int, format_code: str | None = None) -> None:
        struct.pack_into(
            self._byte_order + (format_code or self.pointer_format), self.copy, offset, value
        )

    def copy_range(self, start: int, size: int) -> None:
        self.copy[start : start + size] = self._data[start : start + size]

    def copy_directory(self, start: int) -> int:
        """Copy the directory at `start`; return the source offset of its next pointer."""
        self.visited.add(start)
        entry_size, entries_start = (
            4 + 2 * self.pointer_size,
            start + struct.calcsize(self._count_format),
        )
        end = entries_start + entry_size * self.read_integer(start, self._count_format)
        kept_entries, integers_by_tag = [], {}
        for offset in range(entries_start, end, entry_size):
            tag, field_type = self.read_integer(offset, "H"), self.read_integer(offset + 2, "H")
            length = _TYPE_SIZES.get(field_type, 0) * self.read_integer(
                offset + 4, self.pointer_format
            )
            inline_offset = offset + 4 + self.pointer_size
            value_offset = (
                self.read_integer(inline_offset, self.pointer_format)
                if length > self.pointer_size
                else inline_offset
            )
            value = self._data[value_offset : value_offset + length]
            if field_type not in _TYPE_SIZES or tag in _REMOVED_TAGS or len(value) < length:
                continue
            is_text = tag == _IPTC or (field_type in _BYTE_TYPES and tag != _JPEG_TABLES)
            if is_text and not self._is_clean(value):
                continue
            if field_type in _INTEGER_FORMATS:
                integers_by_tag[tag] = [
                    integer
                    for (integer,) in struct.iter_unpack(
                        self._byte_order + _INTEGER_FORMATS[field_type], value
                    )
                ]
            if value_offset != inline_offset:
                self.copy_range(value_offset, length)
            kept_entries.append(self._data[offset : offset + entry_size])
        for offsets_tag, lengths_tag in _PIXEL_DATA_TAGS.items() if self._has_pages else ():
            for value_offset, length in zip(
                integers_by_tag.get(offsets_tag, ()),
                integers_by_tag.get(lengths_tag, ()),
                strict=True,
            ):
                self.copy_range(value_offset, length)
        for tag in _SUBDIRECTORY_TAGS:
            for value_offset in set(integers_by_tag.get(tag, ())) - self.visited - {0}:
                self.copy_directory(value_offset)
        self.write_integer(start, len(kept_entries), self._count_format)
        self.link_offset = entries_start + entry_size * len(kept_entries)
        self.copy[entries_start : self.link_offset] = b"".join(kept_entries)
        return end
