"""Masking of personal data in the file names and messages that a run prints."""

from collections.abc import Sequence

from reshelve.errors import DocumentError
from reshelve.history.run_records import RunRecord


def mask_pii(record: RunRecord, texts: Sequence[str]) -> list[str]:
    """Return `texts` with the PII and redaction terms configured in `record` replaced by dots."""
    for options in record.masks if texts else ():
        if "terms" in options:
            texts = _mask_terms(options["terms"], texts)
        else:
            from reshelve.pii.scanner import Scanner

            texts = Scanner(**options).mask_texts(texts)
    return list(texts)


def _mask_terms(terms_path: str, texts: Sequence[str]) -> list[str]:
    from reshelve.redaction import term_lists

    try:
        return [term_lists.load_matcher(terms_path).redact_text(text, "•••") for text in texts]
    except DocumentError:
        # The term list was deleted with the stored text, so any word could be a term.
        return ["•••"] * len(texts)
