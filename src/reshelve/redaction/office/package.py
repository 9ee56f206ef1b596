"""An office package: a zip of parts, stored in memory during editing."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from lxml import etree

from reshelve.content import ExtractionError, type_detection
from reshelve.content.containers import LimitTracker
from reshelve.content.containers import zip as zips
from reshelve.content.readers.office_package import Element, EntityDeclarationError, parse_xml
from reshelve.redaction import RedactionError, RedactionState, verification
from reshelve.redaction.zip_slack import has_slack

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_UNCOMPRESSED_PARTS = re.compile(r"^mimetype$|\.(png|jpe?g|gif|docx|xlsx|pptx)$")


class Package:
    def __init__(self, data: bytes, state: RedactionState) -> None:
        self.state, self._data = state, data
        self.parts: dict[str, bytes] = {}
        settings = state.settings
        limit_tracker = LimitTracker(settings.limits, len(data))
        try:
            for name, _, content in limit_tracker.iter_members(
                io.BytesIO(data), type_detection.ZIP, settings, 0
            ):
                if isinstance(content, ExtractionError):
                    raise content
                self.parts[name.lstrip("/")] = content.read()
        except ExtractionError as error:
            raise RedactionError(f"the package cannot be unpacked: {error}") from None
        self._original_parts = dict(self.parts)

    def read_source(self, name: str) -> bytes:
        return repair_vml(name, self.parts[name])

    def parse_part(self, name: str) -> Element:
        try:
            return parse_xml(self.read_source(name))
        except EntityDeclarationError:
            raise RedactionError(
                "a package part declares XML entities, which are not allowed"
            ) from None

    @contextmanager
    def edit_part(self, name: str) -> Iterator[Element]:
        """Yield the root of the part `name`, and serialize it on exit only if it changed."""
        root = self.parse_part(name)
        original_xml = serialize_xml(root)
        yield root
        if (
            edited_xml := serialize_xml(root)
        ) != original_xml or root.getroottree().docinfo.doctype:
            self.parts[name] = (_DECLARATION + edited_xml).encode()

    def to_zip(self) -> bytes:
        """Return the zip bytes: the original ones if unchanged and free of hidden data."""
        if self.parts == self._original_parts and self._has_no_hidden_data():
            return self._data
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
            for name in sorted(self.parts, key=lambda name: name != "mimetype"):
                entry = zipfile.ZipInfo(name)
                entry.create_system = 0
                method = (
                    zipfile.ZIP_STORED if _UNCOMPRESSED_PARTS.search(name) else zipfile.ZIP_DEFLATED
                )
                archive.writestr(entry, self.parts[name], method)
        return copy.getvalue()

    def _has_no_hidden_data(self) -> bool:
        """Return whether the zip has no duplicate entry, slack or term in a directory name."""
        entries = list(zips.iter_zip_entries(io.BytesIO(self._data)))
        directories = [entry.name for entry in entries if entry.is_directory]
        return (
            len(entries) == len(self.parts) + len(directories)
            and not verification.has_terms_in_bytes(b"\0\0".join(directories), self.state)
            and not has_slack(self._data, entries, 0, self.state)
        )


def is_xml(name: str, data: bytes) -> bool:
    has_xml_extension = name.lower().endswith((".xml", ".rels", ".vml", ".rdf", ".psmdcp"))
    return bool(data.strip()) and (has_xml_extension or data.startswith(b"<?xml"))


def repair_vml(name: str, data: bytes) -> bytes:
    """Return `data` as well-formed XML. Office writes HTML in VML, which XML parsers reject."""
    if not name.lower().endswith(".vml"):
        return data
    data = re.sub(rb"<br\s*>(?!\s*</br>)", b"<br/>", data)
    return re.sub(rb"<!\[(?:if [ \w!&|()]*|endif)\]>", b"", data)


def get_top_level_nodes(root: Element) -> list[Element]:
    """Return `root` and its sibling comments and processing instructions, in document order."""
    return [*reversed(list(root.itersiblings(preceding=True))), root, *root.itersiblings()]


def serialize_xml(root: Element) -> str:
    return "".join(etree.tostring(node, encoding="unicode") for node in get_top_level_nodes(root))


def remove_element(element: Element) -> None:
    """Remove `element` from its parent, preserving its tail text."""
    parent, previous_sibling = element.getparent(), element.getprevious()
    if parent is None:
        return
    if element.tail and previous_sibling is None:
        parent.text = (parent.text or "") + element.tail
    elif element.tail:
        previous_sibling.tail = (previous_sibling.tail or "") + element.tail
    parent.remove(element)


def qualify_name(element: Element, name: str) -> str:
    """Return the tag `name` in the namespace of `element`."""
    return "".join([*element.tag.rpartition("}")[:2], name])
