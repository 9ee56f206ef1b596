"""An error-tolerant tokenizer that separates HTML and XML syntax from content."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NAME = r"[^\W\d][\w:.-]*+"
_MARKUP = re.compile(
    r"<!--(?P<comment>.*?)(?:-->|\Z)|<!\[CDATA\[(?P<literal>.*?)(?:\]\]>|\Z)"
    r"""|<\?xml(?:\s+(?:version|encoding|standalone)\s*=\s*["'][\w.-]*["'])+\s*\?>"""
    rf"|<(?:\?|!(?:DOCTYPE|doctype|ENTITY|ATTLIST|ELEMENT)\s+(?:%\s+)?){_NAME}"
    r"""(?P<declaration>(?:[^<>"'\[]++|"[^"]*+"|'[^']*+')*?)(?:\??>|\[)"""
    rf"|</?(?P<name>{_NAME})(?=[\s/>])"
    r"""(?P<attributes>(?:=\s*"[^"]*+"|=\s*'[^']*+'|[^<>=]++|=)*+)>""",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(
    rf"""(?P<name>{_NAME})\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*))|([^\s/]\S*?(?=/?(?:\s|\Z)))"""
)
_STANDARD_NAMESPACE = re.compile(
    r"(?:https?://(?:www\.w3\.org|schemas\.(?:microsoft\.com|openxmlformats\.org)|purl\.org/dc"
    r"|ns\.adobe\.com)/|urn:(?:schemas-microsoft-com|oasis):)[\w/:.#-]*"
)
_CHARSET = re.compile(r"(?:text/html;\s*charset=)?(?:utf|windows|iso)-[\d-]+", re.IGNORECASE)
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


class MarkupToken(NamedTuple):
    """A range of markup. Everything between tokens is text."""

    start: int
    end: int
    #: The lowercase tag name without its prefix. Empty if the token is not a tag.
    name: str
    #: The offsets of its content: attribute values, a comment or a script.
    content_spans: list[tuple[int, int]]


def iter_tokens(source: str, is_html: bool) -> Iterator[MarkupToken]:
    offset = 0
    while match := _MARKUP.search(source, offset):
        start, offset = match.span()
        if match["literal"] is not None:
            yield MarkupToken(start, match.start("literal"), "", [])
            yield MarkupToken(match.end("literal"), offset, "", [])
        elif match["comment"] is not None:
            yield MarkupToken(start, offset, "", [match.span("comment")])
        elif match["declaration"] is not None:
            content_spans = [match.span("declaration")]
            if match[0].startswith("<!"):
                content_spans = [
                    quoted_match.span(quoted_match.lastindex or 0)
                    for quoted_match in _QUOTED.finditer(source, *content_spans[0])
                ]
            yield MarkupToken(start, offset, "", content_spans)
        elif match["name"] is None:
            yield MarkupToken(start, offset, "", [])
        else:
            name = match["name"].lower().rpartition(":")[2]
            yield MarkupToken(
                start, offset, name, list(_iter_value_spans(source, *match.span("attributes")))
            )
            is_start_tag = match[0][1] != "/" and match[0][-2] != "/"
            if is_html and is_start_tag and name in ("script", "style", "title", "textarea", "xmp"):
                end_tag = re.compile(rf"</{name}[\s>]|\Z", re.IGNORECASE).search(source, offset)
                start, offset = offset, end_tag.start() if end_tag else offset
                if name in ("script", "style"):
                    yield MarkupToken(start, offset, "", [(start, offset)])


def _iter_value_spans(source: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of the attribute values in `source[start:end]`.

    A bare word is included, since it may be the rest of an unquoted value.
    """
    for match in _ATTRIBUTE.finditer(source, start, end):
        name, value = match["name"] or "", match[group := match.lastindex or 0]
        if not (
            _CHARSET.fullmatch(value)
            or (name.startswith("xmlns") and _STANDARD_NAMESPACE.fullmatch(value))
        ):
            yield match.span(group)
