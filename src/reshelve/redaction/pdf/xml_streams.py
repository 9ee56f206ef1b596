"""Redact XMP, XFA and rich text in a PDF. They are edited as text, since XFA is in fragments."""

import base64
import html
import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf.strings import redact_pdf_name, redact_string
from reshelve.redaction.terms import ASCII_MARK, Span, replace_spans

_MARKUP = re.compile(
    r"""(<!--.*?-->|<!\[CDATA\[.*?\]\]>|<(?:[^<>"']|"[^"]*"|'[^']*')*>)""", re.DOTALL
)
_ATTRIBUTE = re.compile(r"""([^\s=<]+)(\s*=\s*)(["'])(.*?)\3""", re.DOTALL)
_NAME = re.compile(r"[\w.:-]+")
_BASE64_FILE = re.compile(r"(?:[A-Za-z0-9+/]{40,}\s*){2,}[A-Za-z0-9+/=]*|[A-Za-z0-9+/]{200,}=*")


def redact_xml(text: str, state: RedactionState, redact_file: Callable[[bytes], bytes]) -> str:
    """Return the XML `text` redacted. `redact_file` maps each base64 file to its replacement."""
    parts = _MARKUP.split(text)
    old_texts = [html.unescape(part) for part in parts[::2]]
    new_texts = [_edit_base64_file(part, redact_file) for part in old_texts]
    text_indexes = [
        index for index, part in enumerate(old_texts) if not _BASE64_FILE.fullmatch(part.strip())
    ]
    for index in text_indexes:
        new_texts[index] = redact_string(new_texts[index], state, ASCII_MARK)
    # Formatting tags may split a term, between or within its words.
    for separator in ("", " "):
        starts = [0, *accumulate(len(new_texts[index]) + len(separator) for index in text_indexes)]
        for start, end, code in state.find_and_count(
            separator.join(new_texts[index] for index in text_indexes)
        )[::-1]:
            for position in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                span = Span(max(start - starts[position], 0), end - starts[position], code)
                mark = ASCII_MARK if start >= starts[position] else ""
                new_texts[text_indexes[position]] = replace_spans(
                    new_texts[text_indexes[position]], [span], mark
                )
    parts[::2] = [
        raw_text if new_text == old_text else html.escape(new_text, quote=False)
        for raw_text, old_text, new_text in zip(parts[::2], old_texts, new_texts, strict=True)
    ]
    parts[1::2] = [_redact_tag(part, state, redact_file) for part in parts[1::2]]
    return "".join(parts)


def _edit_base64_file(text: str, redact_file: Callable[[bytes], bytes]) -> str:
    if not _BASE64_FILE.fullmatch(text.strip()):
        return text
    data = base64.b64decode("".join(text.split()) + "==")
    return text if (copy := redact_file(data)) is data else base64.b64encode(copy).decode()


def _redact_name(name: str, state: RedactionState) -> str:
    prefix, colon, local_name = name.rpartition(":")
    # Custom property names are user-defined.
    new_name = (
        state.terms.redact_text(local_name, "x")
        if prefix == "pdfx"
        else redact_pdf_name(local_name, state.terms)
    )
    return prefix + colon + new_name


def _redact_tag(tag: str, state: RedactionState, redact_file: Callable[[bytes], bytes]) -> str:
    def redact_attribute(match: re.Match[str]) -> str:
        name, equals, quote, raw_text = match.groups()
        if name.startswith("xmlns") or tag.startswith(("<?xml", "<?xpacket")):
            return match[0]
        new_value = redact_string(
            _edit_base64_file(value := html.unescape(raw_text), redact_file), state, ASCII_MARK
        )
        name = _redact_name(name, state)
        return (
            f"{name}{equals}{quote}{raw_text if new_value == value else html.escape(new_value)}"
            f"{quote}"
        )

    if tag.startswith("<!"):
        prefix_length = 9 if tag.startswith("<![CDATA[") else 2
        return tag[:prefix_length] + redact_string(tag[prefix_length:], state, ASCII_MARK)
    name, *rest = re.split(r"(\s)", tag, maxsplit=1)
    name = _NAME.sub(lambda match: _redact_name(match[0], state), name)
    return name + _ATTRIBUTE.sub(redact_attribute, "".join(rest))
