"""HTML and XML."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple
from urllib.parse import unquote_to_bytes

from reshelve.content.charset_detection import find_declared_encoding, iter_decoded_chunks
from reshelve.content.readers import ExtractionState, html_tables
from reshelve.content.readers.inline_files import InlineFileScanner, read_file, read_inline_image
from reshelve.content.readers.tag_stripper import LEADING_WHITESPACE, strip_tags

#: A larger page is read without building a DOM tree.
MAX_TREE_BYTES = 16 << 20
#: A tag that is not closed within this many characters is treated as text.
MAX_TAG_CHARS = 1 << 22
INLINE_TAGS = [
    *("a", "abbr", "b", "bdi", "bdo", "big", "cite", "code", "em", "font", "i", "kbd", "mark"),
    *("nobr", "s", "samp", "small", "span", "strike", "strong", "sub", "sup", "tt", "u", "wbr"),
]
META_NAMES = {"author", "description", "keywords"}

#: String literals in a script that may be an email address or a number. Other code is ignored.
_DATA_IN_CODE = re.compile(r"""["']([\w.+-]+@[\w-]+\.[\w.-]+|[+(]?\d[\d ()-]{7,30}\d)["']""")
_CODE = r"(?P<code>(?i:script|style)|w:WordDocument|x:ExcelWorkbook)\b(?:[^<]++|<(?!/(?P=code)))*+"
#: Content that an HTML parser treats as a comment or tag, but that may be authored text.
_HIDDEN_CONTENT = re.compile(
    rf"<(?:{_CODE}|!--(?P<comment>(?:[^-]++|-(?!->))*+)"
    r"|(?P<literal>!\[CDATA\[(?:[^\]]++|\](?!\]>))*+)"
    r"|(?P<address>[\w.+:-]++@[\w.-]++|https?://[^\s<>]++)>)"
)
_CONDITION = re.compile(rf"<{_CODE}|(?:^|<!)\[(?:if [^\]]*|endif)\]>?|<!$")


def read_markup(state: ExtractionState, file: IO[bytes], attributes: bool) -> None:
    """Write the text of `file`, with attribute values if `attributes` is true.

    Uses no parser, so syntax errors lose no text and entities are never expanded.
    """
    remainder, scanner = "", InlineFileScanner(state)
    for chunk in iter_decoded_chunks(file, find_declared_encoding(file)):
        text = remainder + chunk
        split_index = text.rfind("<")
        if split_index < 0 or len(text) - split_index > MAX_TAG_CHARS:
            split_index = text.rfind(" ") + 1 or len(text)
        state.write_text(strip_tags(text[:split_index], attributes))
        scanner.feed(chunk)
        remainder = text[split_index:]
    state.write_line(strip_tags(remainder, attributes))
    scanner.feed("", is_last=True)


def read_html(state: ExtractionState) -> None:
    if state.get_size() > MAX_TREE_BYTES:
        read_markup(state, state.file, attributes=True)
    else:
        page = parse_html(state, decode_html(state.file))
        state.result.title, state.result.author = page.title, page.author
        state.write_line(page.text)
        state.write_label(page.labels)


def decode_html(file: IO[bytes]) -> str:
    return "".join(iter_decoded_chunks(file, find_declared_encoding(file)))


class Page(NamedTuple):
    text: str
    #: Link targets, comments and other text that is not rendered.
    labels: str
    title: str | None
    author: str | None


def parse_html(state: ExtractionState, page: str) -> Page:
    from selectolax.lexbor import LexborHTMLParser

    # These may be self-closing in XHTML; an HTML parser would treat the rest of the page as their
    # content.
    page = re.sub(r"<(?:script|style|title|textarea|iframe)\b[^<>]*/>", "", page)
    tree = LexborHTMLParser(re.sub(r"<(/?)template\b", r"<\1div", page))
    labels = list(_iter_hidden_text(page))
    author = None
    for node in tree.css("a[href], area, [alt], [title], input, meta[name], img, iframe, frame"):
        attributes = node.attributes
        labels += [attributes.get(key) or "" for key in ("alt", "title", "value")]
        if frame_source := attributes.get("srcdoc"):
            labels.append(strip_tags(frame_source))
        target = attributes.get("href") or attributes.get("src") or ""
        if target.startswith("data:"):
            _read_data_url(state, target)
        elif not target.startswith(("#", "javascript:")):
            labels.append(target)
        if node.tag == "meta" and (name := (attributes.get("name") or "").lower()) in META_NAMES:
            labels.append(attributes.get("content") or "")
            author = attributes.get("content") if name == "author" else author
    InlineFileScanner(state).feed(page, is_last=True)
    labels += [node.text() for node in tree.css("script[type*=json]")]
    for node in tree.css("script:not([type*=json])"):
        labels += _DATA_IN_CODE.findall(node.text())
    title = tree.css_first("title")
    name = title.text().strip() if title else ""
    tree.strip_tags(["script", "style"])
    tree.unwrap_tags(INLINE_TAGS)
    tree.merge_text_nodes()
    html_tables.replace_tables_with_text(state, tree)
    text = LEADING_WHITESPACE.sub("\n", tree.root.text(separator="\n")) if tree.root else ""
    return Page(
        html_tables.restore_tabs(text), "\n".join(filter(None, labels)), name or None, author
    )


def _iter_hidden_text(page: str) -> Iterator[str]:
    for match in _HIDDEN_CONTENT.finditer(page):
        if match["comment"]:
            yield strip_tags(_CONDITION.sub("", match["comment"])).strip()
        elif not match["code"]:
            yield match["address"] or (match["literal"] or "").removeprefix("![CDATA[")


def _read_data_url(state: ExtractionState, url: str) -> None:
    url_header, _, text = url.partition(",")
    # `InlineFileScanner` handles base64 URLs anywhere in the page.
    if not url_header.lower().endswith(";base64"):
        (read_inline_image if url_header.startswith("data:image/") else read_file)(
            state, unquote_to_bytes(text)
        )
