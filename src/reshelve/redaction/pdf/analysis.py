"""Determine what to remove from one canvas, before any modification."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pikepdf import Matrix, Rectangle, Stream

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf import bitmaps, glyph_removal, ocr, rendering
from reshelve.redaction.pdf.content_stream import Placement, Trace
from reshelve.redaction.pdf.glyph_matching import GlyphSelection
from reshelve.redaction.pdf.graph import ObjectKey
from reshelve.redaction.pdf.images import UNIT_SQUARE, ImageObject
from reshelve.redaction.pdf.runs import PositionedGlyph, pad_rectangle
from reshelve.redaction.terms import Span

#: Fractions of the font height. An OCR text layer aligns only approximately with its scan.
_PADDING_RATIO, _INVISIBLE_PADDING_RATIO = 0.08, 0.25


@dataclass
class Canvas:
    """A page, or a drawing that no page references, such as an annotation appearance."""

    owner: Any
    #: The text that PDFium extracts. A span continued from the previous page has an empty code.
    text: str = ""
    spans: list[Span] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    forms: dict[ObjectKey, Stream] = field(default_factory=dict)
    #: The areas of the terms' glyphs, and the areas in which OCR found terms.
    glyph_areas: list[Rectangle] = field(default_factory=list)
    ocr_areas: list[Rectangle] = field(default_factory=list)
    removed_texts: list[str] = field(default_factory=list)
    needs_raster: bool = False

    def record_selection(self, selection: GlyphSelection) -> None:
        """Record the areas and the text of the glyphs in `selection`, which will be removed."""
        self.glyph_areas += [area for _, area in _iter_padded_areas(selection)]
        glyphs = [selection.glyphs[index] for index in sorted(selection.selected_indexes)]
        self.removed_texts.append("".join(glyph.font_glyph.text for glyph in glyphs))
        replacements = {glyph.run.replacement: None for glyph in glyphs} | selection.rewritten
        self.removed_texts += [replacement.text for replacement in replacements if replacement]


def _iter_padded_areas(selection: GlyphSelection) -> Iterator[tuple[PositionedGlyph, Rectangle]]:
    for glyph, box in glyph_removal.compute_boxes(selection):
        padding = glyph.em * (_INVISIBLE_PADDING_RATIO if glyph.is_invisible else _PADDING_RATIO)
        yield glyph, pad_rectangle(glyph.matrix.transform(box), padding)


@dataclass
class CanvasAnalyzer:
    """Collects the glyph removals and the image areas to mask across canvases."""

    state: RedactionState
    ocr_scanner: ocr.OcrScanner
    images: dict[ObjectKey, ImageObject] = field(default_factory=dict)
    remover: glyph_removal.GlyphRemover = field(default_factory=glyph_removal.GlyphRemover)

    def analyze_canvas(self, canvas: Canvas, trace: Trace, page: Any) -> Counter[str]:
        """Locate the terms on `canvas`, and return the number of text matches per term code."""
        text_page, selection = page.get_textpage(), GlyphSelection(trace.runs, self.state.terms)
        canvas.placements, canvas.forms = trace.placements, trace.forms
        characters = [
            char
            for start, end, _ in canvas.spans
            for char in rendering.iter_characters(text_page, canvas.text, start, end)
        ]
        if characters:
            selection.select_at_origins(
                (character.text, character.origin) for character in characters
            )
        canvas.glyph_areas += [character.area for character in characters]
        canvas.record_selection(selection)
        self.remover.add_selection(selection)
        triggers = ocr.detect_ocr_triggers(page, text_page, canvas.text, trace)
        self._run_ocr(canvas, page, triggers, selection, trace)
        is_scanned = triggers.is_scan and _is_simple_scan(trace, page)
        self._assign_image_areas(
            canvas, list(_iter_padded_areas(selection)), page.get_rotation(), is_scanned
        )
        return selection.counts | Counter(span.code for span in canvas.spans if span.code)

    def _run_ocr(
        self,
        canvas: Canvas,
        page: Any,
        triggers: ocr.OcrTriggers,
        selection: GlyphSelection,
        trace: Trace,
    ) -> None:
        """Run OCR on `page` if any of `triggers` is set; may flag `canvas` for rasterization."""
        if any(triggers):
            renders_terms = triggers.is_scan or triggers.is_garbled
            known_areas = canvas.glyph_areas if renders_terms else []
            canvas.ocr_areas = self.ocr_scanner.scan_page(
                page, known_areas, triggers.is_garbled, triggers.is_scan
            )
        is_vector_text = triggers.has_outlines or triggers.is_garbled or not trace.placements
        canvas.needs_raster |= is_vector_text and bool(canvas.ocr_areas)
        # Invisible text duplicates something visible, and a box would cover outlines without
        # removing them.
        if trace.outline_segment_count and any(
            selection.glyphs[index].is_invisible for index in selection.selected_indexes
        ):
            canvas.needs_raster = True

    def _assign_image_areas(
        self,
        canvas: Canvas,
        glyph_areas: Sequence[tuple[PositionedGlyph, Rectangle]],
        rotation: int,
        is_scanned: bool,
    ) -> None:
        """Add `glyph_areas` and the OCR matches of `canvas` to the images that they overlap."""
        for index, (stream, matrix) in enumerate(canvas.placements):
            display_matrix = matrix @ Matrix().rotated(-rotation)
            image = self.images.setdefault(stream.objgen, ImageObject(stream, display_matrix))
            image.placement_count += 1
            image.needs_ocr |= not is_scanned
            for glyph, area in glyph_areas:
                is_above = not glyph.is_invisible and glyph.run.preceding_image_count > index
                (image.areas_under_text if is_above else image.areas_to_mask).extend(
                    image.to_image_areas(matrix, area)
                )
            for area in canvas.ocr_areas:
                image.areas_to_mask += image.to_image_areas(matrix, area)


def _is_simple_scan(trace: Trace, page: Any) -> bool:
    """Return whether `page` displays exactly one image, uncropped and unmasked."""
    if len(trace.placements) != 1 or trace.has_paths or trace.forms:
        return False
    image, matrix = trace.placements[0]
    is_inside = matrix.transform(UNIT_SQUARE) <= pad_rectangle(Rectangle(*page.get_bbox()), 2)
    return is_inside and not bitmaps.get_masks(image) and "/OC" not in image
