"""Edit encoded text while preserving all bytes outside the redacted spans."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from reshelve.content.charset_detection import CANDIDATE_ENCODINGS
from reshelve.redaction import RedactionState
from reshelve.redaction.terms import ASCII_MARK, MARK

#: Called with the text, the redaction state and the replacement mark.
TextEditor = Callable[[str, RedactionState, str], str]

_WIDE_ENCODINGS = ("utf-16", "utf-32")
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0e-\x1f]")


def edit_encoded_text(
    data: bytes, encoding: str, editor: TextEditor, state: RedactionState
) -> bytes:
    """Apply `editor` to `data` decoded as `encoding`, and as other encodings that match a term."""
    is_ascii = data.isascii() and not encoding.startswith(_WIDE_ENCODINGS)
    can_encode_mark = not is_ascii and MARK.encode(encoding, "ignore").decode(encoding) == MARK
    mark = MARK if can_encode_mark else ASCII_MARK
    copy = _transform_text(data, encoding, lambda text: editor(text, state, mark))
    if not encoding.startswith("utf"):
        for other_encoding in iter_matching_encodings(copy, state):
            lines = copy.split(b"\n")
            copy = _transform_text(
                copy, other_encoding, lambda text: editor(text, state, ASCII_MARK)
            )
            # The text extractors decoded the term's bytes as different words.
            removed_lines = set(lines).difference(copy.split(b"\n"))
            state.dropped_texts += [
                line.decode(encoding, "replace") for line in sorted(removed_lines)
            ]
    return copy


def iter_matching_encodings(data: bytes, state: RedactionState) -> Iterator[str]:
    """Yield the encodings in which `data` contains a non-ASCII term.

    Both detected and declared encodings can be wrong.
    """
    lines = b"\n|".join(line for line in data.split(b"\n") if not line.isascii())
    for encoding in ("utf-8", *CANDIDATE_ENCODINGS) if lines else ():
        if "a".encode(encoding) == b"a":
            text = lines.decode(encoding, "replace")
            if any(not term.text.isascii() for *_, term in state.terms.find_matches(text)):
                yield encoding


def record_terms_in_bytes(data: bytes, state: RedactionState) -> bool:
    """Return whether binary `data` contains terms, and add the matches to `state.counts`."""
    texts = [data.decode(encoding, "replace") for encoding in ("utf-8", "cp1252")]
    for encoding in ("utf-16-le", "utf-16-be"):
        texts += [data[start:].decode(encoding, "replace") for start in (0, 1)]
    # A control character may terminate a string or only separate words, so try both.
    return any(
        state.find_and_count(text) or state.find_and_count(_CONTROL_CHARACTERS.sub("|", text))
        for text in texts
    )


def _transform_text(data: bytes, encoding: str, transform: Callable[[str], str]) -> bytes:
    """Decode `data` as `encoding`, apply `transform` and re-encode. Return `data` if unchanged."""
    errors, aligned_length = "surrogateescape", len(data)
    # The byte order mark is preserved as a character.
    encoding = encoding.removesuffix("-sig")
    if encoding in _WIDE_ENCODINGS:
        encoding += "-be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    if encoding.replace("_", "-").startswith(_WIDE_ENCODINGS):
        errors, aligned_length = (
            "surrogatepass",
            aligned_length - aligned_length % len("a".encode(encoding)),
        )
    text = data[:aligned_length].decode(encoding, errors)
    if (new_text := transform(text)) == text:
        return data
    copy = new_text.encode(encoding, errors)
    if text.encode(encoding, errors) != data[:aligned_length]:
        # Some encodings have two byte sequences for one character, so keep unchanged lines
        # verbatim.
        with suppress(ValueError):
            lines = zip(data.split(b"\n"), text.split("\n"), new_text.split("\n"), strict=True)
            copy = b"\n".join(
                raw_line if old_line == new_line else new_line.encode(encoding, errors)
                for raw_line, old_line, new_line in lines
            )
    return copy + data[aligned_length:]
