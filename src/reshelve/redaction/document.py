"""Redact one document: run the editor for its format, then verify the copy."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

from reshelve.content import ExtractionOptions, type_detection
from reshelve.errors import DocumentError
from reshelve.redaction import RedactionError, RedactionState, verification
from reshelve.redaction.terms import TermMatcher

Editor = Callable[[bytes, RedactionState], bytes]

# Each value is `module.function` in this package, imported on first use.
_EDITORS = {
    type_detection.PDF: "pdf.edit_pdf",
    **dict.fromkeys(
        (type_detection.DOCX, type_detection.XLSX, type_detection.PPTX), "office.edit_ooxml"
    ),
    type_detection.TEXT: "plain_text.edit_plain_text",
    type_detection.HTML: "markup.edit_html",
    **dict.fromkeys((type_detection.XML, type_detection.SVG), "markup.edit_xml"),
    **dict.fromkeys((type_detection.EML, type_detection.MHTML), "mail.edit_message"),
    type_detection.ZIP: "zips.edit_zip",
    **dict.fromkeys(type_detection.RASTER, "images.edit_image"),
}


def _load_editor(media_type: str) -> Editor | None:
    """Import and return the editor for `media_type`, or None if there is none."""
    name = (
        "office.edit_odf"
        if media_type.startswith(type_detection.ODF_PREFIX)
        else _EDITORS.get(media_type)
    )
    if name is None:
        return None
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)  # type: ignore[no-any-return]


def redact_document(
    data: bytes,
    terms: TermMatcher,
    settings: ExtractionOptions,
    *,
    allow_clean_unsupported: bool = False,
) -> tuple[bytes, RedactionState]:
    """Return the redacted copy of `data` and the redaction state, or raise `RedactionError`.

    With `allow_clean_unsupported`, a document whose format has no editor is returned unchanged
    if it contains no term.
    """
    state = RedactionState(terms, settings, bytes)
    if not data:
        return data, state
    media_type = type_detection.detect_media_type(io.BytesIO(data))
    if (editor := _load_editor(media_type)) is None:
        if allow_clean_unsupported and not verification.may_contain_terms(data, state):
            return data, state
        raise RedactionError(
            f"the format ({media_type}) cannot be redacted; convert the document to PDF"
        )
    original_text = verification.extract_original_text(data, settings)
    copy = _run_editor(editor, data, state, 0)
    verification.verify_copy(original_text, copy, state)
    return copy, state


def _run_editor(editor: Editor, data: bytes, state: RedactionState, depth: int) -> bytes:
    """Run `editor` on `data` at nesting `depth`; wrap unexpected errors in `RedactionError`."""
    try:
        return editor(data, replace(state, redact_nested=partial(_redact_nested, state, depth + 1)))
    except DocumentError, MemoryError:
        raise
    except Exception as error:
        # A parser's own message may quote the document.
        raise RedactionError(
            f"the document could not be edited ({type(error).__name__})"
        ) from error


def _redact_nested(state: RedactionState, depth: int, data: bytes) -> bytes:
    """Redact the embedded file `data`. Return the same object if it is unchanged."""
    if depth > state.settings.limits.depth:
        raise RedactionError("embedded file nesting exceeds the depth limit")
    if not data:
        return data
    media_type = type_detection.detect_media_type(io.BytesIO(data))
    if (editor := _load_editor(media_type)) is not None:
        copy = _run_editor(editor, data, state, depth)
        return data if copy == data else copy
    if verification.may_contain_terms(data, state):
        raise RedactionError(
            f"an embedded file may contain a term, and its format ({media_type}) has no editor"
        )
    return data
