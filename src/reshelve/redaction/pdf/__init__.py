"""Redact PDF: pikepdf edits the content, pdfminer supplies font tables, PDFium verifies."""

import io

import pikepdf

from reshelve.redaction import RedactionError, RedactionState
from reshelve.redaction.pdf import annotations, graph, non_page_objects, object_removal
from reshelve.redaction.pdf.pages import CanvasRedactor


def edit_pdf(data: bytes, state: RedactionState) -> bytes:
    """Return `data` redacted and rewritten, since old revisions and slack may contain terms."""
    try:
        pdf = pikepdf.open(io.BytesIO(data))
    except pikepdf.PasswordError:
        raise RedactionError("the PDF is password-protected") from None
    with pdf:
        object_removal.remove_uneditable_objects(pdf, state)
        appearances = annotations.find_term_appearances(pdf, state.terms)
        redactor = CanvasRedactor(pdf, state, {appearance.objgen for _, appearance in appearances})
        redactor.redact_drawn_content(graph.list_streams(pdf))
        annotations.remove_stale_appearances(pdf, appearances, redactor.edited_keys)
        non_page_objects.redact_non_page_objects(pdf, state)
        # The old identifier may be a hash of the old contents.
        if "/ID" in pdf.trailer:
            del pdf.trailer.ID
        copy = io.BytesIO()
        pdf.save(copy, encryption=False, deterministic_id=True, fix_metadata_version=False)
    return copy.getvalue()
