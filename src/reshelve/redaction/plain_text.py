"""Redact plain text, including CSV and JSON."""

import csv
import re
from itertools import islice

from reshelve.content.charset_detection import detect_encoding
from reshelve.redaction import RedactionState, charsets, escapes, inline_files
from reshelve.redaction.offset_map import SourceEditor

_JSON = re.compile(
    r'\ufeff?\s*(?:\[\s*)*(?:\{\s*"(?:[^"\\\n]|\\.)*+"\s*:|\[\s*(?:"|[-\d.]+\s*[,\]]))'
)
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?<![^\s:,\[])(-?\d[\d.eE+-]*+)(?=\s*[,\]}])')
_JSON_DELIMITERS = re.compile(r'((?<!\\)"(?:\s*[,:]\s*")?)')
_DOUBLED_QUOTE = re.compile('(?<=")"+')
#: Line prefixes of quotations and comments, and tags.
_DECORATION = re.compile(r"^[ \t]*(?:[>#*|;]|//)[>#/ \t]*|</?[a-zA-Z][^<>@]{0,200}>", re.MULTILINE)
_LINE = re.compile(r"[^\r\n]+[\r\n]*")


def edit_plain_text(data: bytes, state: RedactionState) -> bytes:
    return charsets.edit_encoded_text(data, detect_encoding(data), edit_text, state)


def edit_text(text: str, state: RedactionState, mark: str) -> str:
    if is_json := bool(_JSON.match(text)):
        text = _JSON_TOKEN.sub(lambda token: _quote_matching_number(token, state), text)
    view, file_changes = inline_files.edit_inline_files(text, state)
    if is_json:
        view = view.apply_decoders(escapes.protect_backslash_escapes)
    editor = SourceEditor(
        text, state, _JSON_DELIMITERS if is_json else _detect_cell_delimiters(text)
    )
    editor.collect_matches(escapes.iter_unescaped_views(view), mark)
    editor.collect_matches(
        escapes.iter_unescaped_views(view.strip_syntax(_DOUBLED_QUOTE).strip_syntax(_DECORATION)),
        mark,
    )
    return editor.apply_edits(file_changes)


def _quote_matching_number(token: re.Match[str], state: RedactionState) -> str:
    """Quote `token` if it is a JSON number that contains a term, since a mark is not a number."""
    return f'"{token[0]}"' if token[1] and state.terms.find_spans(token[0]) else token[0]


def _detect_cell_delimiters(text: str) -> re.Pattern[str] | None:
    """Return a pattern for the quotes and delimiters of `text`, or None if it is not tabular."""
    lines = [line[0][:10_000] for line in islice(_LINE.finditer(text), 10)]
    delimiters = ""
    for delimiter in ",;|\t":
        rows = list(csv.reader(lines, delimiter=delimiter))
        if sum(len(row) > 1 for row in rows) > max(len(rows) / 2, 1):
            delimiters += delimiter
    return re.compile(f'(["{delimiters}]+)') if delimiters else None
