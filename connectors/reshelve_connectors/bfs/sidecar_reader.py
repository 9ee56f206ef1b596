"""Parses sidecars, on workers.

XML is parsed as `java.util.Properties.loadFromXML` parses it, which no XML library does: Java
accepts control characters and references to surrogates. This parser supports no DTD and only the
five predefined entities, so it never fetches or expands anything.
"""

import codecs
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from reshelve.errors import DocumentError, ErrorCode
from reshelve.storage import Storage

#: Joins a sidecar's keys, and its values. Java rejects XML that contains it.
ENTRY_DELIMITER = "\uffff"

#: Quirk flags: input that this parser accepts and Java rejects. Java silently accepts the last.
NO_DOCTYPE, NON_BMP_CHARACTER, WRONG_ENCODING, INVALID_PROLOG, INVALID_COMMENT = 1, 2, 4, 8, 16
REPEATED_KEY = 32


_S = r"[ \t\n]"
_QUOTED = r"""(?:"[^"<]*+"|'[^'<]*+')"""
_OTHER_ATTRIBUTES = rf"(?:{_S}++(?!key\b)[\w:.-]++{_S}*+={_S}*+{_QUOTED})*+"
_ENTRY = re.compile(
    rf"<entry{_OTHER_ATTRIBUTES}{_S}++key{_S}*+={_S}*+({_QUOTED}){_OTHER_ATTRIBUTES}{_S}*+>([^<]*+)</entry{_S}*+>"
)
#: Comments, processing instructions, CDATA and empty elements. An unclosed one matches to the end.
_NON_ENTRY_MARKUP = re.compile(
    r"<!--.*?(?:-->|(\Z))|<\?(?!xml\s).*?(?:\?>|(\Z))|<!\[CDATA\[(.*?)(?:\]\]>|(\Z))"
    rf"""|<(entry|comment|properties)((?:[^<>"'/]++|{_QUOTED})*+)/>""",
    re.DOTALL,
)
_COMMENT = rf"<comment{_S}*+>[^<{ENTRY_DELIMITER}]*+</comment{_S}*+>"
#: A sidecar with each entry replaced by `ENTRY_DELIMITER`.
_SKELETON = re.compile(
    rf"(?P<lead>{_S}*+)(?P<declaration><\?xml{_S}[^<>]*\?>)?{_S}*+"
    rf"(?P<doctype><!DOCTYPE{_S}[^<>\[]*+>)?{_S}*+"
    rf"<properties{_OTHER_ATTRIBUTES}{_S}*+>[^<]*+(?:{_COMMENT}[^<]*+)?</properties{_S}*+>{_S}*+"
)
_DOCTYPE = re.compile(
    rf"""<!DOCTYPE{_S}+properties{_S}+(?:SYSTEM|PUBLIC{_S}+{_QUOTED}){_S}+(["'])"""
    rf"http://java\.sun\.com/dtd/properties\.dtd\1{_S}*>"
)
_JAVA_CHARSETS = (
    r"(?i:utf-?8|utf-16(?:[bl]e)?|iso[-_]?8859[-_]\d+|(?:windows-|cp|latin)\d+|(?:us-)?ascii"
    r"|shift_jis|euc-..|gb\w+|big5|koi8-.)"
)
_DECLARATION = re.compile(
    rf"""<\?xml{_S}+version{_S}*={_S}*["']1\.0["']"""
    rf"""(?:{_S}+encoding{_S}*={_S}*["']{_JAVA_CHARSETS}["'])?"""
    rf"""(?:{_S}+standalone{_S}*={_S}*["'](?:yes|no)["'])?{_S}*\?>"""
)
_ENCODING = re.compile(r"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([^"']*)""")
_CHARSETS = r"(?i)utf-?(8|16|32)|iso|windows|cp|(us-)?ascii|latin|shift|euc|gb|big5|koi8"
_REFERENCE = re.compile(r"&(?:#([0-9]{1,10});|#x([0-9A-Fa-f]{1,8});|([\w.-]{1,40});)?")
_PREDEFINED_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}
_NON_BMP = re.compile("[\U00010000-\U0010ffff]")
_WHITESPACE_TO_SPACES = str.maketrans("\t\n", "  ")


class SidecarError(DocumentError):
    code = ErrorCode.INVALID_SIDECAR


