"""Redact raster images. An image is re-encoded only if OCR finds a term in it."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, ImageOps, ImageSequence, JpegImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base

from reshelve.content import type_detection
from reshelve.content.readers.image_filter import FORMATS
from reshelve.content.readers.ocr import Box
from reshelve.redaction import RedactionError, RedactionState, image_masking, image_metadata

#: For each EXIF orientation, the transposition from the upright image to the stored one.
_INVERSE_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def edit_image(data: bytes, state: RedactionState) -> bytes:
    """Return the image `data` with visible terms masked and unsafe metadata removed."""
    media_type = type_detection.detect_media_type(io.BytesIO(data))
    with _open_image(data) as image:
        # Old-style JPEG in TIFF stores its tables in tags that sanitizing would remove.
        if image.info.get("compression") == "tiff_jpeg":
            data = _encode_masked_image(image, data, [[] for _ in ImageSequence.Iterator(image)])
    # Lossy encoding changes the pixels, so each copy goes through OCR again.
    for _ in range(image_masking.MAX_OCR_PASSES):
        data = image_metadata.sanitize_metadata(data, media_type, state)
        with _open_image(data) as image:
            frames = map(ImageOps.exif_transpose, ImageSequence.Iterator(image))
            boxes_by_frame = [image_masking.find_term_boxes(frame, state) for frame in frames]
            if not any(boxes_by_frame):
                return data
            data = _encode_masked_image(image, data, boxes_by_frame)
    raise RedactionError("OCR still finds a term in an image after masking")


def _open_image(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _iter_masked_frames(
    image: Image.Image, boxes_by_frame: Sequence[list[Box]]
) -> Iterator[tuple[Image.Image, dict[str, Any]]]:
    """Yield each masked frame, with the save options that keep its size, colors and orientation."""
    for frame, boxes in zip(ImageSequence.Iterator(image), boxes_by_frame, strict=True):
        copy = image_masking.mask_boxes(ImageOps.exif_transpose(frame), boxes)
        # Pillow rotates a TIFF page on load, and then reports no orientation.
        if (
            transposition := _INVERSE_ORIENTATIONS.get(frame.getexif().get(Base.Orientation, 1))
        ) is not None:
            copy = copy.transpose(transposition)
        preserved_keys = (
            "dpi",
            "exif",
            "xmp",
            "duration",
            "loop",
            *(["icc_profile"] if copy.mode == frame.mode else []),
        )
        copy.info = {}
        yield copy, {key: frame.info[key] for key in preserved_keys if key in frame.info}


def _encode_masked_image(
    image: Image.Image, data: bytes, boxes_by_frame: Sequence[list[Box]]
) -> bytes:
    """Encode `image` in the format of `data`, with `boxes_by_frame` masked."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _encode_masked_tiff(image, boxes_by_frame)
    frames, frame_options = zip(*_iter_masked_frames(image, boxes_by_frame), strict=True)
    options = dict(frame_options[0])
    if len(frames) > 1:
        frames = tuple(frame.convert("RGBA") for frame in frames)
        durations = [entry.get("duration", 0) for entry in frame_options]
        options |= {"save_all": True, "append_images": frames[1:], "duration": durations}
        # Every frame is complete, so clear the previous one before drawing it.
        options |= {"disposal": 2} if image.format == "GIF" else {}
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        options |= {
            "qtables": image.quantization,
            "subsampling": JpegImagePlugin.get_sampling(image),
        }
    elif image.format == "WEBP":
        options |= {"lossless": b"VP8L" in data[:4096], "quality": 90}
    elif image.format == "JPEG2000":
        options["no_jp2"] = data.startswith(b"\xff\x4f")
    file = io.BytesIO()
    frames[0].save(file, image.format, **options)
    return file.getvalue()


def _encode_masked_tiff(
    image: TiffImagePlugin.TiffImageFile, boxes_by_frame: Sequence[list[Box]]
) -> bytes:
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as pages:
        for page, options in _iter_masked_frames(image, boxes_by_frame):
            # A reduced-resolution page is a thumbnail of the original, too small to verify with
            # OCR.
            if image.tell() and image.tag_v2.get(Base.NewSubfileType, 0) & 1:
                continue
            if page.mode == "1":
                options["compression"] = "group4"
            elif "jpeg" in image.info["compression"] and page.mode in ("L", "RGB"):
                options |= {"compression": "jpeg", "quality": 90}
            else:
                options["compression"] = "tiff_lzw"
            if Base.XResolution not in image.tag_v2:
                options.pop("dpi", None)
            page.save(pages, "TIFF", **options)
            pages.newFrame()
    return file.getvalue()
