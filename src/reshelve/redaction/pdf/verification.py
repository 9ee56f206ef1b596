"""Verify that an edit removed the terms from a canvas, and changed nothing else."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pikepdf import Rectangle
from PIL import ImageChops

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf.rendering import get_page_text, render_page
from reshelve.redaction.pdf.runs import pad_rectangle
from reshelve.redaction.terms import to_skeleton

_DPI = 72
#: A pixel differs by this much only where content moved. Rounding may change a few pixels.
_MIN_PIXEL_DIFFERENCE, _MAX_CHANGED_PIXELS = 112, 6


def is_valid_edit(
    old_page: Any,
    new_page: Any,
    state: RedactionState,
    removed_text: str,
    areas: Sequence[Rectangle],
) -> bool:
    """Return whether `new_page` has no term and differs from `old_page` only as intended.

    Only `removed_text` may be missing, and pixels may change only inside `areas`.
    """
    old_text, new_text = (
        get_page_text(old_page.get_textpage()),
        get_page_text(new_page.get_textpage()),
    )
    lost_characters = (
        Counter(to_skeleton(old_text))
        - Counter(to_skeleton(new_text))
        - Counter(to_skeleton(removed_text))
    )
    if lost_characters or state.terms.find_spans(new_text):
        return False
    # Removing a ligature may remove more than the term, and split a word differently.
    state.dropped_texts += sorted(set(old_text.split()) - set(new_text.split()))
    # Render in color: in grayscale, PDFium snaps glyphs to pixels depending on adjacent glyphs.
    old_rendering, new_rendering = (render_page(page, _DPI) for page in (old_page, new_page))
    difference = ImageChops.difference(old_rendering.image, new_rendering.image).convert("L")
    for area in areas:
        difference.paste(
            0, old_rendering.to_pixel_box(pad_rectangle(area, 2 * 72 / max(old_rendering.dpi, 1)))
        )
    return sum(difference.histogram()[_MIN_PIXEL_DIFFERENCE:]) <= _MAX_CHANGED_PIXELS
