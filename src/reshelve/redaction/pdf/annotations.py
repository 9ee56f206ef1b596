"""Appearance streams that display a form field's value or an annotation's text."""

from collections.abc import Iterator
from typing import Any

from pikepdf import Array, Dictionary, Pdf, Stream, String

from reshelve.redaction.pdf.graph import ObjectKey, get_entry
from reshelve.redaction.terms import TermMatcher

AnnotationAppearance = tuple[Any, Stream]
_MAX_PARENT_DEPTH = 32


def _iter_values(annotation: Any) -> Iterator[Any]:
    """Yield the text of a FreeText `annotation`, or the values of a widget and its parents."""
    if get_entry(annotation, "/Subtype") == "/FreeText":
        yield annotation.get("/Contents")
    elif get_entry(annotation, "/Subtype") == "/Widget":
        for _ in range(_MAX_PARENT_DEPTH):
            yield get_entry(annotation, "/V")
            annotation = get_entry(annotation, "/Parent")


def find_term_appearances(pdf: Pdf, terms: TermMatcher) -> list[AnnotationAppearance]:
    """Return each annotation whose value contains one of `terms`, with its appearance stream."""
    annotation_arrays = (page.obj.get("/Annots") for page in pdf.pages)
    return [
        (annotation, appearance)
        for annotations in annotation_arrays
        if isinstance(annotations, Array)
        for annotation in annotations
        if isinstance(appearance := get_entry(annotation, "/AP", "/N"), Stream)
        and any(
            isinstance(value, String) and terms.find_spans(str(value))
            for value in _iter_values(annotation)
        )
    ]


def remove_stale_appearances(
    pdf: Pdf, appearances: list[AnnotationAppearance], edited_keys: set[ObjectKey]
) -> None:
    """Remove each of `appearances` that is not in `edited_keys`.

    Such an appearance displays the term truncated or one character per cell, so it did not match.
    """
    for annotation, appearance in appearances:
        if appearance.objgen not in edited_keys and "/AP" in annotation:
            del annotation.AP
            if isinstance(form := pdf.Root.get("/AcroForm"), Dictionary):
                form.NeedAppearances = True
