"""Redact PDF strings and names, in any encoding or escaping."""

import codecs
import re

from pikepdf import String

from reshelve.redaction import RedactionState, escapes
from reshelve.redaction.terms import MARK, Span, TermMatcher, to_skeleton

_MAY_BE_ESCAPED = re.compile(r"[%+&\\]")
#: A shorter term may be a substring of a PDF keyword, such as Type1.
_MIN_NAME_TERM_LENGTH = 6


def decode_string(data: bytes) -> tuple[str, str]:
    """Return the text of `data` and its encoding. Many applications write undeclared UTF-8."""
    if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)):
        return data.decode("utf-16", "replace"), "utf-16"
    try:
        return data.decode(), "utf-8"
    except UnicodeDecodeError:
        return str(String(data)), "pdfdoc"


def redact_string(text: str, state: RedactionState, mark: str = MARK) -> str:
    """Replace the terms in `text` by `mark`, including escaped ones, as in a URL or a script."""
    if not _MAY_BE_ESCAPED.search(text):
        return state.redact_text(text, mark)
    if (new_text := escapes.redact_escaped_text(text, state, mark)) != text:
        state.dropped_texts.append(text)
    return new_text


def redact_pdf_name(name: str, terms: TermMatcher) -> str:
    """Redact `name`, which may be a PDF keyword, only if it has a term that is not a plain word."""
    spans = {
        Span(start, end, term.code)
        for start, end, term in terms.find_matches(name)
        if len(to_skeleton(term.text)) >= _MIN_NAME_TERM_LENGTH
        and not (term.text.isascii() and term.text.isalpha())
    }
    return terms.redact_text(name, "x") if spans else name
