"""Reader for Windows metafiles, which Office uses for pasted charts and tables."""

from reshelve.content.metafile_records import (
    BitmapRecord,
    TextRecord,
    is_metafile,
    iter_metafile_records,
)
from reshelve.content.readers import ExtractionState, image_filter, ocr


def read_metafile(state: ExtractionState) -> None:
    write_metafile_text(state, state.read_bytes())


def write_metafile_text(state: ExtractionState, data: bytes) -> None:
    text_fragments: list[str] = []
    bitmaps: list[bytes] = []
    for record in iter_metafile_records(data):
        if isinstance(record, TextRecord):
            text_fragments += record.separator, record.read_text(data)
        elif isinstance(record, BitmapRecord):
            bitmaps.append(record.read_bytes(data))
        elif record is None:
            state.has_unread_images = True
    for bitmap in bitmaps:
        ocr.read_embedded_image(state, bitmap)
    state.write_line("".join(text_fragments))
    # A metafile without text or bitmaps is a vector drawing, which may contain outlined text.
    is_drawing = not text_fragments and not bitmaps
    state.has_unread_images |= is_drawing or image_filter.are_image_strips(
        map(image_filter.read_image_size, bitmaps)
    )


def read_metafile_or_bitmap(state: ExtractionState, data: bytes) -> None:
    """Read the embedded image `data`, which is either a metafile or a raster image."""
    (write_metafile_text if is_metafile(data[:64]) else ocr.read_embedded_image)(state, data)
