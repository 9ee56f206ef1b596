"""Remove terms from documents in their native formats, and verify the result.

This package runs in worker processes. An editor is a function `(data, state) -> bytes`.
Editors must be deterministic: equal bytes, terms and settings give equal output.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from reshelve.content import ExtractionOptions
from reshelve.errors import DocumentError, ErrorCode
from reshelve.redaction.terms import MARK, Span, TermMatcher, replace_spans

#: Changing this invalidates all redacted copies. Increment it when an editor's output changes.
VERSION = 4


class RedactionError(DocumentError):
    """The document cannot be redacted. The message gives the reason and quotes no content."""

    code = ErrorCode.UNREDACTABLE


@dataclass
class RedactionState:
    """The redaction state of one top-level document, shared by its embedded files."""

    terms: TermMatcher
    #: `ocr` is None only where Tesseract is not installed.
    settings: ExtractionOptions
    #: Redacts and verifies an embedded file, or raises `RedactionError`. Returns the same object if
    #: the file needs no change.
    redact_nested: Callable[[bytes], bytes]
    #: The number of redacted matches per term code.
    counts: Counter[str] = field(default_factory=Counter)
    #: Counts of other modifications, such as `pages rasterised`.
    notes: Counter[str] = field(default_factory=Counter)
    #: Text removed intentionally along with terms, such as the rest of a URL that contained one.
    dropped_texts: list[str] = field(default_factory=list)

    def find_and_count(self, text: str) -> list[Span]:
        """Return the term spans in `text`, and add them to `counts`."""
        spans = self.terms.find_spans(text)
        self.counts.update(span.code for span in spans)
        return spans

    def redact_text(self, text: str, mark: str = MARK) -> str:
        """Return `text` with each term replaced by `mark`, and add the matches to `counts`."""
        return replace_spans(text, self.find_and_count(text), mark)
