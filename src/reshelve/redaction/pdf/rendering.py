"""Text extraction and rendering of pages and drawings with PDFium."""

import ctypes
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw
from pikepdf import Dictionary, Matrix, Pdf, Rectangle, Stream, StreamDecodeLevel
from PIL import Image

from reshelve.content.readers.ocr import Box
from reshelve.content.readers.pdf_bitmaps import MAX_PIXELS
from reshelve.redaction import RedactionError
from reshelve.redaction.pdf.graph import get_entry
from reshelve.redaction.pdf.runs import Point, compute_bounds

_DEVICE_RESOLUTION = 1 << 20


class PageCharacter(NamedTuple):
    #: The offset in the page's text.
    offset: int
    text: str
    origin: Point
    area: Rectangle


class Rendering(NamedTuple):
    image: Image.Image
    #: Maps canvas coordinates to pixels.
    matrix: Matrix
    dpi: int

    def to_pixel_box(self, area: Rectangle) -> Box:
        return clip_to_box(self.image.size, self.matrix.transform(area))

    def to_canvas_area(self, box: Box) -> Rectangle:
        return self.matrix.inverse().transform(Rectangle(*box))


def clip_to_box(size: tuple[int, int], area: Rectangle) -> Box:
    """Return `area` as a pixel box clipped to `size`. It is empty if `area` is outside."""
    left, right = (min(max(x, 0), size[0]) for x in (area.llx, area.urx))
    top, bottom = (min(max(y, 0), size[1]) for y in (area.lly, area.ury))
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def get_resources(pdf: Pdf, owner: Any) -> Any:
    candidates = owner.get("/Resources"), get_entry(pdf.Root, "/AcroForm", "/DR"), Dictionary()
    return next(candidate for candidate in candidates if isinstance(candidate, Dictionary))


def open_in_pdfium(pdf: Pdf) -> Any:
    """Serialize `pdf`, and return it as a PDFium document."""
    data = io.BytesIO()
    level = StreamDecodeLevel.none
    pdf.save(data, compress_streams=False, stream_decode_level=level, fix_metadata_version=False)
    return pdfium.PdfDocument(data.getvalue())


def _open_drawings_as_pages(pdf: Pdf, drawings: Sequence[Any]) -> Any:
    with Pdf.new() as pages:
        for drawing in drawings:
            page = pages.add_blank_page().obj
            page.Contents = pages.copy_foreign(drawing)
            owner = pdf.make_indirect(Dictionary(Resources=get_resources(pdf, drawing)))
            page.Resources = pages.copy_foreign(owner).Resources
            page.MediaBox = page.Contents.get("/BBox", page.MediaBox)
        return open_in_pdfium(pages)


class PdfiumSnapshot:
    """A PDFium snapshot of all pages or some drawings. `all_layers` unhides every layer."""

    def __init__(self, pdf: Pdf, owners: Sequence[Any], all_layers: bool = True) -> None:
        if isinstance(owners[0], Stream):
            self._document = _open_drawings_as_pages(pdf, owners)
        elif all_layers and (layers := pdf.Root.get("/OCProperties")) is not None:
            del pdf.Root.OCProperties
            self._document = open_in_pdfium(pdf)
            pdf.Root.OCProperties = layers
        else:
            self._document = open_in_pdfium(pdf)
        if len(self._document) != len(owners):
            raise RedactionError("the PDF page tree is corrupt")

    def close(self) -> None:
        self._document.close()

    @contextmanager
    def open_page(self, index: int) -> Iterator[Any]:
        with closing(self._document[index]) as page:
            yield page


def get_page_text(text_page: Any) -> str:
    """Return the text of `text_page`. An end-of-line hyphen is U+FFFE, which matching ignores."""
    return str(text_page.get_text_range(errors="replace"))


def iter_characters(text_page: Any, text: str, start: int, end: int) -> Iterator[PageCharacter]:
    """Yield each non-space character of `text[start:end]` with its position on `text_page`."""
    x, y, box = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF()
    # PDFium's text indexes are in UTF-16 code units.
    utf16_offset = len(text[:start].encode("utf-16-le")) // 2
    for offset, character in enumerate(text[start:end], start):
        index = raw.FPDFText_GetCharIndexFromTextIndex(text_page, utf16_offset)
        utf16_offset += 1 + (character > "\uffff")
        if not character.isspace() and raw.FPDFText_GetCharOrigin(text_page, index, x, y):
            raw.FPDFText_GetLooseCharBox(text_page, index, box)
            area = compute_bounds((box.left, box.bottom), (box.right, box.top))
            yield PageCharacter(offset, character, (x.value, y.value), area)


def render_page(page: Any, dpi: int, **options: Any) -> Rendering:
    """Render `page` at up to `dpi` without annotations, which are separate canvases."""
    scale = min(dpi / 72, (MAX_PIXELS / math.prod(page.get_size())) ** 0.5)
    image = page.render(scale=scale, draw_annots=False, may_draw_forms=False, **options).to_pil()
    x, y, corners = ctypes.c_double(), ctypes.c_double(), []
    for device_x, device_y in ((0, 0), (_DEVICE_RESOLUTION, 0), (0, _DEVICE_RESOLUTION)):
        raw.FPDF_DeviceToPage(
            page, 0, 0, _DEVICE_RESOLUTION, _DEVICE_RESOLUTION, 0, device_x, device_y, x, y
        )
        corners.append((x.value, y.value))
    (e, f), (a, b), (c, d) = corners
    width, height = image.size
    to_canvas = Matrix((a - e) / width, (b - f) / width, (c - e) / height, (d - f) / height, e, f)
    return Rendering(image.copy(), to_canvas.inverse(), round(scale * 72))
