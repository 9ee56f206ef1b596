"""Bitmaps of PDF image objects, at native resolution and in display orientation."""

import math
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image, ImageOps

from reshelve.content import ExtractionError

MAX_PIXELS = 40_000_000
#: If a larger fraction of an image is cropped or masked, its stored bitmap is also read.
MAX_HIDDEN_FRACTION = 0.02


def iter_image_renderings(
    document: Any, page: Any, image_object: Any, page_matrix: Any
) -> Iterator[Image.Image]:
    """Yield the rendered image, then the stored bitmap if part of it is hidden.

    Both are needed: cropping can hide text, and a mask alone can define the glyph shapes.
    """
    stored_image = _to_pil_image(raw.FPDFImageObj_GetBitmap(image_object))
    scale = min(1, (MAX_PIXELS / math.prod(stored_image.size)) ** 0.5)
    width, height = (side * scale for side in stored_image.size)
    a, b, c, d, *_ = page_matrix.rotate(page.get_rotation()).get()
    if abs(a * d) >= abs(b * c):
        _set_matrix(
            image_object, pdfium.PdfMatrix(math.copysign(width, a), 0, 0, math.copysign(height, d))
        )
        is_mirrored, is_flipped = a < 0, d < 0
    else:
        _set_matrix(
            image_object, pdfium.PdfMatrix(0, math.copysign(width, b), math.copysign(height, c), 0)
        )
        stored_image = stored_image.transpose(Image.Transpose.TRANSPOSE)
        is_mirrored, is_flipped = c > 0, b > 0
    yield (
        rendered_image := _to_pil_image(
            raw.FPDFImageObj_GetRenderedBitmap(document, page, image_object)
        )
    )
    if (
        rendered_image.convert("RGBA").getchannel("A").histogram()[0]
        > MAX_HIDDEN_FRACTION * width * height
    ):
        stored_image = ImageOps.mirror(stored_image) if is_mirrored else stored_image
        yield ImageOps.flip(stored_image) if is_flipped else stored_image


def _set_matrix(image_object: Any, matrix: Any) -> None:
    """Apply `matrix` to `image_object` and to its clip path, which PDFium uses in rendering."""
    raw.FPDFPageObj_GetMatrix(image_object, old_matrix := raw.FS_MATRIX())
    if determinant := old_matrix.a * old_matrix.d - old_matrix.b * old_matrix.c:
        inverse = pdfium.PdfMatrix(
            old_matrix.d / determinant,
            -old_matrix.b / determinant,
            -old_matrix.c / determinant,
            old_matrix.a / determinant,
        )
        transform = (
            pdfium.PdfMatrix(e=-old_matrix.e, f=-old_matrix.f).multiply(inverse).multiply(matrix)
        )
        raw.FPDFPageObj_TransformClipPath(image_object, *transform.get())
    raw.FPDFImageObj_SetMatrix(image_object, *matrix.get())


def _to_pil_image(bitmap: Any) -> Image.Image:
    if not bitmap:
        raise ExtractionError("needs_ocr", "an embedded image is corrupt")
    image: Image.Image = pdfium.PdfBitmap.from_raw(bitmap).to_pil()
    return image
