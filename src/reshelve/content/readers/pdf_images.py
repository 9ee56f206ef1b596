"""Image objects in PDF pages, and OCR of pages and images."""

import ctypes
import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from reshelve.content import ExtractionError
from reshelve.content.readers import ExtractionState, image_filter, ocr
from reshelve.content.readers.pdf_bitmaps import MAX_PIXELS, iter_image_renderings

DPI = 300
IMAGE, TEXT, PATH = raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_PATH

_PAGE = raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject
_FORM = raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject
_ANNOTATION = raw.FPDFAnnot_GetObjectCount, raw.FPDFAnnot_GetObject
_IDENTITY_MATRIX = pdfium.PdfMatrix()
_TILING, _IMAGE = re.compile(rb"/PatternType\s*1"), re.compile(rb"/Subtype\s*/Image")
_DIMENSIONS = re.compile(rb"/Width\s+(\d{1,9})\s*[/>]"), re.compile(rb"/Height\s+(\d{1,9})\s*[/>]")


class PageImage(NamedTuple):
    item: Any
    #: Maps the unit square of image space to page coordinates.
    matrix: Any
    size: image_filter.Size | None

    def get_area(self) -> float:
        return float(abs(self.matrix.a * self.matrix.d - self.matrix.b * self.matrix.c))

    def contains_point(self, x: float, y: float) -> bool:
        left, bottom, right, top = self.matrix.on_rect(0, 0, 1, 1)
        return bool(left <= x <= right and bottom <= y <= top)


def iter_page_objects(
    parent: Any, object_type: int, accessors: Any = _PAGE, parent_matrix: Any = _IDENTITY_MATRIX
) -> Iterator[tuple[Any, Any]]:
    """Yield each object of `object_type` under `parent`, with its enclosing forms' matrix."""
    (count_objects, get_object), get_type = accessors, raw.FPDFPageObj_GetType
    for index in range(count_objects(parent)):
        item_type = get_type(item := get_object(parent, index))
        if item_type == object_type:
            yield item, parent_matrix
        elif item_type == raw.FPDF_PAGEOBJ_FORM:
            yield from iter_page_objects(
                item, object_type, _FORM, _get_matrix(item).multiply(parent_matrix)
            )


def _get_matrix(item: Any) -> Any:
    raw.FPDFPageObj_GetMatrix(item, matrix := raw.FS_MATRIX())
    return pdfium.PdfMatrix.from_raw(matrix)


def find_page_images(parent: Any, accessors: Any = _PAGE) -> list[PageImage]:
    images, width, height = [], ctypes.c_uint(), ctypes.c_uint()
    for item, parent_matrix in iter_page_objects(parent, IMAGE, accessors):
        has_size = raw.FPDFImageObj_GetImagePixelSize(item, width, height) and width and height
        size = (width.value, height.value) if has_size else None
        images.append(PageImage(item, _get_matrix(item).multiply(parent_matrix), size))
    return images


def find_invisible_text_origins(page: Any) -> list[tuple[float, float]]:
    """Return the origin of each invisible text object on `page`; they form an OCR layer."""
    return [
        parent_matrix.on_point(*_get_matrix(item).on_point(0, 0))
        for item, parent_matrix in iter_page_objects(page.raw, TEXT)
        if raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
    ]


class PdfImageReader:
    """Reads or flags the images of one PDF document."""

    def __init__(self, state: ExtractionState, document: Any) -> None:
        self._state, self._document = state, document
        self._seen_hashes: set[bytes] = set()
        self.sizes: set[image_filter.Size | None] = set()

    def read_scan(self, page: Any, languages: str, page_text: str) -> None:
        """Render `page` and run OCR on it, hiding its text objects unless `page_text` is empty."""
        for item, _ in iter_page_objects(page.raw, TEXT) if page_text else ():
            raw.FPDFPageObj_SetIsActive(item, False)
        width, height = page.get_size()
        scale = min(DPI / 72, (MAX_PIXELS / (width * height)) ** 0.5)
        image = page.render(scale=scale, grayscale=True).to_pil()
        self._state.write_ocr_text(ocr.recognise_text(image, languages, round(scale * 72)))

    def read_page(self, page: Any, images: list[PageImage], page_text: str) -> None:
        is_striped = image_filter.are_image_strips(page_image.size for page_image in images)
        images = [
            page_image
            for page_image in images
            if is_striped or image_filter.may_contain_text(page_image.size)
        ]
        text_origins = find_invisible_text_origins(page) if images else []
        if not is_striped:
            unread_images = [
                page_image
                for page_image in images
                if not any(page_image.contains_point(*point) for point in text_origins)
            ]
            self._read_images(page, unread_images, page_text)
        elif not text_origins and self._state.settings.ocr:
            self.read_scan(page, self._state.settings.ocr, page_text)
        elif not text_origins:
            self._state.has_unread_images = True

    def read_annotation(self, page: Any, annotation: Any) -> None:
        """Read the images in `annotation`. Images pasted into a PDF are often stamp annotations."""
        images = find_page_images(annotation, _ANNOTATION)
        self.sizes.update(page_image.size for page_image in images)
        self._read_images(
            page,
            [page_image for page_image in images if image_filter.may_contain_text(page_image.size)],
            "",
        )

    def flag_pattern_images(self, data: bytes) -> None:
        """Flag images in tiling patterns, which PDFium does not expose, by searching `data`."""
        for match in _IMAGE.finditer(data) if _TILING.search(data) else ():
            prefix = data[max(match.start() - 999, 0) : match.start()].rpartition(b"obj")[2]
            entries = prefix + data[match.start() : match.end() + 999].partition(b"stream")[0]
            width, height = (pattern.search(entries) for pattern in _DIMENSIONS)
            size = (int(width[1]), int(height[1])) if width and height else None
            self._state.has_unread_images |= (
                size not in self.sizes and image_filter.may_contain_text(size)
            )

    def _read_images(self, page: Any, images: list[PageImage], page_text: str) -> None:
        state = self._state
        if not (images and state.settings.ocr):
            state.has_unread_images |= bool(images)
            return
        normalized_text = f" {' '.join(page_text.split())} "
        for page_image in images:
            try:
                lines = self._recognise_lines(page, page_image, state.settings.ocr)
            except ExtractionError:
                state.has_unread_images = True
            else:
                # Some scanners put visible text underneath the image, so omit duplicate lines.
                state.write_ocr_text(
                    "\n".join(line for line in lines if f" {line} " not in normalized_text)
                )

    def _recognise_lines(self, page: Any, page_image: PageImage, languages: str) -> list[str]:
        lines: list[str] = []
        for image in iter_image_renderings(
            self._document, page, page_image.item, page_image.matrix
        ):
            # Skip duplicate images, such as a letterhead on every page.
            if (key := hashlib.sha256(image.tobytes()).digest()) not in self._seen_hashes:
                self._seen_hashes.add(key)
                new_lines, seen_lines = (
                    ocr.recognise_text(image, languages).splitlines(),
                    set(lines),
                )
                lines += [line for line in new_lines if line not in seen_lines]
        return lines
