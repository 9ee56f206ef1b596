"""Match terms through `%20`, `+`, Excel's `_x0020_` and OpenDocument's `_20_` escapes."""

import re
from bisect import bisect_left, bisect_right
from urllib.parse import unquote

from reshelve.redaction.terms import Span, TermMatcher

_ESCAPE = re.compile(
    r"%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}|%[0-9A-Fa-f]{2}"
    r"|_x[0-9A-Fa-f]{4}_|_[0-9a-f]{2}(?:[0-9a-f]{2})?_|\+"
)
#: A redirect URL contains another URL, which is escaped one more time.
_MAX_ESCAPE_DEPTH = 3


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == "+":
        return " "
    if escape[0] == "%":
        characters = unquote(escape)
        return characters[0] if "\ufffd" not in characters else chr(int(escape[1:3], 16))
    code = int(escape.strip("_x"), 16)
    return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)


def unescape_text(text: str) -> str:
    """Return `text` with all escapes except `+` decoded."""
    return _ESCAPE.sub(lambda match: "+" if match[0] == "+" else _decode_escape(match), text)


def find_escaped_spans(terms: TermMatcher, text: str, depth: int = 0) -> list[Span]:
    """Return the spans of literal and escaped `terms` in `text`. No span splits an escape."""
    spans = terms.find_spans(text)
    if depth == _MAX_ESCAPE_DEPTH or (unescaped_text := _ESCAPE.sub(_decode_escape, text)) == text:
        return spans
    escaped_spans = find_escaped_spans(terms, unescaped_text, depth + 1)
    if not spans and not escaped_spans:
        return spans
    starts: list[int] = []
    offset = 0
    for escape in _ESCAPE.finditer(text):
        starts += range(offset, escape.start() + 1)
        offset = escape.end()
    starts += range(offset, len(text) + 1)
    literal_spans = [
        Span(bisect_right(starts, start) - 1, bisect_left(starts, end), code)
        for start, end, code in spans
    ]
    merged_spans: list[Span] = []
    for start, end, code in sorted(literal_spans + escaped_spans):
        if merged_spans and starts[start] < merged_spans[-1].end:
            merged_spans[-1] = merged_spans[-1]._replace(end=max(starts[end], merged_spans[-1].end))
        else:
            merged_spans.append(Span(starts[start], starts[end], code))
    return merged_spans
