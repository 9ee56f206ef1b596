"""Decode PDF strings into glyphs, with their Unicode text and widths."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from pdfminer.encodingdb import name2unicode
from pdfminer.pdffont import PDFUnicodeNotDefined
from pdfminer.pdfinterp import PDFResourceManager
from pdfminer.pdftypes import PDFStream
from pdfminer.psparser import LIT
from pikepdf import Array, Dictionary, Name, Stream, String

from reshelve.redaction.pdf.graph import get_entry

UNKNOWN_CHARACTER = "\ufffd"
_UNUSED_KEYS = {"/CharProcs", "/Resources", "/FontFile3", "/CIDToGIDMap", "/CIDSet", "/Metadata"}
_NON_TEXT_CHARACTERS = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff]")
_BLOCK = re.compile(rb"begin(codespacerange|cidrange|cidchar)(.*?)end\1", re.DOTALL)
_ROW = re.compile(rb"<([0-9A-Fa-f]+)>\s*(?:<([0-9A-Fa-f]+)>)?\s*(\d*)")

# pdfminer's warnings quote document content.
logging.getLogger("pdfminer").setLevel(logging.CRITICAL)


class Glyph(NamedTuple):
    code: bytes
    text: str
    #: The advance in the writing direction, at font size 1.
    width: float


class DecodedString(NamedTuple):
    glyphs: tuple[Glyph, ...]
    text: str
    width: float
    space_count: int
    #: One character per glyph: its code as Latin-1, as a byte search would interpret it.
    raw_text: str


def _to_pdfminer(item: Any, excluded_keys: set[str], depth: int = 0) -> Any:
    """Convert the pikepdf object `item` to pdfminer's types, omitting `excluded_keys`."""
    if depth > 8:
        return None
    if isinstance(item, Dictionary | Stream):
        entries = {
            key[1:]: _to_pdfminer(value, excluded_keys, depth + 1)
            for key, value in item.items()
            if key not in excluded_keys
        }
        return PDFStream(entries, item.read_bytes()) if isinstance(item, Stream) else entries
    if isinstance(item, Array):
        return [_to_pdfminer(value, excluded_keys, depth + 1) for value in item]
    if isinstance(item, Name):
        return LIT(bytes(item)[1:].decode("latin-1"))
    if isinstance(item, String):
        return bytes(item)
    return float(item) if isinstance(item, Decimal) else item


def _load_font_tables(font: Any) -> Any:
    excluded_keys = _UNUSED_KEYS | {"/Filter", "/DecodeParms"}
    if get_entry(font, "/ToUnicode") is not None:
        excluded_keys.add("/FontFile2")
    # pdfminer fails in many ways on font programs that viewers accept.
    for attempt_keys in (excluded_keys, excluded_keys | {"/FontFile", "/FontFile2"}):
        with suppress(Exception):
            return PDFResourceManager().get_font(None, _to_pdfminer(font, attempt_keys))
    return PDFResourceManager().get_font(None, {"BaseFont": LIT("Helvetica")})


def _has_guessed_encoding(font: Any) -> bool:
    has_built_in_encoding = (
        get_entry(font, "/FontDescriptor", "/FontFile2") is not None and "/Encoding" not in font
    )
    return has_built_in_encoding or get_entry(font, "/Subtype") == "/Type3"


def _iter_unmapped_codes(font: Any) -> Iterator[int]:
    """Yield the codes with glyph names such as g12, which pdfminer maps to default characters."""
    code = 0
    for difference in get_entry(font, "/Encoding", "/Differences") or ():
        if isinstance(difference, Name):
            try:
                name2unicode(bytes(difference)[1:].decode("latin-1"))
            except KeyError, ValueError:
                yield code
        code = difference if isinstance(difference, int) else code + 1


