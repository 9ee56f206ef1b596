"""Redact all undrawn content: every string, and every stream that is not known to be safe."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Pdf, Stream, String

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf import content_stream, graph, xml_streams
from reshelve.redaction.pdf.labels import IdentifierRenamer
from reshelve.redaction.pdf.strings import decode_string, redact_string
from reshelve.redaction.terms import ASCII_MARK, MARK


def _parse_keys(text: str) -> frozenset[str]:
    return frozenset(f"/{key}" for key in text.split())


#: Dictionaries with user-defined keys, and entries whose values are user-defined names.
_USER_KEYED_DICTIONARIES = _parse_keys("Dests Info RoleMap ClassMap Schema CI")
_APPEARANCE_STATE_KEYS = _parse_keys("N D R")
_USER_NAMED_ENTRIES = _parse_keys("Dest D AS V DV C Separation")
_STANDARD_KEYS = _parse_keys(
    "Off Type S D F Title Author Subject Keywords Creator Producer CreationDate ModDate Trapped"
)
#: Strings that reference an object by its identifier.
_REFERENCE_KEYS = _parse_keys("Dest D ID Headers Fields")
#: Strings that usually duplicate another string or drawn text, and so are not counted.
_DUPLICATE_TEXT_KEYS = _parse_keys("UF RC RV ActualText")
#: Strings that must stay ASCII, or are displayed in a font that may lack the block character.
_ASCII_KEYS = _parse_keys("URI JS V DV Opt Contents CA")
_FONT_KEYS = _parse_keys("CIDSystemInfo Encoding Differences CharProcs CharSet Panose")
_COLOR_SPACES = ("/Indexed", "/I", "/ICCBased")
#: Streams that contain no text, such as fonts, color profiles and functions.
_NON_TEXT_STREAMS = _parse_keys(
    "FontFile FontFile2 FontFile3 CIDToGIDMap CIDSet Encoding UseCMap"
) | _parse_keys("JBIG2Globals DestOutputProfile")
_NON_TEXT_ENTRIES = _parse_keys("FunctionType ShadingType HalftoneType")
_CMAP_MULTI_CHARACTER = re.compile(rb"<((?:[0-9A-Fa-f]{4}){2,})>")
_NAME_ESCAPE = re.compile(rb"#([0-9A-Fa-f]{2})")


def redact_non_page_objects(pdf: Pdf, state: RedactionState) -> None:
    _ObjectRedactor(pdf, state).redact_objects()


class _ObjectRedactor:
    def __init__(self, pdf: Pdf, state: RedactionState) -> None:
        self._pdf, self._state = pdf, state
        self._uncounted_state = replace(state, counts=Counter())
        self._labels = IdentifierRenamer(self._uncounted_state)
        self._skipped_streams: set[graph.ObjectKey] = set()
        self._roles = graph.get_entry(pdf.Root, "/StructTreeRoot", "/RoleMap")
        self._roles = set(self._roles.keys()) if isinstance(self._roles, Dictionary) else set()

    def redact_objects(self) -> None:
        names = self._pdf.Root.get("/Names")
        trees = [tree for _, tree in names.items()] if isinstance(names, Dictionary) else []
        for tree in (*trees, graph.get_entry(self._pdf.Root, "/StructTreeRoot", "/IDTree")):
            self._labels.rename_tree(tree)
        pages = {page.obj.objgen for page in self._pdf.pages}
        for parent_key, item in graph.walk_objects(self._pdf):
            if isinstance(item, Array):
                self._redact_array(parent_key, item)
            elif parent_key:
                if item.objgen in pages or graph.is_drawing(item):
                    self._redact_content(item)
                elif isinstance(item, Stream) and item.objgen not in self._skipped_streams:
                    self._redact_stream(parent_key, item)
                self._redact_dictionary(parent_key, item)

    def _skip_streams(self, items: Any) -> None:
        self._skipped_streams.update(item.objgen for item in items if isinstance(item, Stream))

    def _redact_array(self, parent_key: str, array: Any) -> None:
        values = list(array)
        array_type = values[0] if values and isinstance(values[0], Name) else None
        if array_type is not None and array_type in _COLOR_SPACES:
            self._skip_streams(values)
            return
        for index, value in enumerate(values):
            key = "/Separation" if index == 1 and array_type == "/Separation" else parent_key
            # The names in a destination array are fit modes.
            is_fixed = isinstance(value, Name) and parent_key in _REFERENCE_KEYS
            if not is_fixed and (new_value := self._redact_value(key, value)) is not value:
                array[index] = new_value

    def _redact_dictionary(self, parent_key: str, item: Any) -> None:
        if parent_key == "/CharProcs":
            self._skip_streams(
                entry_value
                for _, entry_value in item.items()
                if isinstance(entry_value, Stream) and b"BT" not in entry_value.read_bytes()
            )
        if parent_key in _FONT_KEYS:
            return
        for key, value in list(item.items()):
            if (
                key == "/T"
                and isinstance(value, String)
                and item.get("/Subtype", "/Widget") == "/Widget"
            ):
                self._state.find_and_count(str(value))
                new_value: Any = self._labels.rename_string(value)
            elif key == "/S" and isinstance(value, Name):
                new_value = self._labels.rename_name_object(
                    value, decode_string(bytes(value))[0] in self._roles
                )
            else:
                new_value = self._redact_value(key, value)
            is_state = (
                parent_key in _APPEARANCE_STATE_KEYS
                and isinstance(item, Dictionary)
                and graph.is_drawing(value)
            )
            name = self._labels.rename_name(
                key,
                (parent_key in _USER_KEYED_DICTIONARIES or is_state) and key not in _STANDARD_KEYS,
            )
            if name != key:
                del item[key]
            if name != key or new_value is not value:
                item[name] = new_value

    def _redact_value(self, key: str, value: Any) -> Any:
        """Return `value` redacted, or the same object if it contains no term."""
        if key in _FONT_KEYS:
            return value
        if isinstance(value, Name):
            return self._labels.rename_name_object(
                value, key in _USER_NAMED_ENTRIES and value != "/Off"
            )
        if not isinstance(value, String):
            return value
        if key in _REFERENCE_KEYS:
            return self._labels.rename_string(value)
        text, state = (
            decode_string(bytes(value))[0],
            self._uncounted_state if key in _DUPLICATE_TEXT_KEYS else self._state,
        )
        if key in ("/RC", "/RV"):
            new_value = xml_streams.redact_xml(text, state, state.redact_nested)
        else:
            new_value = redact_string(text, state, ASCII_MARK if key in _ASCII_KEYS else MARK)
        return value if new_value == text else String(new_value)

    def _redact_stream(self, parent_key: str, stream: Any) -> None:
        if (
            parent_key in _NON_TEXT_STREAMS
            or graph.is_image(stream)
            or _NON_TEXT_ENTRIES & stream.keys()
        ):
            return
        data, state = stream.read_bytes(pikepdf.StreamDecodeLevel.specialized), self._state
        if parent_key == "/ToUnicode":
            new_value = _CMAP_MULTI_CHARACTER.sub(self._redact_cmap_entry, data)
        elif parent_key in ("/Metadata", "/XFA", "/RC", "/RV", "/JS", "/V", "/DV"):
            text, encoding = decode_string(data)
            if parent_key in ("/JS", "/V", "/DV"):
                edited_text = redact_string(text, state, ASCII_MARK)
            else:
                # The files in XMP are thumbnails.
                redact_file = (lambda _: b"") if parent_key == "/Metadata" else state.redact_nested
                edited_text = xml_streams.redact_xml(text, state, redact_file)
            new_value = data if edited_text == text else _encode_text(edited_text, encoding)
        else:
            new_value = state.redact_nested(data)
        if new_value != data:
            stream.write(new_value)
            if isinstance(parameters := stream.get("/Params"), Dictionary):
                stream.Params = Dictionary(
                    {
                        entry_key: entry_value
                        for entry_key, entry_value in parameters.items()
                        if entry_key != "/CheckSum"
                    }
                )
                stream.Params.Size = len(new_value)
            if "/DL" in stream:
                stream.DL = len(new_value)

    def _redact_cmap_entry(self, match: re.Match[bytes]) -> bytes:
        """Redact a ToUnicode entry, since one glyph may map to a whole word."""
        text = bytes.fromhex(match[1].decode()).decode("utf-16-be", "replace")
        new_value = self._state.terms.redact_text(text, " ")
        return (
            match[0]
            if new_value == text
            else b"<%s>" % new_value.encode("utf-16-be").hex().encode()
        )

    def _redact_content(self, owner: Any) -> None:
        """Redact the comments, names and marked content in the content stream of `owner`."""
        content = graph.read_content(owner)
        unescaped_content = _NAME_ESCAPE.sub(
            lambda match: bytes.fromhex(match[1].decode()), content
        )
        marked_content = (
            content_stream.parse_instructions(owner, "BDC DP") if b"<<" in content else []
        )
        texts = [
            decode_string(unescaped_content)[0],
            *(
                text
                for instruction in marked_content
                for text in _iter_strings(instruction.operands)
            ),
        ]
        if self._state.terms.find_spans("|".join(texts)):
            instructions = [
                self._redact_instruction(instruction)
                for instruction in content_stream.parse_instructions(owner)
            ]
            graph.set_content(self._pdf, owner, pikepdf.unparse_content_stream(instructions))
        if not isinstance(owner, Stream):
            parts = owner.get("/Contents")
            self._skip_streams(parts if isinstance(parts, Array) else [parts])

    def _redact_instruction(self, instruction: Any) -> Any:
        if isinstance(instruction, pikepdf.ContentStreamInlineImage):
            return instruction
        operands, name = (
            list(instruction.operands),
            instruction.operator.unparse().decode("latin-1"),
        )
        text_operands = operands[-1:] if name in content_stream.TEXT_SHOWING_OPERATORS else []
        return [
            self._redact_operand("", operand)
            for operand in operands[: len(operands) - len(text_operands)]
        ] + text_operands, instruction.operator

    def _redact_operand(self, key: str, value: Any) -> Any:
        if isinstance(value, Dictionary):
            entries = value.items()
            return Dictionary(
                {
                    self._labels.rename_name(entry_key, False): self._redact_operand(
                        entry_key, entry_value
                    )
                    for entry_key, entry_value in entries
                }
            )
        if isinstance(value, Array):
            return Array([self._redact_operand(key, operand) for operand in value])
        return self._redact_value(key, value)


def _iter_strings(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, String):
            yield decode_string(bytes(value))[0]
        elif isinstance(value, Dictionary | Array):
            yield from _iter_strings(value if isinstance(value, Array) else value.values())


def _encode_text(text: str, encoding: str) -> bytes:
    if encoding == "utf-16":
        return f"\ufeff{text}".encode("utf-16-be")
    return text.encode() if encoding == "utf-8" else bytes(String(text))
