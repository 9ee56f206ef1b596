"""Decoders for text escapes. Each yields the changes for one `MappedText` layer."""

import html
import re
from collections.abc import Iterator
from functools import partial

from reshelve.redaction import RedactionState
from reshelve.redaction.offset_map import Change, MappedText, SourceEditor

_ENTITY = r"&(?:#[0-9]{1,10}|#[xX][0-9a-fA-F]{1,10}|[a-zA-Z][a-zA-Z0-9]{1,31})"
_STRICT_ENTITY, _LENIENT_ENTITY = re.compile(_ENTITY + ";"), re.compile(_ENTITY + ";?")
_PERCENT = re.compile("(?:%[0-9a-fA-F]{2})+")
_QUOTED_PRINTABLE = re.compile(r"(?:=[0-9A-F]{2})+")
_SOFT_BREAK = re.compile(r"=\r?\n")
_PLUS = re.compile(r"(?<=\S)\+(?=\S)")
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_BACKSLASH = re.compile(
    r"""\\(?:(?i:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}"""
    r"""|[nrtbf"'/\\,;])"""
)
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}


def redact_escaped_text(
    text: str, state: RedactionState, mark: str, delimiters: re.Pattern[str] | None = None
) -> str:
    """Replace literal and escaped terms in `text` by `mark`, preserving matches of `delimiters`."""
    editor = SourceEditor(text, state, delimiters)
    editor.collect_matches(
        iter_unescaped_views(MappedText(text).apply_decoders(decode_invalid_bytes)), mark
    )
    return editor.apply_edits()


def iter_unescaped_views(view: MappedText) -> Iterator[MappedText]:
    """Yield `view` fully and partially unescaped, since an apparent escape may be literal text."""
    unescaped_view = view.apply_decoders(
        decode_backslash_escapes, decode_backslash_escapes, decode_entities, decode_entities
    )
    percent_decoded_view = unescaped_view.apply_decoders(
        decode_percent_escapes, decode_percent_escapes
    )
    yield from (
        percent_decoded_view.apply_decoders(_decode_plus_signs),
        percent_decoded_view,
        unescaped_view,
        view.apply_decoders(decode_percent_escapes),
        view,
    )
    # vCard and iCalendar files encode non-ASCII text as quoted-printable.
    if "QUOTED-PRINTABLE" in view.text or "quoted-printable" in view.text:
        yield view.strip_syntax(_SOFT_BREAK).apply_decoders(
            partial(_decode_hex_escapes, _QUOTED_PRINTABLE)
        )


def decode_entities(text: str) -> Iterator[Change]:
    return _decode_entity_matches(_STRICT_ENTITY, text)


def decode_lenient_entities(text: str) -> Iterator[Change]:
    """Decode the HTML entities in `text` with an optional semicolon, as browsers do."""
    return _decode_entity_matches(_LENIENT_ENTITY, text)


def _decode_entity_matches(pattern: re.Pattern[str], text: str) -> Iterator[Change]:
    for match in pattern.finditer(text):
        if (replacement := html.unescape(match[0])) != match[0]:
            yield *match.span(), replacement


def decode_percent_escapes(text: str) -> Iterator[Change]:
    return _decode_hex_escapes(_PERCENT, text)


def _decode_hex_escapes(pattern: re.Pattern[str], text: str) -> Iterator[Change]:
    """Decode each run of `%XX` or `=XX` that `pattern` matches, as UTF-8 or else Windows-1252."""
    for run in pattern.finditer(text):
        offset = run.start()
        for character in bytes.fromhex(run[0].replace(run[0][0], "")).decode(
            errors="surrogateescape"
        ):
            raw_bytes = character.encode(errors="surrogateescape")
            yield (
                offset,
                offset + 3 * len(raw_bytes),
                character if len(raw_bytes) > 1 else raw_bytes.decode("cp1252", "replace"),
            )
            offset += 3 * len(raw_bytes)


def _decode_plus_signs(text: str) -> Iterator[Change]:
    return ((*match.span(), " ") for match in _PLUS.finditer(text))


def decode_backslash_escapes(text: str) -> Iterator[Change]:
    for match in _BACKSLASH.finditer(text):
        if len(escape := match[0]) == 2:
            yield *match.span(), _CONTROL_ESCAPES.get(escape[1], escape[1])
        else:
            code_units = bytes.fromhex(re.sub(r"\\.", "", escape).zfill(4))
            yield *match.span(), code_units.decode("utf-16-be", "replace")


def protect_backslash_escapes(text: str) -> Iterator[Change]:
    """Map each backslash escape in `text` to itself, so that no edit can split it."""
    return ((*match.span(), match[0]) for match in _BACKSLASH.finditer(text))


def decode_invalid_bytes(text: str) -> Iterator[Change]:
    """Decode the surrogate-escaped bytes in `text` as Windows-1252, as the extractors do."""
    for match in _INVALID_BYTE.finditer(text):
        yield *match.span(), bytes([ord(match[0]) & 0xFF]).decode("cp1252", "replace")
