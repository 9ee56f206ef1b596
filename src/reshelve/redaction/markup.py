"""Redact HTML and XML by editing their source text."""

import html
import io
import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote, unquote_to_bytes

from reshelve.content import charset_detection
from reshelve.content.readers.markup import INLINE_TAGS
from reshelve.redaction import (
    RedactionError,
    RedactionState,
    charsets,
    escapes,
    inline_files,
    markup_tokens,
)
from reshelve.redaction.markup_tokens import MarkupToken
from reshelve.redaction.offset_map import OPAQUE, Change, MappedText, SourceEditor
from reshelve.redaction.terms import ASCII_MARK

_BLOCK_TAGS = {
    *("p", "div", "br", "hr", "li", "dd", "dt", "td", "th", "tr", "title", "option", "text"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "section", "caption", "cell"),
}
_ENTITY = re.compile(r"""<!ENTITY\s+([\w.:-]+)\s+(?:"([^"]*)"|'([^']*)')""")
_REFERENCE = re.compile(r"&([\w.:-]+);")
#: How many characters at each end of an entity's value are matched with the surrounding text.
_ENTITY_CONTEXT_CHARACTERS = 100
_SRCDOC_ATTRIBUTE = re.compile(r"(?i:srcdoc)\s*=\s*[\"']\Z")
_TEXT_URL = re.compile(r"data:(?![^,]*;base64,)[^,]{0,100},", re.IGNORECASE)


def edit_html(data: bytes, state: RedactionState) -> bytes:
    return charsets.edit_encoded_text(data, detect_markup_encoding(data), edit_html_text, state)


def edit_xml(data: bytes, state: RedactionState) -> bytes:
    return charsets.edit_encoded_text(data, detect_markup_encoding(data), _edit_xml_text, state)


def detect_markup_encoding(data: bytes) -> str:
    return charset_detection.detect_encoding(
        data, charset_detection.find_declared_encoding(io.BytesIO(data))
    )


def edit_html_text(source: str, state: RedactionState, mark: str) -> str:
    changes = _edit_attribute_documents(source, state)
    return _edit_markup(MappedText(source, changes).text, state, mark, is_html=True)


def _edit_xml_text(source: str, state: RedactionState, mark: str) -> str:
    return _edit_markup(source, state, mark, is_html=False)


def _edit_markup(source: str, state: RedactionState, mark: str, is_html: bool) -> str:
    """Replace the terms in the text, attribute values, comments and scripts of `source`."""
    view, file_changes = inline_files.edit_inline_files(source, state)
    tokens = list(markup_tokens.iter_tokens(view.text, is_html))
    _reject_terms_in_names(view.text, tokens, state)
    entity_decoder = _build_entity_decoder(source)
    editor = SourceEditor(source, state)
    # A style sheet decides which tags separate words, so try both the minimal and the maximal set.
    separator_predicates: tuple[Callable[[str], bool], ...] = (
        lambda name: name in _BLOCK_TAGS,
        lambda name: not is_html or name not in ("", *INLINE_TAGS),
    )
    for is_separator in separator_predicates:
        tag_changes = [
            (token.start, token.end, "\n" if is_separator(token.name) else "") for token in tokens
        ]
        text = MappedText(view, tag_changes, is_syntax=True).apply_decoders(entity_decoder)
        editor.collect_matches(
            [
                text.apply_decoders(escapes.decode_entities),
                text.apply_decoders(escapes.decode_lenient_entities),
            ],
            mark,
        )
    content_view = MappedText(view, _iter_syntax_changes(tokens), is_syntax=True).apply_decoders(
        entity_decoder, escapes.decode_entities
    )
    # URLs must still match the ASCII headers of a message's parts.
    editor.collect_matches(escapes.iter_unescaped_views(content_view), ASCII_MARK)
    return editor.apply_edits(file_changes)


def _iter_syntax_changes(tokens: Sequence[MarkupToken]) -> Iterator[Change]:
    """Yield changes that replace all of `tokens` except their content spans by newlines."""
    for offset, end, _, content_spans in tokens:
        for span_start, span_end in content_spans:
            yield offset, span_start, "\n"
            offset = span_end
        yield offset, end, "\n"


def _reject_terms_in_names(
    source: str, tokens: Sequence[MarkupToken], state: RedactionState
) -> None:
    """Raise `RedactionError` if a tag or attribute name contains a multi-word term.

    One word may match a schema name by chance, but not several, as in `<Ann Lee>` or `<AnnLee>`.
    """
    names = {source[start:end] for start, end, _ in _iter_syntax_changes(tokens)}
    names |= {
        source[token.start : token.content_spans[-1][1]]
        for token in tokens
        if token.name and token.content_spans and "=" not in source[token.start : token.end]
    }
    for *_, term in state.terms.find_matches(OPAQUE.join(sorted(names))):
        if len(term.text.split()) > 1:
            raise RedactionError("a tag or attribute name contains a term")


def _build_entity_decoder(source: str) -> Callable[[str], Iterator[Change]]:
    """Return a decoder for the entities that `source` declares.

    Expansion is one level deep and keeps only the ends of long values, to bound the output size.
    """
    texts: dict[str, str] = {}
    for name, double_quoted, single_quoted in _ENTITY.findall(source):
        text = double_quoted or single_quoted
        is_short = len(text) <= 2 * _ENTITY_CONTEXT_CHARACTERS
        texts.setdefault(
            name,
            text
            if is_short
            else text[:_ENTITY_CONTEXT_CHARACTERS] + OPAQUE + text[-_ENTITY_CONTEXT_CHARACTERS:],
        )
    for _, double_quoted, single_quoted in _ENTITY.findall(source):
        if texts.keys() & _REFERENCE.findall(double_quoted or single_quoted):
            raise RedactionError("the document declares entities that reference other entities")

    def decode_references(text: str) -> Iterator[Change]:
        for match in _REFERENCE.finditer(text) if texts else ():
            if match[1] in texts:
                yield *match.span(), texts[match[1]]

    return decode_references


def _edit_attribute_documents(source: str, state: RedactionState) -> Iterator[Change]:
    """Yield the changes that redact `srcdoc` pages and non-base64 `data:` URLs in `source`."""
    if not re.search("srcdoc|data:", source, re.IGNORECASE):
        return
    for token in markup_tokens.iter_tokens(source, is_html=True):
        for start, end in token.content_spans if token.name else ():
            if _SRCDOC_ATTRIBUTE.search(source, token.start, start):
                page = b"<html>" + html.unescape(source[start:end]).encode(errors="replace")
                if (copy := state.redact_nested(page)) is not page:
                    text = html.escape(copy.removeprefix(b"<html>").decode())
                    yield start, end, text.encode("ascii", "xmlcharrefreplace").decode()
            elif url := _TEXT_URL.match(source, start, end):
                data = unquote_to_bytes(html.unescape(source[url.end() : end]))
                if (copy := state.redact_nested(data)) is not data:
                    yield url.end(), end, quote(copy)
