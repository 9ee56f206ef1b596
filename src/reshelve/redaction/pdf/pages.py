"""Redact all drawn content: first the pages, then the drawings that no page references."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any

from pikepdf import Dictionary, Pdf, PdfError, Stream
from PIL import Image

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf import bitmaps, content_stream, graph, rasters, rendering, verification
from reshelve.redaction.pdf.analysis import Canvas, CanvasAnalyzer
from reshelve.redaction.pdf.fonts import FontCache
from reshelve.redaction.pdf.glyph_matching import GlyphSelection
from reshelve.redaction.pdf.graph import ObjectKey
from reshelve.redaction.pdf.images import ImageObject
from reshelve.redaction.pdf.ocr import OcrScanner
from reshelve.redaction.pdf.rendering import PdfiumSnapshot
from reshelve.redaction.terms import Span

_PARSE_ERRORS = (PdfError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class CanvasRedactor:
    def __init__(self, pdf: Pdf, state: RedactionState, uncounted_keys: set[ObjectKey]) -> None:
        """`uncounted_keys` are appearances, whose matches are counted in their field values."""
        self._pdf, self._state, self._uncounted_keys = pdf, state, uncounted_keys
        self._fonts, self._ocr_scanner = FontCache(), OcrScanner(state)
        self._processed: set[ObjectKey] = set()
        #: The objects that a canvas still draws, and those that a rasterized canvas drew.
        self._used: set[ObjectKey] = set()
        self._replaced: dict[ObjectKey, Stream] = {}
        self.edited_keys: set[ObjectKey] = set()

    def redact_drawn_content(self, streams: Sequence[Stream]) -> None:
        """Redact the pages, then the drawings and images in `streams` that no page draws."""
        if pages := [page.obj for page in self._pdf.pages]:
            self._redact_canvases(pages)
        pending_drawings = [stream for stream in streams if graph.is_drawing(stream)]
        while pending_drawings := [
            item for item in pending_drawings if item.objgen not in self._processed
        ]:
            nested_keys = {key for item in pending_drawings for key in _list_xobject_keys(item)}
            self._redact_canvases(
                [item for item in pending_drawings if item.objgen not in nested_keys]
                or pending_drawings
            )
        image_streams = [item for item in streams if graph.is_image(item)]
        self._processed.update(
            mask.objgen for item in image_streams for mask in bitmaps.get_masks(item)
        )
        for stream in image_streams:
            if stream.objgen not in self._processed:
                ImageObject(stream, needs_ocr=True).redact_pixels(self._pdf, self._state)
        # Resource dictionaries shared with other canvases may still reference these.
        for key, stream in self._replaced.items():
            if key not in self._used:
                _clear_stream(self._pdf, stream)

    def _trace_canvas(self, canvas: Canvas) -> content_stream.Trace:
        """Interpret the content of `canvas`. If it is malformed, flag it for rasterization."""
        try:
            return content_stream.trace_content(
                canvas.owner, rendering.get_resources(self._pdf, canvas.owner), self._fonts
            )
        except _PARSE_ERRORS:
            canvas.needs_raster = True
            return content_stream.Trace()

    def _redact_canvases(self, owners: Sequence[Any]) -> None:
        pdf, state = self._pdf, self._state
        canvases, analyzer = (
            [Canvas(owner) for owner in owners],
            CanvasAnalyzer(state, self._ocr_scanner),
        )
        with ExitStack() as stack:
            original_snapshot = visible_snapshot = stack.enter_context(
                closing(PdfiumSnapshot(pdf, owners))
            )
            if "/OCProperties" in pdf.Root:
                visible_snapshot = stack.enter_context(
                    closing(PdfiumSnapshot(pdf, owners, all_layers=False))
                )
            self._find_text_spans(canvases, original_snapshot)
            for index, canvas in enumerate(canvases):
                with original_snapshot.open_page(index) as page:
                    counts = analyzer.analyze_canvas(canvas, self._trace_canvas(canvas), page)
                if canvas.owner.objgen not in self._uncounted_keys:
                    state.counts.update(counts)
            for key, image in analyzer.images.items():
                image.needs_ocr &= key not in self._processed
                image.redact_pixels(pdf, state)
            for canvas in canvases:
                self._remove_hidden_text(canvas, analyzer)
            analyzer.remover.apply_edits(pdf)
            self._verify_edits(canvases, original_snapshot, analyzer.images)
            for index, canvas in enumerate(canvases):
                if canvas.needs_raster:
                    with visible_snapshot.open_page(index) as page:
                        known_areas = canvas.glyph_areas + canvas.ocr_areas
                        rasters.rasterize_canvas(
                            pdf, canvas.owner, page, known_areas, state, self._ocr_scanner
                        )
                self._record_canvas(canvas)

    def _find_text_spans(self, canvases: Sequence[Canvas], view: PdfiumSnapshot) -> None:
        for index, canvas in enumerate(canvases):
            with view.open_page(index) as page:
                canvas.text = rendering.get_page_text(page.get_textpage())
        # A term may continue from the end of one page to the start of the next.
        separator = "|" if isinstance(canvases[0].owner, Stream) else "\n"
        text = separator.join(canvas.text for canvas in canvases)
        starts = [0, *accumulate(len(canvas.text) + 1 for canvas in canvases)]
        for start, end, code in self._state.terms.find_spans(text):
            for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                canvas, canvas_start = canvases[index], starts[index]
                span = Span(
                    max(start - canvas_start, 0),
                    end - canvas_start,
                    code if start >= canvas_start else "",
                )
                canvas.spans.append(span)
                canvas.removed_texts.append(canvas.text[span.start : span.end])

    def _remove_hidden_text(self, canvas: Canvas, analyzer: CanvasAnalyzer) -> None:
        """Select the hidden text of `canvas` in the areas where OCR found terms in its images."""
        for stream, matrix in canvas.placements:
            canvas.ocr_areas += map(matrix.transform, analyzer.images[stream.objgen].ocr_areas)
        if canvas.ocr_areas and canvas.text:
            selection = GlyphSelection(self._trace_canvas(canvas).runs, self._state.terms)
            selection.select_hidden_glyphs(canvas.ocr_areas, len(canvas.placements))
            canvas.record_selection(selection)
            analyzer.remover.add_selection(selection)

    def _verify_edits(
        self,
        canvases: Sequence[Canvas],
        original_snapshot: PdfiumSnapshot,
        images: dict[ObjectKey, ImageObject],
    ) -> None:
        """Flag for rasterization `canvases` that fail the comparison with `original_snapshot`."""
        areas_by_index = {}
        for index, canvas in enumerate(canvases):
            areas = canvas.glyph_areas + [
                matrix.transform(area)
                for stream, matrix in canvas.placements
                for area in images[stream.objgen].areas_to_mask
            ]
            if areas and not canvas.needs_raster:
                areas_by_index[index] = areas
        if not areas_by_index:
            return
        with closing(
            PdfiumSnapshot(self._pdf, [canvas.owner for canvas in canvases])
        ) as edited_snapshot:
            for index, areas in areas_by_index.items():
                removed_text = " ".join(canvases[index].removed_texts)
                with (
                    original_snapshot.open_page(index) as old_page,
                    edited_snapshot.open_page(index) as new_page,
                ):
                    is_valid = verification.is_valid_edit(
                        old_page, new_page, self._state, removed_text, areas
                    )
                canvases[index].needs_raster = not is_valid

    def _record_canvas(self, canvas: Canvas) -> None:
        drawn_objects = dict(canvas.forms)
        for image, _ in canvas.placements:
            drawn_objects |= {item.objgen: item for item in (image, *bitmaps.get_masks(image))}
        self._processed.update([canvas.owner.objgen, *drawn_objects])
        self._used.update([canvas.owner.objgen, *(() if canvas.needs_raster else drawn_objects)])
        self._replaced |= drawn_objects if canvas.needs_raster else {}
        if canvas.glyph_areas or canvas.ocr_areas:
            self.edited_keys.add(canvas.owner.objgen)
            self._state.dropped_texts += canvas.removed_texts


def _list_xobject_keys(drawing: Stream) -> list[ObjectKey]:
    xobjects = graph.get_entry(drawing, "/Resources", "/XObject")
    entries = xobjects.items() if isinstance(xobjects, Dictionary) else ()
    return [item.objgen for _, item in entries if isinstance(item, Stream)]


def _clear_stream(pdf: Pdf, stream: Stream) -> None:
    if graph.is_image(stream):
        bitmaps.store_image(pdf, stream, Image.new("L", (1, 1), "white"))
    else:
        stream.write(b"")
        stream.Resources = Dictionary()
