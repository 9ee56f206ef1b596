"""Heuristics for whether a PDF page displays text that is missing from its text layer."""

import re
from typing import Any

import pypdfium2.raw as raw

from reshelve.content.readers import image_filter
from reshelve.content.readers.pdf_images import (
    PATH,
    PageImage,
    find_invisible_text_origins,
    iter_page_objects,
)

#: A page with more characters is not a scan with an added header or stamp.
MAX_SCAN_PAGE_CHARS = 1500
#: The same limit, for characters outside the page margins.
MAX_SCAN_BODY_CHARS = 120
#: The fraction of a page that images must cover for a page with text to count as a scan.
MIN_SCAN_COVERAGE = 0.3
#: On a page without text, more path segments than this may be text converted to outlines.
MIN_OUTLINE_SEGMENTS = 200
#: The same threshold, for a page with only a page number or stamp in its margins.
MIN_STAMPED_OUTLINE_SEGMENTS = 2000

UNMAPPED_CHAR = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")


def _get_sample(text: str) -> str:
    return "".join(text[: MAX_SCAN_PAGE_CHARS * 2].split())


def is_garbled_text(text: str) -> bool:
    sample = _get_sample(text)
    return len(sample) > 20 and len(UNMAPPED_CHAR.findall(sample)) * 2 > len(sample)


def is_scanned_page(page: Any, text_page: Any, text: str, images: list[PageImage]) -> bool:
    if (char_count := len(_get_sample(text))) > MAX_SCAN_PAGE_CHARS:
        return False
    left, bottom, right, top = page.get_bbox()
    width, height = right - left, top - bottom
    body_box = left + width / 10, top - height / 7, right - width / 10, bottom + height / 7
    body_char_count = (
        raw.FPDFText_GetBoundedText(text_page, *body_box, None, 0) if char_count else 0
    )
    if char_count > MAX_SCAN_BODY_CHARS and body_char_count > MAX_SCAN_BODY_CHARS:
        return False
    is_covered = sum(image.get_area() for image in images) > MIN_SCAN_COVERAGE * width * height
    has_large_image = any(image_filter.may_contain_text(image.size) for image in images)
    segment_counts = (
        raw.FPDFPath_CountSegments(item) for item, _ in iter_page_objects(page.raw, PATH)
    )
    if not char_count:
        return is_covered or has_large_image or sum(segment_counts) > MIN_OUTLINE_SEGMENTS
    # One low-resolution image covering the page is a background; several may be tiles of a scan.
    is_scan = is_covered and (has_large_image or len(images) > 1)
    return (
        is_scan or (not body_char_count and sum(segment_counts) > MIN_STAMPED_OUTLINE_SEGMENTS)
    ) and not find_invisible_text_origins(page)
