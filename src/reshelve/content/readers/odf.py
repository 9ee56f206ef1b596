"""OpenDocument text, spreadsheets, presentations and drawings."""

import base64
import re
from collections.abc import Iterable

from lxml import etree

from reshelve.content import ExtractionError
from reshelve.content.dates import parse_iso_date
from reshelve.content.readers import PASSWORD_REASON, ExtractionState, inline_files
from reshelve.content.readers.number_formats import MIN_IDENTIFIER_VALUE, format_general
from reshelve.content.readers.office_package import (
    Element,
    Package,
    build_wildcard_tags,
    get_attribute,
    get_local_name,
    parse_integer,
    parse_xml,
)
from reshelve.content.readers.tables import TableWriter

MANIFEST = "META-INF/manifest.xml"
DOCUMENT_TYPES = ("text", "spreadsheet", "presentation", "graphics")
WHITESPACE_TAGS = {"s": " ", "tab": "\t", "line-break": "\n"}
#: These are anchored inside a paragraph, even inside a word, and have paragraphs of their own.
ANCHORED_TAGS = {"note", "annotation", "frame", "custom-shape", "g", "ruby-text", "binary-data"}
BLOCK_TAGS = {
    "p",
    "h",
    "title",
    "desc",
    "creator",
    "note-citation",
    "ruby-text",
    "mi",
    "mn",
    "mtext",
}
FORM_FIELD_TAGS = (
    "text",
    "textarea",
    "formatted-text",
    "combobox",
    "option",
    "item",
    "button",
    "checkbox",
)
LABEL_ATTRIBUTES = {
    **dict.fromkeys((*FORM_FIELD_TAGS, "radio", "fixed-text", "date"), ("label", "current-value")),
    **dict.fromkeys(("user-field-decl", "hidden-text"), ("string-value",)),
    "a": ("href",),
}
PROPERTY_TAGS = {"title", "subject", "description", "keyword", "initial-creator", "creator"}
CELL_TAGS = {"table-cell", "covered-table-cell"}
_DIGIT = re.compile(r"\d")
_TAGS = build_wildcard_tags(
    {"table", "table-row", "binary-data", *CELL_TAGS, *BLOCK_TAGS, *LABEL_ATTRIBUTES}
)


def read_odf(state: ExtractionState) -> None:
    package = Package(state)
    manifest = package.read_part_bytes(MANIFEST) if MANIFEST in package.parts else b""
    if b"encryption-data" in manifest:
        raise ExtractionError("encrypted", PASSWORD_REASON)
    _read_part(package, "content.xml")
    member_directories = _find_document_directories(package) if b"/content.xml" in manifest else ()
    for name, part in package.parts.items():
        directory, _, base_name = name.rpartition("/")
        if name == "content.xml" or name.startswith(member_directories) or not part.size:
            continue
        with state.capture_errors():
            if name == "meta.xml":
                _read_properties(state, package.parse_part(name))
            elif base_name in ("content.xml", "styles.xml"):
                _read_part(package, name)
            elif directory.lower().endswith(("pictures", "media")):
                package.read_image(name)
            elif directory == "Versions" or (
                directory.startswith("Basic/") and "script-l" not in base_name
            ):
                state.extract_embedded(name, package.read_part_bytes(name))
    if (
        member_directories
        or b"oleobject" in manifest
        or any(name.startswith("Obj") for name in package.parts)
    ):
        state.extract_members()


def _find_document_directories(package: Package) -> tuple[str, ...]:
    """Return the directories that contain embedded documents, excluding charts and formulas."""
    return tuple(
        path
        for entry in package.parse_part(MANIFEST).iter("{*}file-entry")
        if re.fullmatch("[^/]+/", path := get_attribute(entry, "full-path"))
        and get_attribute(entry, "media-type").rpartition(".")[2] in DOCUMENT_TYPES
    )


def read_flat(state: ExtractionState) -> None:
    """Read a flat OpenDocument file, which has all parts in one XML document."""
    root = parse_xml(state.read_bytes())
    _read_events(state, etree.iterwalk(root, events=("start", "end"), tag=_TAGS))
    if (meta := root.find("{*}meta")) is not None:
        _read_properties(state, meta)