@dataclass(frozen=True)
class SidecarReader:
    """Returns a sidecar's joined keys, joined values, quirk flags and CRC-32."""

    lowercase_keys: bool

    def __call__(
        self, storage: Storage, location: str, expected_stat: Sequence[int] | None, is_xml: bool
    ) -> tuple[str | None, str | None, int, int]:
        content = b"".join(storage.read(location, expected_stat))
        keys, values, quirks = parse_xml(content) if is_xml else parse_properties(content)
        keys, selection = _deduplicate_keys(keys, self.lowercase_keys)
        if selection is not None:
            value_list = values.split(ENTRY_DELIMITER)
            if any(
                value_list[index] != value_list[retained_index]
                for index, retained_index in selection.merged
            ):
                raise SidecarError("two sidecar keys differ only in case; unset lowercase_keys")
            quirks |= REPEATED_KEY * any(
                value_list[index] != value_list[retained_index]
                for index, retained_index in selection.replaced
            )
            values = ENTRY_DELIMITER.join(value_list[index] for index in selection.indexes)
        return keys, values, quirks, zlib.crc32(content)


@dataclass
class _KeySelection:
    indexes: list[int]
    #: Pairs of indexes with the same key: as written, and after lowercasing.
    replaced: list[tuple[int, int]]
    merged: list[tuple[int, int]]


@lru_cache(1024)
def _deduplicate_keys(
    joined_keys: str | None, lowercase: bool
) -> tuple[str | None, _KeySelection | None]:
    """Return the distinct keys and, if any repeat, which values to keep: the last, as in Java."""
    if joined_keys is None:
        return None, None
    if "\0" in joined_keys:
        raise SidecarError("a sidecar key contains U+0000")
    keys = joined_keys.split(ENTRY_DELIMITER)
    last_indexes = {key: index for index, key in enumerate(keys)}
    unique_indexes = {
        key.lower() if lowercase else key: index for key, index in last_indexes.items()
    }
    if len(unique_indexes) == len(keys):
        return ENTRY_DELIMITER.join(unique_indexes), None
    replaced_pairs = [(index, last_indexes[key]) for index, key in enumerate(keys)]
    merged_pairs = [
        (index, unique_indexes[key.lower()]) for key, index in last_indexes.items() if lowercase
    ]
    return ENTRY_DELIMITER.join(unique_indexes), _KeySelection(
        list(unique_indexes.values()), replaced_pairs, merged_pairs
    )


def parse_properties(raw: bytes) -> tuple[str | None, str, int]:
    """Parse a `.properties` file; return the same tuple as `parse_xml`."""
    import javaproperties

    if not raw:
        raise SidecarError("the file is empty")
    # As Java's resource bundles do: ISO-8859-1, unless the file is valid Unicode.
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("latin-1")
    try:
        pairs = javaproperties.loads(text, object_pairs_hook=list)
    except ValueError as error:
        raise SidecarError(f"the file contains an {error}") from None
    if any(ENTRY_DELIMITER in key or ENTRY_DELIMITER in value for key, value in pairs):
        raise SidecarError("the file contains U+FFFF")
    keys, values = (
        _combine_surrogates(ENTRY_DELIMITER.join(pair[n] for pair in pairs)) for n in (0, 1)
    )
    return keys if pairs else None, values, 0


def parse_xml(raw: bytes) -> tuple[str | None, str, int]:
    """Return the keys and the values in `raw`, joined by `ENTRY_DELIMITER`, and quirk flags."""
    codec, quirks = _detect_codec(raw[:120])
    try:
        text = raw.decode(codec)
    except UnicodeError:
        raise SidecarError(f"the file is not valid in the declared encoding {codec}") from None
    if not text.isascii():
        if ENTRY_DELIMITER in text:
            raise SidecarError("the file contains U+FFFF")
        if codec.startswith("utf-8") and _NON_BMP.search(text):
            quirks |= NON_BMP_CHARACTER
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    parts = _ENTRY.split(text)
    skeleton_quirks = _get_skeleton_quirks(ENTRY_DELIMITER.join(parts[::3]))
    if skeleton_quirks is None:
        comments = (
            markup[0][4:-3]
            for markup in _NON_ENTRY_MARKUP.finditer(text)
            if markup[0][:4] == "<!--"
        )
        quirks |= INVALID_COMMENT * any(
            "--" in comment or comment.endswith("-") for comment in comments
        )
        simplified_text = _NON_ENTRY_MARKUP.sub(_simplify_markup, text)
        quirks |= INVALID_PROLOG * (
            simplified_text.startswith("<?xml") and not text.startswith("<?xml")
        )
        parts = _ENTRY.split(simplified_text)
        skeleton_quirks = _get_skeleton_quirks(ENTRY_DELIMITER.join(parts[::3]))
        if skeleton_quirks is None:
            raise SidecarError(_diagnose_parse_error(text))
    keys, key_quirks = (
        _parse_keys(ENTRY_DELIMITER.join(parts[1::3])) if len(parts) > 1 else (None, 0)
    )
    values = ENTRY_DELIMITER.join(parts[2::3])
    if "&" in values:
        values, value_quirks = _unescape_references(values)
        quirks |= value_quirks
    return keys, values, quirks | skeleton_quirks | key_quirks


