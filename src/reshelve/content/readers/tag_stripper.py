"""Extraction of text from HTML or XML with regular expressions instead of a parser."""

import html
import re

_TAG = re.compile(
    r"<!\[CDATA\[(.*?)(?:\]\]>|\Z)|<!--(.*?)(?:-->|\Z)"
    r"""|<([/?]?[^\W\d](?:[^<>"']++|"[^<"]*+"|'[^<']*+')*+)>""",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""\s(?!xmlns|xsi:)([\w:.-]++)\s*=\s*(?:"([^"]*)"|'([^']*)')""")
#: A numeric value is ambiguous by itself, so it is prefixed with its attribute or tag name.
_NUMERIC_VALUE = re.compile(r"\s*[^\s\d<>]{0,9} ?\d(?:[^\d<>\n]{0,12}\d){3}")
LEADING_WHITESPACE = re.compile(r"\n\s+")


def strip_tags(text: str, attributes: bool = False) -> str:
    """Return `text` without tags, keeping attribute values if `attributes` is true."""

    def replace_tag(match: re.Match[str]) -> str:
        cdata, comment, tag = match.groups()
        if tag is None:
            return cdata.replace("&", "&amp;") if cdata else f"\n{comment or ''}\n"
        if not attributes or tag.startswith(("?xml", "/")):
            return "\n"
        values = (
            f"{name}: {value}" if _NUMERIC_VALUE.match(value) else value
            for name, *quoted_values in _ATTRIBUTE.findall(tag)
            for value in filter(None, quoted_values)
        )
        needs_label = not tag.endswith("/") and _NUMERIC_VALUE.match(text, match.end())
        label = f"{tag.split()[0]}: " if needs_label else ""
        return "".join(f"\n{line}" for line in [*filter(None, [" ".join(values)]), label])

    return html.unescape(LEADING_WHITESPACE.sub("\n", _TAG.sub(replace_tag, text)))