class Font:
    def __init__(self, font: Any) -> None:
        self._font, self._tables = font, _load_font_tables(font)
        self._string_cache: dict[bytes, DecodedString] = {}
        self._glyph_cache: dict[bytes, Glyph] = {}
        self._is_composite = get_entry(font, "/Subtype") == "/Type0"
        self._has_to_unicode = isinstance(get_entry(font, "/ToUnicode"), Stream)
        self._ranges: dict[bytes, list[tuple[bytes, bytes, int]]] = {}
        if isinstance(encoding := get_entry(font, "/Encoding"), Stream):
            for block_type, rows in _BLOCK.findall(encoding.read_bytes()):
                self._ranges.setdefault(block_type[:3], []).extend(
                    (
                        bytes.fromhex(low.decode()),
                        bytes.fromhex((high or low).decode()),
                        int(b"0" + cid_digits),
                    )
                    for low, high, cid_digits in _ROW.findall(rows)
                )
        self.is_vertical: bool = self._tables.is_vertical()
        #: The glyph extent below and above the baseline, at font size 1.
        self.descent, self.ascent = -0.22, 0.82
        self._unit = 0.001
        #: The text is inferred from the character codes alone.
        self.has_guessed_encoding = not self._has_to_unicode and _has_guessed_encoding(font)
        self._unmapped_codes = set() if self._has_to_unicode else set(_iter_unmapped_codes(font))
        if get_entry(font, "/Subtype") == "/Type3":
            self._unit, y_scale = float(font.FontMatrix[0]), float(font.FontMatrix[3])
            low, high = sorted(float(font.FontBBox[side]) * y_scale for side in (1, 3))
            self.descent, self.ascent = (low, high) if high > low else (self.descent, self.ascent)

    def decode_string(self, raw_bytes: bytes) -> DecodedString:
        if (decoded_string := self._string_cache.get(raw_bytes)) is None:
            glyphs = tuple(
                self._glyph_cache.get(code) or self._build_glyph(code)
                for code in self._split_codes(raw_bytes)
            )
            codes, texts, widths = zip(*glyphs, strict=True)
            raw_text = bytes(code[-1] for code in codes).decode("latin-1")
            decoded_string = DecodedString(
                glyphs, "".join(texts), sum(widths), codes.count(b" "), raw_text
            )
            self._string_cache[raw_bytes] = decoded_string
        return decoded_string

    def _split_codes(self, raw_bytes: bytes) -> Iterator[bytes]:
        offset, is_fixed_width = 0, not (self._ranges or self._get_code_trie())
        while offset < len(raw_bytes):
            length = (
                1 + self._is_composite
                if is_fixed_width
                else self._get_code_length(raw_bytes[offset : offset + 4])
            )
            yield raw_bytes[offset : offset + length]
            offset += length

    def _get_code_trie(self) -> Any:
        return getattr(getattr(self._tables, "cmap", None), "code2cid", None)

    def _get_code_length(self, lookahead: bytes) -> int:
        """Return the length in bytes of the character code at the start of `lookahead`."""
        for low, high, _ in self._ranges.get(b"cod", ()):
            if all(
                minimum <= byte <= maximum
                for minimum, byte, maximum in zip(low, lookahead, high, strict=False)
            ):
                return len(low)
        node = self._get_code_trie() or {}
        for length, byte in enumerate(lookahead, 1):
            if isinstance(node := node.get(byte, {}), int):
                return length
        return 2

    def _get_cid(self, code: bytes) -> int:
        for low, high, first_cid in self._ranges.get(b"cid", ()):
            if len(low) == len(code) and low <= code <= high:
                return first_cid + int.from_bytes(code) - int.from_bytes(low)
        return int(next(iter(self._tables.decode(code)), int.from_bytes(code)))

    def _build_glyph(self, code: bytes) -> Glyph:
        cid = self._get_cid(code)
        try:
            text = self._tables.to_unichr(int.from_bytes(code) if self._has_to_unicode else cid)
        except PDFUnicodeNotDefined, ValueError:
            text = UNKNOWN_CHARACTER
        text = UNKNOWN_CHARACTER if cid in self._unmapped_codes else text
        widths, first_code = (
            get_entry(self._font, "/Widths"),
            get_entry(self._font, "/FirstChar") or 0,
        )
        # pdfminer prefers its own widths for a font with a standard name; viewers do not.
        if isinstance(widths, Array) and 0 <= cid - first_code < len(widths):
            width = float(widths[int(cid - first_code)] or 0) * self._unit
        else:
            width = self._tables.char_width(cid)
        return self._glyph_cache.setdefault(
            code, Glyph(code, _NON_TEXT_CHARACTERS.sub(UNKNOWN_CHARACTER, text), width)
        )


class FontCache:
    """The font cache of one document."""

    def __init__(self) -> None:
        self._cache: dict[object, Font] = {}

    def get(self, font: Any) -> Font:
        if not isinstance(font, Dictionary):
            font = Dictionary(BaseFont=Name.Helvetica)
        key = font.objgen if font.is_indirect else font.unparse()
        return self._cache.get(key) or self._cache.setdefault(key, Font(font))
