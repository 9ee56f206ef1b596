"""The zip package of XML parts used by both Office Open XML and OpenDocument."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from lxml import etree

from reshelve.content import ExtractionError
from reshelve.content.containers import zip as zips
from reshelve.content.containers.streams import open_chunk_stream
from reshelve.content.metafile_records import is_metafile
from reshelve.content.readers import ExtractionState, image_filter, markup, metafiles, ocr

#: lxml's element, whose stubs make every attribute a union with bytes.
Element = Any

#: A larger part is parsed as a stream, which is slower.
MAX_TREE_BYTES = 4 << 20
MAX_IMAGE_BYTES = 256 << 20
_SAFE_PARSER_OPTIONS: dict[str, Any] = {
    "resolve_entities": False,
    "no_network": True,
    "huge_tree": True,
}
_IMAGE_NAME = re.compile(r"(?i)\.(?:png|jpe?g|gif|tiff?|bmp|webp|wdp|[ew]mf)$")
_PARSER = etree.XMLParser(collect_ids=False, **_SAFE_PARSER_OPTIONS)


class EntityDeclarationError(Exception):
    """The XML declares entities, which no office application does."""


def parse_xml(source: bytes) -> Element:
    return _reject_entities(etree.fromstring(source, _PARSER))


def get_local_name(element: Element) -> str:
    return str(element.tag.rpartition("}")[2])


def get_attribute(element: Element, name: str) -> str:
    """Return attribute `name` in any namespace, since strict and transitional OOXML differ."""
    if element is not None:
        for key, value in element.items():
            if key == name or (key.endswith(name) and key[-len(name) - 1] == "}"):
                return str(value)
    return ""


def parse_integer(text: str, default: int = 0) -> int:
    return int(text) if text.isdecimal() and len(text) < 12 else default


def build_wildcard_tags(names: Iterable[str]) -> list[str]:
    return [f"{{*}}{name}" for name in names]


class Package:
    def __init__(self, state: ExtractionState) -> None:
        self.state = state
        self.parts: dict[str, zips.Entry] = {}
        # For a truncated file, the parts before the truncation are still listed.
        with state.capture_errors():
            for part in zips.iter_zip_entries(state.file):
                if not part.is_directory:
                    name = part.name.decode(errors="replace").replace("\\", "/").lstrip("/")
                    self.parts[name] = part
        limits = state.settings.limits
        max_bytes = max(limits.allowance, limits.expansion * state.get_size())
        if sum(part.size for part in self.parts.values()) > max_bytes:
            raise ExtractionError(
                "too_large",
                f"the package exceeds the expansion limit ({limits.expansion} times its size)",
            )

    def open_part(self, name: str) -> IO[bytes]:
        return open_chunk_stream(zips.iter_entry_chunks(self.state.file, self.parts[name]))

    def read_part_bytes(self, name: str) -> bytes:
        return b"".join(zips.iter_entry_chunks(self.state.file, self.parts[name]))

    def parse_part(self, name: str) -> Element:
        return parse_xml(self.read_part_bytes(name))

    def iter_events(
        self, name: str, tags: list[str], discard_tags: set[str]
    ) -> Iterator[tuple[str, Element]]:
        """Yield start and end events for `tags`; `discard_tags` may be cleared after their end."""
        if self.parts[name].size <= MAX_TREE_BYTES:
            return etree.iterwalk(self.parse_part(name), events=("start", "end"), tag=tags)  # type: ignore[attr-defined,no-any-return,unused-ignore]
        return self._stream_events(name, tags, discard_tags)

    def iter_elements(self, name: str, discard_tag: str, *other_tags: str) -> Iterator[Element]:
        """Yield the complete elements with the given tags, which must not nest in each other."""
        tags = build_wildcard_tags([discard_tag, *other_tags])
        if self.parts[name].size <= MAX_TREE_BYTES:
            return self.parse_part(name).iter(tags)  # type: ignore[no-any-return]
        return (
            element
            for event, element in self._stream_events(name, tags, {discard_tag})
            if event == "end"
        )

    def _stream_events(
        self, name: str, tags: list[str], discard_tags: set[str]
    ) -> Iterator[tuple[str, Element]]:
        with self.open_part(name) as file:
            depth, is_checked = 0, False
            for event, element in etree.iterparse(
                file, ("start", "end"), tag=tags, **_SAFE_PARSER_OPTIONS
            ):
                is_checked = is_checked or _reject_entities(element) is not None
                yield event, element
                if get_local_name(element) in discard_tags:
                    depth += 1 if event == "start" else -1
                    if event == "end" and not depth:
                        element.clear()
                        while element.getprevious() is not None:
                            del element.getparent()[0]

    def read_images(self) -> None:
        for name in self.parts:
            if _IMAGE_NAME.search(name) and "thumbnail" not in name.lower():
                self.read_image(name)

    def read_image(self, name: str) -> None:
        state = self.state
        state.write_label(name.rpartition("/")[2])
        head = next(zips.iter_entry_chunks(state.file, self.parts[name]), b"")
        if self.parts[name].size > MAX_IMAGE_BYTES:
            state.has_unread_images = True
        elif is_metafile(head[:64]):
            metafiles.write_metafile_text(state, self.read_part_bytes(name))
        elif head[:64].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
            with self.open_part(name) as file:
                markup.read_markup(state, file, attributes=False)
        elif state.settings.ocr:
            ocr.read_embedded_image(state, self.read_part_bytes(name))
        else:
            state.has_unread_images |= image_filter.may_contain_text(
                image_filter.read_image_size(head)
            )


def _reject_entities(element: Element) -> Element:
    """Return `element`, or raise if its DTD declares entities: libxml2 expands them in
    attributes.
    """
    dtd = element.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise EntityDeclarationError
    return element
