"""OCR of whole canvases, for scans, outlined text and fonts without a Unicode mapping."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import pypdfium2.raw as raw
from pikepdf import Rectangle
from PIL import ImageOps

from reshelve.content.readers import image_filter
from reshelve.content.readers.ocr import Box
from reshelve.content.readers.pdf_images import (
    DPI,
    IMAGE,
    TEXT,
    find_page_images,
    iter_page_objects,
)
from reshelve.content.readers.pdf_scans import is_garbled_text, is_scanned_page
from reshelve.redaction import RedactionState, image_masking
from reshelve.redaction.pdf.content_stream import Trace
from reshelve.redaction.pdf.fonts import UNKNOWN_CHARACTER
from reshelve.redaction.pdf.rendering import Rendering, render_page

#: Approximately the number of path segments in a short name.
_MIN_OUTLINE_SEGMENTS = 30
#: Fewer unmapped glyphs are symbols in a formula, and fewer distinct ones are a rule.
_MIN_WORD_GLYPHS, _MIN_DISTINCT_GLYPHS = 4, 3
_MARGIN_PIXELS = 20


class OcrTriggers(NamedTuple):
    """The reasons why a canvas may display words that are not in its extracted text."""

    is_scan: bool
    has_outlines: bool
    is_garbled: bool


def detect_ocr_triggers(page: Any, text_page: Any, text: str, trace: Trace) -> OcrTriggers:
    images = find_page_images(page.raw)
    is_scan = is_scanned_page(page, text_page, text, images)
    is_scan = is_scan or image_filter.are_image_strips(image.size for image in images)
    has_outlines = trace.outline_segment_count >= _MIN_OUTLINE_SEGMENTS or (is_scan and not images)
    return OcrTriggers(is_scan, has_outlines, is_garbled_text(text) or _has_unknown_word(trace))


def _has_unknown_word(trace: Trace) -> bool:
    """Return whether `trace` has a word-length sequence of glyphs without a reliable mapping."""
    for font, runs in groupby(trace.runs, lambda run: run.style.font):
        strings = [run.decoded for run in runs]
        if font.has_guessed_encoding or any(UNKNOWN_CHARACTER in string.text for string in strings):
            glyphs = (glyph for string in strings for glyph in string.glyphs)
            for is_known, group in groupby(glyphs, lambda glyph: glyph.text != UNKNOWN_CHARACTER):
                codes = [glyph.code for glyph in group]
                is_word = len(codes) >= _MIN_WORD_GLYPHS and len(set(codes)) >= _MIN_DISTINCT_GLYPHS
                if is_word and (font.has_guessed_encoding or not is_known):
                    return True
    return False


class OcrScanner:
    def __init__(self, state: RedactionState) -> None:
        self._state = state
        self._cache: dict[bytes, tuple[list[Box], Counter[str]]] = {}

    def scan_page(
        self, page: Any, known_areas: list[Rectangle], include_text: bool, include_images: bool
    ) -> list[Rectangle]:
        """Return the areas of terms on `page` outside `known_areas`.

        Text and image objects that are not included stay deactivated, so `page` cannot be reused.
        """
        for object_type in ([] if include_text else [TEXT]) + ([] if include_images else [IMAGE]):
            for item, _ in iter_page_objects(page.raw, object_type):
                raw.FPDFPageObj_SetIsActive(item, False)
        return self.scan_rendering(
            render_page(page, DPI, grayscale=True),
            known_areas,
            crop=not (include_text or include_images),
        )

    def scan_rendering(
        self, rendering: Rendering, known_areas: list[Rectangle], crop: bool = False
    ) -> list[Rectangle]:
        """Return the term areas in `rendering` outside `known_areas`; `crop` trims margins."""
        image, left, top = (
            image_masking.mask_boxes(rendering.image, map(rendering.to_pixel_box, known_areas)),
            0,
            0,
        )
        if crop:
            if not (content_box := ImageOps.invert(image).getbbox()):
                return []
            image = ImageOps.expand(image.crop(content_box), _MARGIN_PIXELS, "white")
            left, top = content_box[0] - _MARGIN_PIXELS, content_box[1] - _MARGIN_PIXELS
        # Cache by pixels, since a letterhead repeats on every page.
        key = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
        if key not in self._cache:
            isolated_state = replace(self._state, counts=Counter())
            self._cache[key] = (
                image_masking.find_term_boxes(image, isolated_state, rendering.dpi),
                isolated_state.counts,
            )
        boxes, counts = self._cache[key]
        self._state.counts.update(counts)
        return [
            rendering.to_canvas_area((x0 + left, y0 + top, x1 + left, y1 + top))
            for x0, y0, x1, y1 in boxes
        ]
