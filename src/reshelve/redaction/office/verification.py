"""Search the parts of a redacted copy for terms, with a parser that the editors do not use."""

import io
import zipfile
from xml.parsers import expat

from reshelve.redaction import RedactionError, RedactionState
from reshelve.redaction.office import base64_values, escapes, runs, schema_names, syntax
from reshelve.redaction.office.package import is_xml, repair_vml
from reshelve.redaction.office.schema_names import ValueKind

_PARAGRAPHS = {"p", "h", "si", "is", "rt", "rPh"}


def verify_package(copy: bytes, binary_parts: set[str], state: RedactionState) -> bytes:
    """Return `copy`, or raise `RedactionError` if a part name or an XML part contains a term.

    The content of `binary_parts` is skipped, since they were redacted as separate files.
    """
    with zipfile.ZipFile(io.BytesIO(copy)) as archive:
        for entry in archive.infolist():
            name = entry.filename.replace("\\", "/").lstrip("/")
            part = _PartScanner()
            part.values.add((ValueKind.PATH, name))
            if name not in binary_parts and is_xml(name, data := archive.read(entry)):
                part.parse_xml(repair_vml(name, data))
            if remaining_spans := escapes.find_escaped_spans(
                state.terms, "\n|\n".join(part.collect_texts(state))
            ):
                raise RedactionError(
                    f"a term ({remaining_spans[0].code}) remains in a part of the redacted copy"
                )
    return copy


def _to_clark_notation(name: str) -> str:
    return "{" + name if "}" in name else name


class _PartScanner:
    def __init__(self) -> None:
        self.values: set[tuple[ValueKind, str]] = set()
        self._plain_texts: set[str] = set()
        #: For each open element: its tag, its attributes, and whether its text is body text.
        self._element_stack: list[tuple[str, dict[str, str], bool]] = [("", {}, False)]
        #: For each open paragraph: its text before and after the tracked changes.
        self._paragraph_stack: list[tuple[list[str], list[str]]] = [([], [])]
        self._changes: list[str] = []
        self._pending_text: list[str] = []

    def parse_xml(self, data: bytes) -> None:
        parser = expat.ParserCreate(namespace_separator="}")
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = (
            self._start_element,
            self._end_element,
        )
        parser.CharacterDataHandler = self._pending_text.append
        parser.CommentHandler = self._add_plain_texts
        parser.ProcessingInstructionHandler = self._handle_instruction
        parser.StartNamespaceDeclHandler = self._handle_namespace
        parser.StartDoctypeDeclHandler = self._add_plain_texts
        parser.Parse(data, True)
        self._end_paragraph()

    def collect_texts(self, state: RedactionState) -> list[str]:
        """Return all texts to search. Raise `RedactionError` if base64 data may contain a term."""
        texts = sorted(self._plain_texts)
        for value_kind, value in self.values:
            if value_kind in (ValueKind.TEXT, ValueKind.NAME) and (
                data := base64_values.decode_payload(value)
            ):
                if base64_values.is_raster_image(data):
                    continue
                if base64_values.may_contain_terms(data, state):
                    raise RedactionError("encoded data in the redacted copy may contain a term")
            segments = list(syntax.iter_segments(value_kind, value))
            texts += [segment.text for segment in segments if segment.kind is not ValueKind.TEXT]
            texts.append(
                " ".join(segment.text for segment in segments if segment.kind is ValueKind.TEXT)
            )
        return texts

    def _add_plain_texts(self, *texts: object) -> None:
        self._plain_texts.update(text for text in texts if isinstance(text, str))

    def _handle_instruction(self, target: str, text: str) -> None:
        self._add_plain_texts("" if target.startswith("mso-") else target, text)

    def _handle_namespace(self, prefix: str | None, uri: str | None) -> None:
        if uri and not schema_names.is_standard_name(uri):
            self.values.add((ValueKind.NAMES, f"{prefix or ''}={uri}"))

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        self._flush_text()
        tag, name = _to_clark_notation(tag), tag.rpartition("}")[2]
        is_standard = schema_names.is_standard_name(tag)
        if not is_standard:
            self._add_plain_texts(name)
        for key, value in attributes.items():
            key = _to_clark_notation(key)
            if value_kind := schema_names.classify_attribute(tag, key, value, attributes):
                self.values.add((value_kind, value))
            if not (schema_names.is_standard_name(key) if key[0] == "{" else is_standard):
                self._add_plain_texts(key.rpartition("}")[2])
        text_role = runs.get_text_role(tag)
        is_body = self._element_stack[-1][2] if text_role == "span" else bool(text_role)
        self._element_stack.append((tag, attributes, is_body))
        if name in _PARAGRAPHS:
            self._paragraph_stack.append(([], []))
        elif name in runs.TRACKED_CHANGE_FLAGS:
            self._changes.append(name)
        elif name in runs.BREAK_CHARACTERS:
            self._append_body_text(runs.BREAK_CHARACTERS[name])

    def _end_element(self, tag: str) -> None:
        self._flush_text()
        self._element_stack.pop()
        if (name := tag.rpartition("}")[2]) in _PARAGRAPHS:
            self._end_paragraph()
        elif name in runs.TRACKED_CHANGE_FLAGS:
            self._changes.pop()

    def _end_paragraph(self) -> None:
        self._add_plain_texts(*map("".join, self._paragraph_stack.pop()))

    def _append_body_text(self, text: str) -> None:
        original_texts, revised_texts = self._paragraph_stack[-1]
        if {"ins", "moveTo"}.isdisjoint(self._changes):
            original_texts.append(text)
        if {"del", "moveFrom"}.isdisjoint(self._changes):
            revised_texts.append(text)
        elif len(self._changes) > 1:
            self._add_plain_texts(text)

    def _flush_text(self) -> None:
        if not self._pending_text:
            return
        text = "".join(self._pending_text)
        self._pending_text.clear()
        tag, _, is_body = self._element_stack[-1]
        if is_body:
            self._append_body_text(text)
        elif not text.isspace() and (
            value_kind := schema_names.classify_text(tag, text, *self._element_stack[-2][:2])
        ):
            self.values.add((value_kind, text))
