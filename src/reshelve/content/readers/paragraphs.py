"""Paragraph text of any Office Open XML part: document, slide, drawing, chart or comment."""

import re
from collections.abc import Callable

from reshelve.content.readers.office_package import (
    Element,
    Package,
    build_wildcard_tags,
    get_attribute,
    get_local_name,
    parse_integer,
)
from reshelve.content.readers.tables import TableWriter

BREAKS = {"br": "\n", "cr": "\n", "tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}
BREAKS["softHyphen"] = "\xad"
#: Their text is written after the paragraph, since it would split the surrounding words.
DEFERRED_TAGS = {"delText", "instrText", "delInstrText"}
VALUE_TAGS = {"v", "text", "author", "lpwstr"}
#: Maps a tag to its attributes that contain text.
LABEL_ATTRIBUTES = {
    **dict.fromkeys(("docPr", "cNvPr"), ("title", "descr")),
    **dict.fromkeys(("comment", "ins", "del", "cmAuthor"), ("author", "name", "initials")),
    **dict.fromkeys(("hyperlink", "hlinkClick"), ("tooltip",)),
    **dict.fromkeys(("listEntry", "default", "docVar"), ("val",)),
    "listItem": ("displayText",),
    "fldSimple": ("instr",),
    "textpath": ("string",),
    "shape": ("alt",),
    "person": ("displayName", "userId"),
    "author": ("name", "userId"),
}
NOTE_TAGS = {"footnoteReference", "endnoteReference"}
TABLE_TAGS = {"tbl", "tr", "tc", "gridSpan", "gridBefore"}
_TAGS = build_wildcard_tags(
    {
        "p",
        "t",
        "sp",
        "ph",
        "Fallback",
        "numPr",
        *BREAKS,
        *DEFERRED_TAGS,
        *VALUE_TAGS,
        *LABEL_ATTRIBUTES,
        *NOTE_TAGS,
        *TABLE_TAGS,
    }
)
_TAGS_WITH_STYLE = [*_TAGS, "{*}pStyle"]
#: On a layout or master, other placeholders only contain prompts such as "Click to add text".
VISIBLE_PLACEHOLDERS = {"ftr", "hdr"}
_ANY_TEXT = re.compile(rb""":t[\s>]|<t[\s>]|descr=["'][^"']|title=["'][^"']""")


def has_only_prompts(template: bytes) -> bool:
    """Return whether `template` has only placeholder prompts. Most do, and need no parsing."""
    shapes = template.split(b"</p:sp>")
    for shape in shapes:
        prefix, placeholder, suffix = shape.rpartition(b"<p:ph")
        is_prompt = placeholder and b"ftr" not in suffix[:99] and b"hdr" not in suffix[:99]
        if _ANY_TEXT.search(prefix if is_prompt else shape):
            return False
    return len(shapes) > 1


def read_paragraphs(
    package: Package,
    name: str,
    write: Callable[[str], object],
    format_number: Callable[[Element], str] | None = None,
    is_template: bool = False,
) -> None:
    """Pass the text of part `name` to `write`.

    `format_number` returns a list item's number, given the paragraph's properties.
    """
    with TableWriter(package.state, write) as tables:
        _read_events(package, name, tables, format_number, is_template)


def _read_events(
    package: Package,
    name: str,
    tables: TableWriter,
    format_number: Callable[[Element], str] | None,
    is_template: bool,
) -> None:
    line: list[str] = []
    deferred_text: list[str] = []
    labels: dict[str, None] = {}
    local_name_cache: dict[str, str] = {}
    skipped_until = numbered_properties = None
    for event, element in package.iter_events(
        name, _TAGS_WITH_STYLE if format_number else _TAGS, {"p"}
    ):
        tag = element.tag
        local_name = local_name_cache.get(tag) or local_name_cache.setdefault(
            tag, get_local_name(element)
        )
        if skipped_until is not None:
            if element is skipped_until and event == "end":
                skipped_until = None
        elif event == "start":
            if local_name == "p" and line:
                line.append("\n")
            elif local_name == "tbl":
                _end_paragraph(tables, line, deferred_text)
                tables.start_table()
            elif local_name == "Fallback" and _is_duplicate_fallback(element):
                skipped_until = element
            elif (
                local_name == "ph"
                and is_template
                and element.get("type") not in VISIBLE_PLACEHOLDERS
            ):
                skipped_until = next(element.iterancestors("{*}sp"), None)
        elif local_name == "t":
            line.append(element.text or "")
        elif local_name == "p":
            _end_paragraph(tables, line, deferred_text)
        elif local_name in TABLE_TAGS:
            _end_table_element(tables, local_name, element)
        elif local_name in BREAKS:
            # A tab with attributes only defines a tab stop.
            if local_name != "tab" or not element.keys():
                line.append(BREAKS[local_name])
        elif local_name in DEFERRED_TAGS:
            deferred_text.append(element.text or "")
        elif local_name in ("numPr", "pStyle"):
            properties = element.getparent()
            if (
                format_number
                and properties is not numbered_properties
                and get_local_name(properties.getparent()) == "p"
            ):
                numbered_properties = properties
                line.append(format_number(properties))
        elif local_name in NOTE_TAGS:
            line.append(f"[{get_attribute(element, 'id')}]")
        else:
            if local_name in VALUE_TAGS:
                line.append(f"{element.text or ''}\n")
            if local_name in ("ins", "del") and deferred_text:
                deferred_text.append("" if _is_change_continued(element) else " ")
            for key in LABEL_ATTRIBUTES.get(local_name, ()):
                labels[get_attribute(element, key)] = None
    _end_paragraph(tables, line, deferred_text)
    tables.write_text("\n")
    package.state.write_label("\n".join(filter(None, labels)))


def _end_paragraph(tables: TableWriter, line: list[str], deferred_text: list[str]) -> None:
    if line:
        tables.write_text("".join(line) + "\n")
        line.clear()
    if deferred_text:
        tables.write_after_table("".join(deferred_text) + "\n")
        deferred_text.clear()


def _end_table_element(tables: TableWriter, local_name: str, element: Element) -> None:
    if local_name == "tc":
        tables.end_cell()
    elif local_name == "tr":
        tables.end_row()
    elif local_name == "tbl":
        tables.end_table()
    # A tracked change stores the previous span one level deeper; ignore that one.
    elif element.getparent().getparent().tag.endswith(("}tc", "}tr")):
        column_count = parse_integer(get_attribute(element, "val"))
        (tables.set_column_span if local_name == "gridSpan" else tables.skip_columns)(column_count)


def _is_duplicate_fallback(fallback: Element) -> bool:
    choice = fallback.getprevious()
    return choice is not None and next(choice.iter("{*}t"), None) is not None


def _is_change_continued(change: Element) -> bool:
    next_element = change.getnext()
    return next_element is not None and next_element.tag == change.tag
