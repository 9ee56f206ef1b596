"""OfficeArt, the drawing layer of the binary Word, Excel and PowerPoint formats."""

import re
import struct
import zlib
from collections.abc import Iterator

from reshelve.content.readers import ExtractionState, metafiles, ocr

PROPERTIES = 0xF00B
#: Property IDs of WordArt text and of a shape's description.
WORD_ART, DESCRIPTION = 0xC0, 0x381
MAX_METAFILE_BYTES = 64 << 20

# The header of an image record: EMF, WMF, PICT, JPEG, PNG, DIB, TIFF, CMYK JPEG.
_IMAGE_HEADER = re.compile(
    rb"\xf0(?:(?<=[\x40\x50]\x3d\x1a.)|(?<=[\x60\x70]\x21\x1b.)|(?<=[\x20\x30]\x54\x1c.)"
    rb"|(?<=[\xa0\xb0]\x46[\x1d\x2a].)|(?<=[\x00\x10]\x6e\x1e.)|(?<=[\x80\x90]\x7a\x1f.)"
    rb"|(?<=[\x40\x50]\x6e\x29.)|(?<=[\x20\x30]\x6e[\x1d\x2a].))",
    re.DOTALL,
)
_PROPERTIES = re.compile(
    rb"\x0b\xf0(?<=[\x03\x13\x23\x33\x43\x53\x63\x73\x83\x93\xa3\xb3\xc3\xd3\xe3\xf3][\0-\x07]..)..\0\0",
    re.DOTALL,
)


def read_images(state: ExtractionState, data: bytes) -> None:
    """Read the images in `data`, located by header because each format indexes them differently."""
    end = 0
    while match := _IMAGE_HEADER.search(data, end):
        start, end = match.start() - 3, match.end()
        instance, record_type, size = struct.unpack("<HHI", data[start : start + 8].ljust(8, b"\0"))
        if not 32 < size <= len(data) - start - 8:
            continue
        end = start + 8 + size
        # An odd instance has a second identifier.
        start += 8 + (32 if instance & 0x10 else 16)
        if record_type > 0xF01C:
            ocr.read_embedded_image(state, data[start + 1 : end])
        elif record_type == 0xF01C:
            state.has_unread_images = True
        else:
            _read_metafile(state, data[start + 34 : end], data[start + 32 : start + 33] == b"\0")


def _read_metafile(state: ExtractionState, data: bytes, is_compressed: bool) -> None:
    try:
        data = zlib.decompressobj().decompress(data, MAX_METAFILE_BYTES) if is_compressed else data
    except zlib.error:
        state.has_unread_images = True
    else:
        metafiles.write_metafile_text(state, data)


def iter_shape_texts(data: bytes) -> Iterator[tuple[int, str]]:
    """Yield (property ID, text) for the WordArt and shape descriptions in `data`."""
    for match in _PROPERTIES.finditer(data):
        header, _, size = struct.unpack_from("<HHI", data, match.start() - 2)
        property_count, offset = header >> 4, match.end() + 6 * (header >> 4)
        if not 6 * property_count < size <= len(data) - match.end():
            continue
        for property_id, length in struct.iter_unpack("<HI", data[match.end() : offset]):
            if property_id & 0x8000:
                if (
                    property_id & 0x3FFF in (WORD_ART, DESCRIPTION)
                    and offset + length <= match.end() + size
                ):
                    yield (
                        property_id & 0x3FFF,
                        data[offset : offset + length].decode("utf-16-le", "ignore")[:-1],
                    )
                offset += length


def read_shapes(state: ExtractionState, data: bytes) -> None:
    for property_id, text in iter_shape_texts(data):
        (state.write_line if property_id == WORD_ART else state.write_label)(text)
