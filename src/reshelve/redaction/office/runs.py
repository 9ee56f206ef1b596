"""Redact body text, in which a term may span runs, lines, paragraphs and tracked changes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from lxml import etree

from reshelve.content.readers.office_package import (
    Element,
    build_wildcard_tags,
    get_attribute,
    get_local_name,
)
from reshelve.redaction import RedactionState
from reshelve.redaction.office import base64_values, schema_names
from reshelve.redaction.office.package import remove_element
from reshelve.redaction.office.text_segments import ChunkSequence, TextChunk, mark_deletions

#: The character that each of these elements represents between two runs.
BREAK_CHARACTERS = {
    **dict.fromkeys(("br", "cr", "line-break"), "\r"),
    "tab": "\t",
    "ptab": "\t",
    "s": " ",
    "noBreakHyphen": "-",
    "softHyphen": "\xad",
}
RUN_TAGS = {"t", "delText"}
INSERTED, DELETED, MOVED = 1, 2, 4
TRACKED_CHANGE_FLAGS = {"ins": INSERTED, "moveTo": INSERTED, "del": DELETED, "moveFrom": MOVED}
#: These elements interrupt the line that contains them.
_BLOCK_TAGS = {"p", "rt", "rPh"}
#: Adjacent entries of a string table are not adjacent cells.
_STRING_TAGS = {"si", "is"}
_TAGS = build_wildcard_tags(
    {*BREAK_CHARACTERS, *RUN_TAGS, *TRACKED_CHANGE_FLAGS, *_BLOCK_TAGS, *_STRING_TAGS, "v"}
)
_ODF_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_TYPED_VALUE = re.compile(r"-?\d[-\d.:+TZE]*$|(?:true|false)$")
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


@dataclass
class _PartText:
    """The text of a part in order: each item with its paragraph depth and tracked change flags."""

    items: list[tuple[TextChunk | str, int, int]] = field(default_factory=list)
    chunks: dict[tuple[Element, str], TextChunk] = field(default_factory=dict)

    def add_chunk(self, element: Element, slot: str, depth: int = 1, changes: int = 0) -> None:
        """Append the text of `element` in `slot`, which is "text" or "tail"."""
        if text := getattr(element, slot):
            self.items.append(
                (self.chunks.setdefault((element, slot), TextChunk(text)), depth, changes)
            )

    def _iter_variants(self) -> Iterator[ChunkSequence]:
        """Yield the text with and without nested paragraphs, before and after tracked changes."""
        seen_variants = set()
        states = {(depth, changes) for _, depth, changes in self.items}
        for max_depth in sorted({max(depth, 1) for depth, _ in states}):
            for excluded_flags in (DELETED | MOVED, INSERTED, DELETED, 0):
                visible_states = frozenset(
                    entry
                    for entry in states
                    if entry[0] <= max_depth and not entry[1] & excluded_flags
                )
                if visible_states not in seen_variants:
                    seen_variants.add(visible_states)
                    yield [
                        item
                        for item, depth, changes in self.items
                        if (depth, changes) in visible_states
                    ]
        if any(changes & DELETED for _, changes in states):
            yield [item if changes & DELETED else " " for item, _, changes in self.items]

    def redact_chunks(self, state: RedactionState) -> list[Element]:
        """Redact the chunks in place, and return the elements whose text changed."""
        mark_deletions(self._iter_variants(), state)
        changed_elements = []
        for (element, slot), chunk in self.chunks.items():
            if chunk.deletions:
                setattr(element, slot, chunk.apply_deletions())
                changed_elements.append(element if slot == "text" else element.getparent())
        return changed_elements


@lru_cache(1 << 12)
def get_text_role(tag: str) -> str:
    """Return "run", "paragraph" (OpenDocument), "span" (inside a paragraph) or "" for `tag`."""
    name = tag.rpartition("}")[2]
    if not schema_names.is_standard_name(tag):
        return ""
    if tag.startswith(_ODF_TEXT) or (name == "p" and "documentfoundation" in tag):
        if name in ("p", "h"):
            return "paragraph"
        return "" if name in ("note", "note-citation", "ruby-text", "list", "number") else "span"
    return "run" if name in RUN_TAGS else "span" if name == "content-control" else ""


def is_body_text(element: Element) -> bool:
    """Return whether the direct text of `element` is body text, which this module edits."""
    while (text_role := get_text_role(element.tag)) == "span" and element.getparent() is not None:
        element = element.getparent()
    return text_role in ("run", "paragraph")


def edit_ooxml_text(root: Element, state: RedactionState) -> list[Element]:
    """Redact the body text under `root`, and return the elements that changed."""
    text, depth, changes = _PartText(), 0, [0]
    # Cell values are skipped here, since they depend on the cell's type and format.
    has_series = "chart" in root.tag
    for event, element in etree.iterwalk(root, events=("start", "end"), tag=_TAGS):
        name, is_start = get_local_name(element), event == "start"
        if name in TRACKED_CHANGE_FLAGS:
            changes = (
                [*changes, changes[-1] | TRACKED_CHANGE_FLAGS[name]] if is_start else changes[:-1]
            )
        elif name in _BLOCK_TAGS:
            depth += is_start
            text.items.append(("\n", depth + (name == "rPh"), changes[-1]))
            depth -= not is_start
        elif name in _STRING_TAGS:
            depth += 1 if is_start else -1
            text.items.append(("|", 0, 0))
        elif not is_start:
            continue
        elif name in RUN_TAGS:
            text.add_chunk(element, "text", depth, changes[-1] | DELETED * (name == "delText"))
        elif name == "v" and has_series:
            text.add_chunk(element, "text")
            text.items.append(("\n", 0, 0))
        elif name in BREAK_CHARACTERS and (name != "tab" or not element.keys()):
            text.items.append((BREAK_CHARACTERS[name], depth, changes[-1]))
    changed_elements = text.redact_chunks(state)
    for element in changed_elements:
        clean_up_run(element, state)
    return changed_elements


def clean_up_run(run: Element, state: RedactionState) -> None:
    """After editing `run`, remove the markup that is now invalid or would restore the term."""
    if run.text and run.text != run.text.strip() and "drawing" not in run.tag:
        run.set(_XML_SPACE, "preserve")
    for ancestor in list(run.iterancestors()):
        name = get_local_name(ancestor)
        if name in ("numCache", "numLit"):
            remove_element(run.getparent())
        elif name == "sdt":
            for binding in ancestor.findall("{*}sdtPr/{*}dataBinding"):
                remove_element(binding)
        elif name in ("ruby", *_STRING_TAGS):
            # Phonetic runs contain the pronunciation of the term.
            for phonetic_run in ancestor.findall("{*}rPh") + ancestor.findall("{*}rt/{*}r"):
                state.dropped_texts.append("".join(phonetic_run.itertext()))
                remove_element(phonetic_run)


def edit_odf_text(root: Element, state: RedactionState) -> list[Element]:
    """Redact the body text under `root`, and return the elements that changed."""
    text, open_insertions = _PartText(), set()
    regions = {get_attribute(region, "id"): region for region in root.iter("{*}changed-region")}

    def visit_element(element: Element, depth: int, changes: int, is_spliced: bool = False) -> None:
        name, text_role = get_local_name(element), get_text_role(element.tag)
        region = regions.get(get_attribute(element, "change-id")) if "change" in name else None
        if region is not None and name == "change" and not changes & DELETED:
            # Deleted text is stored separately from its paragraph.
            for index, paragraph in enumerate(region.iterfind("{*}deletion/{*}p")):
                text.items.append(("\n" if index else "", depth, DELETED))
                visit_element(paragraph, depth, DELETED, is_spliced=True)
        elif region is not None and name == "change-end":
            open_insertions.discard(region)
        elif region is not None and region.find("{*}insertion") is not None:
            open_insertions.add(region)
        elif text_role == "span" and name in BREAK_CHARACTERS:
            text.items.append((BREAK_CHARACTERS[name], depth, changes | bool(open_insertions)))
        is_block = text_role == "paragraph" and not is_spliced
        depth += is_block
        separators = [("\n", depth, changes)] if is_block else []
        text.items += separators
        is_text = text_role == "paragraph" or (text_role == "span" and is_body_text(element))
        if is_text:
            text.add_chunk(element, "text", depth, changes | bool(open_insertions))
        for child in element:
            if isinstance(child.tag, str):
                visit_element(child, depth, changes)
            if is_text:
                text.add_chunk(child, "tail", depth, changes | bool(open_insertions))
        text.items += separators

    visit_element(root, 0, 0)
    return text.redact_chunks(state)


def edit_generic_xml(root: Element, state: RedactionState) -> None:
    """Redact custom XML, properties or VML, where any element may contain part of a term."""
    text = _PartText()
    for event, element in etree.iterwalk(root, events=("start", "end"), tag="{*}*"):
        if get_local_name(element) not in ("font", "span", "b", "i", "u", "em", "strong"):
            text.items.append(("\n", 0, 0))
        slot = "text" if event == "start" else "tail"
        value = getattr(element, slot) or ""
        value_kind = schema_names.classify_text(element.tag, value, "", {})
        is_typed = bool(_TYPED_VALUE.match(value)) and schema_names.is_standard_name(element.tag)
        is_prose = (
            value_kind is schema_names.ValueKind.TEXT
            and not is_typed
            and not base64_values.decode_payload(value)
        )
        if slot == "tail" or is_prose:
            text.add_chunk(element, slot)
        else:
            text.items.append(("|", 0, 0))
    text.redact_chunks(state)
