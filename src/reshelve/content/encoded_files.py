"""Files embedded in text as `data:` URLs, bare base64 or uuencoded blocks."""

import html
import re
from collections.abc import Iterator
from urllib.parse import unquote

from ahocorasick_rs import BytesAhoCorasick

from reshelve.content.mail.transfer_encoding import decode_base64_chunks, decode_uuencoded

_BASE64_CHAR = r"(?:[A-Za-z0-9+/]++|%(?:2[BbFf0]|0[AaDd])|\\[/nr]|\\u002[BbFf]|&#\w{1,6};)"
_PADDING = r"(?:=|%3[Dd]|&#61;|\\u003[Dd]){0,2}"
# Other text may follow, so a match spans whitespace only up to a closing delimiter or across
# full-length lines.
_BASE64 = (
    rf"""(?:{_BASE64_CHAR}|\s++)++{_PADDING}(?=\s*["')<])"""
    rf"|{_BASE64_CHAR}++(?:\r?\n[ \t]*[A-Za-z0-9+/]{{40,}}+)*+"
    rf"(?:\r?\n[ \t]*(?:[A-Za-z0-9+/]++(?==)|(?:[A-Za-z0-9+/]{{4}})++(?=\r?\n\r?\n|\s*\Z)))?"
    + _PADDING
)
#: Base64 signatures of PNG, JPEG, GIF, TIFF, WebP, PDF, RTF, zip, gzip, OLE and InfoPath
#: attachments.
_SIGNATURES = "iVBORw0KGg|/9j/|R0lGOD|SUkqA|TU0AK|UklGR|JVBERi0|e1xydGY|UEsDB|H4sI|0M8R4KGx|x0lGQR"
_ENCODED_FILE = re.compile(
    rf"(?:(?i:;base64),|(?<![A-Za-z0-9+/])(?=(?:{_SIGNATURES})[A-Za-z0-9+/\\]{{40}}))(?P<base64>{_BASE64})"
    r"|^begin [0-7]{3,4} .*\n(?P<uu>(?:[ -`]*\r?\n)+?(?:(?=end\b)|[ -`]*\r?\Z))"
    r"|(?P<encrypted>-----BEGIN PGP MESSAGE-----)",
    re.MULTILINE,
)
# Searching with `_ENCODED_FILE` is slow, so it is tried only at matches of these literals.
_PREFILTER = BytesAhoCorasick(
    f"{_SIGNATURES}|;base64,|;Base64,|;BASE64,|begin |-----BEGIN PGP M".encode().split(b"|")
)
_BACKSLASH_ESCAPE = re.compile(r"\\(?:[nr]|u00(\w\w))")


def find_encoded_files(source: str) -> Iterator[re.Match[str]]:
    """Yield a match per encoded file in `source`; `lastgroup` is `base64`, `uu` or `encrypted`."""
    end = 0
    for _, start, _ in _PREFILTER.find_matches_as_indexes(source.encode("latin-1", "replace")):
        if start >= end and (match := _ENCODED_FILE.match(source, start)):
            end = match.end()
            yield match


def decode_file(match: re.Match[str]) -> bytes:
    """Return the decoded bytes of a `match` from `find_encoded_files`."""
    if match.lastgroup == "uu":
        return decode_uuencoded(match[0].encode(errors="replace"))
    encoded_text = _BACKSLASH_ESCAPE.sub(lambda escape: f"%{escape[1] or 20}", match["base64"])
    return b"".join(decode_base64_chunks(iter([unquote(html.unescape(encoded_text)).encode()])))
