"""Redact Windows metafiles, in which Office stores previews, pasted tables and clip art."""

import io

from reshelve.content.metafile_records import (
    MAX_PATTERN_BYTES,
    BitmapRecord,
    CommentRecord,
    TextRecord,
    iter_metafile_records,
)
from reshelve.content.readers import image_filter
from reshelve.redaction import RedactionState, verification
from reshelve.redaction.office.text_segments import TextChunk, interleave_separator, mark_deletions


def edit_metafile(data: bytes, state: RedactionState) -> bytes | None:
    """Return the redacted metafile `data`, or None if it cannot be verified as free of terms."""
    records = list(iter_metafile_records(data))
    texts = [record for record in records if isinstance(record, TextRecord)]
    chunks = [TextChunk(text.read_text(data)) for text in texts]
    mark_deletions([interleave_separator(chunks), chunks], state)
    copy = bytearray(data)
    for text, chunk in zip(texts, chunks, strict=True):
        asterisk = "*".encode(text.encoding)
        is_fixed_width = len(chunk.text) * len(asterisk) == text.end - text.start
        full_range = (
            [(0, (text.end - text.start) // len(asterisk), True)] if chunk.deletions else []
        )
        state.dropped_texts += [chunk.text] if chunk.deletions else []
        for range_start, range_end, _ in chunk.deletions if is_fixed_width else full_range:
            offset = text.start + range_start * len(asterisk)
            copy[offset : offset + (range_end - range_start) * len(asterisk)] = asterisk * (
                range_end - range_start
            )
    for start, end in (record for record in records if isinstance(record, CommentRecord)):
        copy[start:end] = bytes(len(copy[start:end]))
    bitmaps = [record for record in records if isinstance(record, BitmapRecord)]
    without_bitmaps = bytearray(copy)
    for bitmap in bitmaps:
        without_bitmaps[bitmap.bits] = bytes(len(without_bitmaps[bitmap.bits]))
    # A metafile without text or bitmaps is a vector drawing, which may have text as outlines.
    if (
        None in records
        or not (texts or bitmaps)
        or verification.has_terms_in_bytes(bytes(without_bitmaps), state)
        or _may_display_terms([bitmap.read_bytes(data) for bitmap in bitmaps], state)
    ):
        state.dropped_texts += (chunk.text for chunk in chunks)
        return None
    return data if copy == data else bytes(copy)


def _may_display_terms(bitmaps: list[bytes], state: RedactionState) -> bool:
    from PIL import Image

    from reshelve.redaction import image_masking

    if image_filter.are_image_strips(map(image_filter.read_image_size, bitmaps)):
        return True
    for bitmap in dict.fromkeys(bitmaps):
        try:
            image = Image.open(io.BytesIO(bitmap), formats=["DIB"]).convert("RGB")
        except OSError, ValueError, Image.DecompressionBombError:
            if len(bitmap) > MAX_PATTERN_BYTES:
                return True
        else:
            if image_masking.find_term_boxes(image, state):
                return True
    return False
