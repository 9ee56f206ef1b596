"""Redact all of an XML part except body text: names, attributes, other text and comments."""

import re
from xml.sax.saxutils import escape

from lxml import etree

from reshelve.content.readers.office_package import Element, get_local_name
from reshelve.redaction.office import base64_values, escapes, schema_names, syntax
from reshelve.redaction.office.package import Package, get_top_level_nodes, serialize_xml
from reshelve.redaction.office.placeholders import DATE_PATTERN, PlaceholderGenerator
from reshelve.redaction.office.runs import is_body_text
from reshelve.redaction.office.schema_names import ValueKind
from reshelve.redaction.office.text_segments import TextChunk, interleave_separator, mark_deletions

#: If this matches, a search of the XML source may miss a term that appears after unescaping.
_ESCAPE_INDICATORS = re.compile(r"""&|\\|''|""[^ />]|formatCode|'[#@\[\]]|:formula=""")


class ValueEditor:
    def __init__(self, package: Package) -> None:
        self.package, self.state = package, package.state
        self.placeholders = PlaceholderGenerator(package)

    def contains_term(self, text: str) -> bool:
        return bool(escapes.find_escaped_spans(self.state.terms, text))

    def edit_value(self, value_kind: ValueKind, value: str) -> str:
        """Return `value` with its terms replaced, in a form that is valid for `value_kind`."""
        if value_kind in (ValueKind.TEXT, ValueKind.NAME):
            if DATE_PATTERN.fullmatch(value):
                return (
                    self.placeholders.replace_date(value)
                    if self.state.find_and_count(value)
                    else value
                )
            if (new_text := base64_values.edit_base64_value(value, self.state)) != value:
                return new_text
            if (data := base64_values.decode_payload(value)) and base64_values.is_raster_image(
                data
            ):
                return value
        segments = list(syntax.iter_segments(value_kind, value))
        chunks = {
            index: TextChunk(segment.text)
            for index, segment in enumerate(segments)
            if segment.kind is ValueKind.TEXT
        }
        sequences = [interleave_separator(chunks.values(), " ")]
        mark_deletions(
            [*sequences, list(chunks.values())] if len(chunks) > 1 else sequences, self.state
        )
        for index, segment in reversed(list(enumerate(segments))):
            new_text = (
                chunks[index].apply_deletions()
                if index in chunks
                else self._replace_segment(segment)
            )
            if new_text != segment.text:
                value = value[: segment.start] + segment.escape(new_text) + value[segment.end :]
        return value

    def _replace_segment(self, segment: syntax.Segment) -> str:
        """Return the text of `segment`, or a placeholder of its kind if it must be replaced."""
        spans = escapes.find_escaped_spans(self.state.terms, segment.text)
        self.state.counts.update(span.code for span in spans)
        if segment.kind is ValueKind.NAME and (spans or self.placeholders.forced_names):
            return self.placeholders.replace_name(segment.text)
        if not spans:
            return segment.text
        if segment.kind is ValueKind.LINK:
            return self.placeholders.replace_link(segment.text)
        return (
            self.placeholders.replace_number(segment.text)
            if segment.kind is ValueKind.NUMBER
            else ""
        )

    def edit_tree(self, root: Element) -> None:
        """Redact every node in the document of `root`, unless its source cannot contain a term."""
        source = serialize_xml(root)
        if not (
            self.placeholders.forced_names
            or _ESCAPE_INDICATORS.search(source)
            or ("<f" in source and '"' in "".join(root.itertext("{*}f")))
            or base64_values.SOURCE_PATTERN.search(source)
            or self.contains_term(source)
        ):
            return
        for top_node in get_top_level_nodes(root):
            for node in top_node.iter():
                if isinstance(node.tag, str):
                    self._edit_element(node)
                else:
                    self._edit_non_element(node)
                if node.tail and not node.tail.isspace() and not is_body_text(node.getparent()):
                    node.tail = self.edit_value(ValueKind.TEXT, node.tail)

    def _edit_non_element(self, node: Element) -> None:
        """Redact `node`, a comment or a processing instruction."""
        if self.contains_term(node.text or ""):
            node.text = self.edit_value(ValueKind.TEXT, node.text)
        if node.tag is etree.PI and not node.target.startswith("mso-"):
            node.target = self.edit_value(ValueKind.NAME, node.target)

    def _edit_element(self, element: Element) -> None:
        tag, attributes = element.tag, element.attrib
        for key, value in element.items():
            value_kind = schema_names.classify_attribute(tag, key, value, attributes)
            if value_kind and (new_value := self.edit_value(value_kind, value)) != value:
                attributes[key] = new_value
            if not schema_names.is_standard_name(key if key[0] == "{" else tag):
                attributes[self._edit_qualified_name(key)] = attributes.pop(key)
        if (text := element.text) and not text.isspace() and not is_body_text(element):
            parent = element.getparent()
            parent_context = ("", {}) if parent is None else (parent.tag, parent.attrib)
            value_kind = schema_names.classify_text(tag, text, *parent_context)
            if value_kind and (new_value := self.edit_value(value_kind, text)) != text:
                element.text = new_value
                if "docPropsVTypes" in tag and get_local_name(element) != "lpstr":
                    element.tag = tag.replace(f"}}{get_local_name(element)}", "}lpwstr")
        if not schema_names.is_standard_name(tag):
            element.tag = self._edit_qualified_name(tag)

    def _edit_qualified_name(self, name: str) -> str:
        namespace, brace, local_name = name.rpartition("}")
        return namespace + brace + self.edit_value(ValueKind.NAME, local_name)

    def edit_namespaces(self, name: str) -> None:
        """Redact the namespaces of the part `name` as bytes, since lxml cannot edit them."""
        source = self.package.read_source(name)
        declarations = dict.fromkeys(
            re.findall(rb"""xmlns(?::([^\s=]+))?\s*=\s*["']([^"']*)""", source)
        )
        edited_source = source
        for prefix, uri in declarations:
            if schema_names.is_standard_name(text := uri.decode(errors="replace")):
                continue
            if (new_text := self.edit_value(ValueKind.NAMES, text)) != text:
                pattern = rb"(?<=[\"'])%b(?=[\"'])" % re.escape(uri)
                edited_source = re.sub(
                    pattern, escape(new_text).replace("\\", "/").encode(), edited_source
                )
            if (
                new_text := self.edit_value(ValueKind.NAME, text := prefix.decode(errors="replace"))
            ) != text:
                pattern = rb"(?<=[<\s/\"])%b(?=[:\s\"])|(?<=xmlns:)%b\b" % (
                    (re.escape(prefix),) * 2
                )
                edited_source = re.sub(pattern, new_text.encode(), edited_source)
        if edited_source != source:
            self.package.parts[name] = edited_source

    def rename_parts(self) -> dict[str, str]:
        """Redact the part names like their references. Return new names keyed by old name."""
        names = {name: self.edit_value(ValueKind.PATH, name) for name in self.package.parts}
        self.package.parts = {
            new_name: self.package.parts[old_name] for old_name, new_name in names.items()
        }
        return names
