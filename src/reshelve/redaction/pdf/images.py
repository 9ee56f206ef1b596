"""Mask the pixels of terms in image XObjects."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pikepdf import Matrix, Pdf, Rectangle
from PIL import Image

from reshelve.content.readers import image_filter
from reshelve.content.readers.ocr import Box
from reshelve.redaction import RedactionState, image_masking
from reshelve.redaction.pdf import bitmaps
from reshelve.redaction.pdf.rendering import clip_to_box
from reshelve.redaction.pdf.runs import is_singular

UNIT_SQUARE = Rectangle(0, 0, 1, 1)
#: The minimum size of a legible glyph, and the minimum longer side of an image with a word.
_MIN_GLYPH_PIXELS, _MIN_WORD_PIXELS = 4, 48
_TRANSPOSE = Image.Transpose


def _build_pixel_matrix(size: tuple[int, int]) -> Matrix:
    return Matrix(size[0], 0, 0, -size[1], 0, size[1])


def _to_pixel_boxes(areas: Iterable[Rectangle], size: tuple[int, int]) -> list[Box]:
    return [clip_to_box(size, _build_pixel_matrix(size).transform(area)) for area in areas]


def _orient_image(image: Image.Image, display_matrix: Matrix) -> tuple[Image.Image, Matrix]:
    """Return `image` oriented as displayed, and the matrix from its pixels to the unit square."""
    x_scale, y_scale, to_unit_square = display_matrix.a, display_matrix.d, Matrix()
    if abs(display_matrix.a * display_matrix.d) < abs(display_matrix.b * display_matrix.c):
        image, to_unit_square = image.transpose(_TRANSPOSE.TRANSVERSE), Matrix(0, 1, 1, 0, 0, 0)
        x_scale, y_scale = display_matrix.c, display_matrix.b
    if x_scale < 0:
        image, to_unit_square = (
            image.transpose(_TRANSPOSE.FLIP_LEFT_RIGHT),
            Matrix(-1, 0, 0, 1, 1, 0) @ to_unit_square,
        )
    if y_scale < 0:
        image, to_unit_square = (
            image.transpose(_TRANSPOSE.FLIP_TOP_BOTTOM),
            Matrix(1, 0, 0, -1, 0, 1) @ to_unit_square,
        )
    return image, _build_pixel_matrix(image.size).inverse() @ to_unit_square


@dataclass
class ImageObject:
    """An image XObject with all its placements. Areas are in its unit square."""

    stream: Any
    #: The transformation of its first placement.
    display_matrix: Matrix = field(default_factory=Matrix)
    placement_count: int = 0
    #: At least one placement was not fully covered by OCR of its page.
    needs_ocr: bool = False
    areas_to_mask: list[Rectangle] = field(default_factory=list)
    #: Areas under visible text. Masked only if the image is used once; otherwise it is a
    #: background, not a scan.
    areas_under_text: list[Rectangle] = field(default_factory=list)
    #: The areas in which OCR found terms.
    ocr_areas: list[Rectangle] = field(default_factory=list)

    def to_image_areas(self, matrix: Matrix, area: Rectangle) -> list[Rectangle]:
        """Return the canvas `area` in the unit square, or [] if it is too small to show a glyph."""
        if is_singular(matrix):
            return []
        region = matrix.inverse().transform(area)
        size = max(map(bitmaps.get_image_size, (self.stream, *bitmaps.get_masks(self.stream))))
        left, top, right, bottom = _to_pixel_boxes([region], size)[0]
        is_legible = max(region.width * size[0], region.height * size[1]) >= _MIN_GLYPH_PIXELS
        is_solid_fill = min(size) == 1 and max(size) < _MIN_GLYPH_PIXELS
        return (
            [region] if left < right and top < bottom and is_legible and not is_solid_fill else []
        )

    def redact_pixels(self, pdf: Pdf, state: RedactionState) -> None:
        """Run OCR on the image if necessary, then mask the term areas in it and in its masks."""
        self.areas_to_mask += self.areas_under_text if self.placement_count == 1 else []
        masks = bitmaps.get_masks(self.stream)
        for stream in (self.stream, *masks) if self.needs_ocr else ():
            if _may_contain_text(stream, state):
                # A mask alone may form the text, and it may also hide text.
                self._find_terms_by_ocr(bitmaps.load_image(stream), state)
        if self.needs_ocr and masks and _may_contain_text(self.stream, state):
            flattened = Image.new("RGBA", bitmaps.get_image_size(self.stream), "white")
            flattened.alpha_composite(bitmaps.load_image(self.stream, masked=True).convert("RGBA"))
            self._find_terms_by_ocr(flattened.convert("L"), state)
        for stream in (self.stream, *masks) if self.areas_to_mask else ():
            image = bitmaps.load_image(stream)
            boxes = _to_pixel_boxes(self.areas_to_mask, image.size)
            if stream in masks and not stream.get("/ImageMask"):
                for box in boxes:
                    image.paste("white", box)
            else:
                image = image_masking.mask_boxes(image, boxes)
            bitmaps.store_image(pdf, stream, image)

    def _find_terms_by_ocr(self, image: Image.Image, state: RedactionState) -> None:
        image, to_unit_square = _orient_image(
            image_masking.mask_boxes(image, _to_pixel_boxes(self.areas_to_mask, image.size)),
            self.display_matrix,
        )
        term_areas = [
            to_unit_square.transform(Rectangle(*box))
            for box in image_masking.find_term_boxes(image, state)
        ]
        self.ocr_areas += term_areas
        self.areas_to_mask += term_areas


def _may_contain_text(stream: Any, state: RedactionState) -> bool:
    """Return whether the image `stream` is large enough for OCR.

    A small image qualifies only if Tesseract is installed, so it never fails a document without it.
    """
    short_side, long_side = sorted(size := bitmaps.get_image_size(stream))
    is_legible = short_side >= image_filter.MIN_SIDE_PIXELS and long_side >= _MIN_WORD_PIXELS
    return image_filter.may_contain_text(size) or (is_legible and state.settings.ocr is not None)
