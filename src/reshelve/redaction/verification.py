"""Verify that a copy has no terms and lost no other text.

The checks use the text extractors, which are independent of the editors.
"""

import io
import itertools
import re
from collections import Counter
from dataclasses import replace

from reshelve.content import ExtractionOptions, ExtractionResult
from reshelve.content.extraction import extract_document
from reshelve.redaction import RedactionError, RedactionState
from reshelve.redaction.terms import Span, to_skeleton

#: The maximum ratio of non-term words that may be missing from the copy.
_MAX_LOST_WORD_RATIO = 0.02
_WORD = re.compile(r"[^\W_]{2,}")
#: The mail extractor generates these labels; they are syntax, not content.
_HEADER_LABEL = re.compile(r"(?m)^(?:From|To|Cc|Bcc)(?=: )")


def _extract_text(data: bytes, settings: ExtractionOptions) -> tuple[str, ExtractionResult]:
    parts: list[str] = []
    extraction = extract_document(io.BytesIO(data), parts.append, settings)
    return "".join(parts), extraction


def extract_original_text(data: bytes, settings: ExtractionOptions) -> str:
    """Return the text of the original `data` without OCR; the editor handles its images."""
    text, extraction = _extract_text(data, replace(settings, ocr=None))
    if extraction.error_statuses - {"needs_ocr"}:
        raise RedactionError(f"the document cannot be read in full: {extraction.reason}")
    return text


def verify_copy(original_text: str, copy: bytes, state: RedactionState) -> None:
    """Raise `RedactionError` if `copy` contains a term or lacks too much of `original_text`."""
    text, extraction = _extract_text(copy, replace(state.settings, ocr=None))
    ocr_text = text
    if extraction.needs_ocr:
        if state.settings.ocr is None:
            raise RedactionError(
                "the document contains scans or images, and Tesseract is not installed"
            )
        ocr_text, extraction = _extract_text(copy, state.settings)
    if extraction.error_statuses or extraction.needs_ocr:
        raise RedactionError(f"the redacted copy cannot be read in full: {extraction.reason}")
    combined_text = f"{text}\n|\n{ocr_text}" if ocr_text is not text else text
    if remaining_spans := [
        span
        for span in state.terms.find_spans(combined_text)
        if not _is_header_label(combined_text, span)
    ]:
        raise RedactionError(f"a term ({remaining_spans[0].code}) remains in the redacted copy")
    expected_words = Counter(_WORD.findall(state.terms.redact_text(original_text, " ")))
    retained_text = " ".join([ocr_text, *state.dropped_texts])
    missing_words = expected_words.keys() - _WORD.findall(retained_text)
    if (
        sum(expected_words[word] for word in missing_words)
        > _MAX_LOST_WORD_RATIO * expected_words.total()
    ):
        # Word boundaries may differ, for example on a rasterized page.
        from ahocorasick_rs import AhoCorasick

        missing_skeletons = {to_skeleton(word) for word in missing_words} - {""}
        matched_skeletons = set(
            AhoCorasick(missing_skeletons).find_matches_as_strings(
                to_skeleton(retained_text), overlapping=True
            )
        )
        lost_count = sum(
            expected_words[word]
            for word in missing_words
            if to_skeleton(word) not in matched_skeletons
        )
        if lost_count > _MAX_LOST_WORD_RATIO * expected_words.total():
            raise RedactionError("the redacted copy lost text other than the terms")


def _is_header_label(text: str, span: Span) -> bool:
    label = _HEADER_LABEL.match(text, span.start)
    return label is not None and label.end() == span.end


def may_contain_terms(data: bytes, state: RedactionState) -> bool:
    """Return whether `data`, a file with no editor, contains a term or cannot be fully read."""
    text, extraction = _extract_text(data, state.settings)
    if extraction.error_statuses or extraction.needs_ocr:
        return True
    return bool(state.terms.find_spans(text)) or has_terms_in_bytes(data, state)


def has_terms_in_bytes(data: bytes, state: RedactionState) -> bool:
    """Return whether `data` contains a term in UTF-8, Windows-1252 or either order of UTF-16."""
    candidates = (
        (data, "utf-8"),
        (data, "cp1252"),
        *itertools.product((data, data[1:]), ("utf-16-le", "utf-16-be")),
    )
    # In binary data a control character terminates a string; in text it is only a separator.
    texts = (
        re.sub("[\0-\x08\x0e-\x1f]", "|", raw_bytes.decode(encoding, "replace"))
        for raw_bytes, encoding in candidates
    )
    return any(map(state.terms.find_spans, texts))
