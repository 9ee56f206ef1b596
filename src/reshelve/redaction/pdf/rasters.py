"""Replace a canvas by an image of it, with an invisible text layer of the retained words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pikepdf import Array, Dictionary, Matrix, Name, Pdf, Rectangle, Stream

from reshelve.content.readers.pdf_images import DPI
from reshelve.redaction import RedactionState, image_masking
from reshelve.redaction.pdf import bitmaps
from reshelve.redaction.pdf.graph import set_content
from reshelve.redaction.pdf.ocr import OcrScanner
from reshelve.redaction.pdf.rendering import (
    PageCharacter,
    get_page_text,
    iter_characters,
    render_page,
)
from reshelve.redaction.pdf.runs import compute_bounds, contains_center

#: Replaces a term, so that the adjacent words cannot join into another term.
_TERM_PLACEHOLDER = "*"
_WORD = re.compile(r"[^\s\ufffe]+\ufffe?")
_CMAP_TEMPLATE = (
    "/CIDInit /ProcSet findresource begin 12 dict begin begincmap /CMapName /Layer def "
    "/CMapType 2 def 1 begincodespacerange <0000> <FFFF> endcodespacerange\n{}\n"
    "endcmap CMapName currentdict /CMap defineresource pop end end"
)


def rasterize_canvas(
    pdf: Pdf,
    owner: Any,
    page: Any,
    known_areas: Sequence[Rectangle],
    state: RedactionState,
    ocr_scanner: OcrScanner,
) -> None:
    """Replace the content of `owner` by a rendering of `page` with `known_areas` masked.

    `page` is the PDFium page of the canvas before any edit.
    """
    is_drawing = isinstance(owner, Stream)
    rendering, areas = (
        render_page(page, DPI, **({"fill_color": bitmaps.TRANSPARENT} if is_drawing else {})),
        [*known_areas],
    )
    if state.settings.ocr:
        areas += ocr_scanner.scan_rendering(rendering, areas)
    image = image_masking.mask_boxes(rendering.image, map(rendering.to_pixel_box, areas))
    image_matrix = (
        Matrix(image.width, 0, 0, -image.height, 0, image.height) @ rendering.matrix.inverse()
    )
    words = list(_iter_retained_words(page.get_textpage(), areas, state))
    codes = {
        character: code
        for code, character in enumerate(sorted({*" ".join(word for word, _ in words), " "}), 1)
    }
    lines = [
        f"q {' '.join(f'{value:.5f}' for value in image_matrix.shorthand)} cm "
        "/Sheet Do Q BT 3 Tr /Layer 1 Tf"
    ]
    for word, area in words:
        width, height = max(area.width, 1) * 2 / len(word), max(area.height, 1)
        hex_codes = "".join(
            f"{codes[character]:04X}" for character in word + (" " if word[-1] != "-" else "")
        )
        position = f"{area.llx:.3f} {area.lly + height / 5:.3f}"
        lines.append(f"{width:.3f} 0 0 {height:.3f} {position} Tm <{hex_codes}> Tj")
    set_content(pdf, owner, "\n".join([*lines, "ET"]).encode())
    owner.Resources = Dictionary(
        XObject=Dictionary(Sheet=bitmaps.create_image(pdf, image)),
        Font=Dictionary(Layer=_build_layer_font(pdf, codes)),
    )
    state.notes["drawings rasterised" if is_drawing else "pages rasterised"] += 1


def _iter_retained_words(
    text_page: Any, areas: Sequence[Rectangle], state: RedactionState
) -> Iterator[tuple[str, Rectangle]]:
    """Yield each word and its area, with a placeholder for characters in terms or in `areas`."""
    text = get_page_text(text_page)
    term_offsets = {
        offset for start, end, _ in state.terms.find_spans(text) for offset in range(start, end)
    }
    character_by_offset = {
        character.offset: character for character in iter_characters(text_page, text, 0, len(text))
    }

    def is_retained(character: PageCharacter) -> bool:
        return character.offset not in term_offsets and not any(
            contains_center(masked_area, character.area) for masked_area in areas
        )

    for word in _WORD.finditer(text):
        if characters := [
            character_by_offset[offset]
            for offset in range(*word.span())
            if offset in character_by_offset
        ]:
            retained_text = "".join(
                character.text if is_retained(character) else "\0" for character in characters
            )
            if "\0" in retained_text:
                state.dropped_texts.append(word[0])
            corners = [
                corner
                for character in characters
                for corner in (character.area.lower_left, character.area.upper_right)
            ]
            yield (
                re.sub("\0+", _TERM_PLACEHOLDER, retained_text).replace("\ufffe", "-"),
                compute_bounds(*corners),
            )


def _build_layer_font(pdf: Pdf, codes: dict[str, int]) -> Any:
    """Build a font with a Unicode mapping for `codes` and widths, but no glyph outlines."""
    rows = (
        f"1 beginbfchar <{code:04X}> <{character.encode('utf-16-be').hex()}> endbfchar"
        for character, code in codes.items()
    )
    metrics = {
        "/Ascent": 800,
        "/Descent": -200,
        "/CapHeight": 700,
        "/StemV": 80,
        "/ItalicAngle": 0,
    }
    descriptor = Dictionary(
        {"/Type": Name.FontDescriptor, "/FontName": Name.Helvetica, "/Flags": 4, **metrics}
    )
    descriptor.FontBBox = Array([0, -200, 500, 800])
    descendant_font = Dictionary(
        Type=Name.Font,
        Subtype=Name.CIDFontType2,
        BaseFont=Name.Helvetica,
        CIDSystemInfo=Dictionary(Registry="Adobe", Ordering="Identity", Supplement=0),
        FontDescriptor=pdf.make_indirect(descriptor),
        DW=500,
    )
    font = Dictionary(
        Type=Name.Font,
        Subtype=Name.Type0,
        BaseFont=Name.Helvetica,
        Encoding=Name("/Identity-H"),
        DescendantFonts=[pdf.make_indirect(descendant_font)],
        ToUnicode=pdf.make_stream(_CMAP_TEMPLATE.format("\n".join(rows)).encode()),
    )
    return pdf.make_indirect(font)