@lru_cache(256)
def _detect_codec(prefix: bytes) -> tuple[str, int]:
    """Return the codec and the quirk flags of an XML file that starts with `prefix`."""
    detected_codec = json.detect_encoding(prefix)
    encoding_match = _ENCODING.match(prefix.decode(detected_codec, "ignore"))
    if encoding_match is None:
        return detected_codec, 0
    try:
        codec = (
            codecs.lookup(encoding_match[1]).name if re.match(_CHARSETS, encoding_match[1]) else ""
        )
    except LookupError, ValueError:
        codec = ""
    if not codec:
        raise SidecarError(f'the file declares the unknown encoding "{encoding_match[1]}"')
    # A byte order mark takes precedence over the declared encoding, and so does the fact that the
    # declaration itself is ASCII.
    if detected_codec != "utf-8":
        return detected_codec, WRONG_ENCODING * detected_codec.startswith("utf-32")
    return (
        (detected_codec, WRONG_ENCODING) if codec.startswith(("utf-16", "utf-32")) else (codec, 0)
    )


def _simplify_markup(markup: re.Match[str]) -> str:
    """Return `markup` without comments, CDATA or self-closing tags; `<` if it is unclosed."""
    if "" in (markup[1], markup[2], markup[4]):
        return "<"
    if markup[5]:
        return f"<{markup[5]}{markup[6]}></{markup[5]}>"
    return (markup[3] or "").replace("&", "&amp;").replace("<", "&lt;")


@lru_cache(64)
def _get_skeleton_quirks(skeleton: str) -> int | None:
    """Return the quirk flags of the XML around the entries; None if it is not `<properties>`."""
    match = _SKELETON.fullmatch(skeleton)
    if (
        match is None
        or ENTRY_DELIMITER in skeleton[: max(match.end("declaration"), match.end("doctype"), 0)]
    ):
        return None
    has_doctype = match["doctype"] and _DOCTYPE.fullmatch(match["doctype"])
    declaration = match["declaration"]
    has_invalid_prolog = bool(
        declaration and (match["lead"] or not _DECLARATION.fullmatch(declaration))
    )
    try:
        has_invalid_comment = _unescape_references(skeleton)[1] != 0
    except DocumentError as error:
        has_invalid_comment = error.code != ErrorCode.UNKNOWN_XML_ENTITY
    return (
        NO_DOCTYPE * (not has_doctype)
        | INVALID_PROLOG * has_invalid_prolog
        | INVALID_COMMENT * has_invalid_comment
    )


def _diagnose_parse_error(text: str) -> str:
    if not text.strip():
        return "the file is empty"
    if re.search(r"<!(?:ENTITY|DOCTYPE[^<>\[]*+\[)", text):
        return "entity and element declarations are not supported"
    if "<properties" not in text:
        return "the file has no <properties> element"
    if "</properties" not in text:
        return "the file is truncated"
    return "the XML is not well-formed; check for an unclosed tag, or a < not escaped as &lt;"


@lru_cache(1024)
def _parse_keys(quoted_keys: str) -> tuple[str, int]:
    return _unescape_references(
        ENTRY_DELIMITER.join(key[1:-1] for key in quoted_keys.split(ENTRY_DELIMITER)).translate(
            _WHITESPACE_TO_SPACES
        )
    )


def _unescape_references(text: str) -> tuple[str, int]:
    """Return `text` with entity and character references resolved, and its quirk flags."""
    quirks = 0

    def resolve_reference(reference: re.Match[str]) -> str:
        nonlocal quirks
        decimal, hexadecimal, name = reference.groups()
        if name in _PREDEFINED_ENTITIES:
            return _PREDEFINED_ENTITIES[name]
        code_point = int(decimal) if decimal else int(hexadecimal, 16) if hexadecimal else -1
        if code_point < 0 and name:
            message = f"the file contains the unknown entity &{name};"
            raise SidecarError(message, ErrorCode.UNKNOWN_XML_ENTITY)
        if code_point < 0:
            raise SidecarError("the file contains an & not escaped as &amp;")
        if code_point == 0xFFFF or code_point > 0x10FFFF:
            raise SidecarError(f"invalid character reference {reference[0]}")
        quirks |= NON_BMP_CHARACTER * (code_point > 0xFFFF)
        return chr(code_point)

    return _combine_surrogates(_REFERENCE.sub(resolve_reference, text)), quirks


def _combine_surrogates(text: str) -> str:
    """Return `text` with each surrogate pair combined into one character."""
    try:
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise SidecarError("the file contains an unpaired surrogate") from None
