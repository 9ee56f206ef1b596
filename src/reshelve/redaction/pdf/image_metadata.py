"""Sanitize JPEG and JPEG 2000 streams, which are files with their own metadata and thumbnails."""

from typing import Any

from pikepdf import Array, Name, Pdf

from reshelve.content import type_detection
from reshelve.redaction import RedactionState, image_metadata


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Array) else [value]


def strip_metadata(pdf: Pdf, xobject: Any, state: RedactionState) -> None:
    """Remove unsafe metadata from the image `xobject`, without changing its pixels."""
    *outer_filters, image_filter = _to_list(xobject.get("/Filter")) or [None]
    if image_filter not in (Name.DCTDecode, Name.JPXDecode):
        return
    decode_parameters = [*_to_list(xobject.get("/DecodeParms")), *[None] * (len(outer_filters) + 1)]
    data = xobject.read_raw_bytes()
    if outer_filters:
        data = pdf.make_stream(
            data, Filter=outer_filters, DecodeParms=decode_parameters[: len(outer_filters)]
        ).read_bytes()
    media_type = type_detection.JPEG if image_filter == Name.DCTDecode else type_detection.JP2
    # Viewers skip any bytes before the JPEG start marker.
    start = max(data.find(b"\xff\xd8"), 0) if media_type == type_detection.JPEG else 0
    if (
        sanitized_data := image_metadata.sanitize_metadata(data[start:], media_type, state)
    ) != data:
        xobject.write(
            sanitized_data, filter=image_filter, decode_parms=decode_parameters[len(outer_filters)]
        )