def _read_part(package: Package, name: str) -> None:
    _read_events(package.state, package.iter_events(name, _TAGS, {"p", "h", "table-row"}))


def _read_events(state: ExtractionState, events: Iterable[tuple[str, Element]]) -> None:
    with TableWriter(state, state.write_hyphenated_text) as tables:
        for event, element in events:
            tag = get_local_name(element)
            if event == "start":
                if tag == "table":
                    state.write_metadata(get_attribute(element, "name"))
                    tables.start_table()
                for key in LABEL_ATTRIBUTES.get(tag, ()):
                    if not key.endswith("value"):
                        state.write_label(get_attribute(element, key))
                    elif value := get_attribute(element, key):
                        tables.write_after_table(value + "\n")
            elif tag in BLOCK_TAGS:
                # A title or creator inside a paragraph is a field, which has been read with it.
                if tag not in ("title", "creator") or ":text:" not in element.tag:
                    (tables.write_text if _is_in_cell(element) else tables.write_after_table)(
                        _get_text(element) + "\n"
                    )
            elif tag in CELL_TAGS:
                tables.write_text(_get_hidden_value(element))
                tables.end_cell(
                    parse_integer(get_attribute(element, "number-columns-repeated")) or 1
                )
            elif tag == "table-row":
                tables.end_row(parse_integer(get_attribute(element, "number-rows-repeated")))
            elif tag == "table":
                tables.end_table()
            elif tag == "binary-data":
                is_image = "image" in get_local_name(element.getparent())
                with state.capture_errors():
                    data = base64.b64decode(element.text or "")
                    (inline_files.read_inline_image if is_image else inline_files.read_file)(
                        state, data
                    )


def _is_in_cell(block: Element) -> bool:
    """Return whether `block` is cell content, not part of a comment or shape anchored in a cell."""
    while (block := block.getparent()) is not None:
        if (tag := get_local_name(block)) not in ("list", "list-item", "list-header", "section"):
            return tag in CELL_TAGS
    return False


def _get_text(element: Element) -> str:
    fragments = [element.text or ""]
    for child in element:
        if isinstance(child.tag, str):
            tag = get_local_name(child)
            if tag not in ANCHORED_TAGS and tag not in ("p", "h"):
                fragments.append(WHITESPACE_TAGS.get(tag) or _get_text(child))
        fragments.append(child.tail or "")
    return "".join(fragments)


def _get_hidden_value(cell: Element) -> str:
    for key, value in cell.items():
        if key.endswith("value") and not key.endswith("boolean-value"):
            return _get_value_if_hidden(cell, key, value) if len(cell) else str(value)
    return ""


def _get_value_if_hidden(cell: Element, key: str, value: str) -> str:
    """Return `value` if the format of `cell` masks or truncates it, else an empty string."""
    if (
        len(value) > 4
        and not key.endswith("-value")
        and abs(number := float(value)) >= MIN_IDENTIFIER_VALUE
    ):
        value = value if value.isdecimal() else format_general(number)
    elif not key.endswith("string-value"):
        is_displayed = len(value) < 2 or _DIGIT.search(
            cell[-1].text or "".join(cell[-1].itertext())
        )
        return "" if is_displayed else value
    return "" if value in "".join(cell.itertext()) else value


def _read_properties(state: ExtractionState, root: Element) -> None:
    elements = list(root.iter("{*}*"))
    properties = {get_local_name(element): element.text for element in elements}
    result = state.result
    result.title = properties.get("title")
    result.author = properties.get("initial-creator") or properties.get("creator")
    result.created = parse_iso_date(properties.get("creation-date"))
    result.modified = parse_iso_date(properties.get("date"))
    result.pages = (
        parse_integer(get_attribute(root.find(".//{*}document-statistic"), "page-count")) or None
    )
    texts = (
        element.text
        for element in elements
        if get_local_name(element) in PROPERTY_TAGS or get_local_name(element) == "user-defined"
    )
    state.write_metadata("\n".join(filter(None, texts)))
