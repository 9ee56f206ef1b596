"""Character encoding detection, from declarations, byte order marks or heuristics."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

CHUNK_BYTES = 1 << 20
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
#: In order of preference. Without this restriction, short texts are detected as rare encodings.
CANDIDATE_ENCODINGS = (
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5", "euc_jp", "koi8_r"),
    *("cp866", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "iso8859_2"),
    *("iso8859_5", "iso8859_7", "cp850", "mac_roman", "utf_16_le", "utf_16_be", "cp037"),
)
#: Maps a Windows font charset to its code page.
FONT_CODE_PAGES = {
    77: 10000,
    128: 932,
    129: 949,
    130: 1361,
    134: 936,
    136: 950,
    161: 1253,
    162: 1254,
    163: 1258,
    177: 1255,
    178: 1256,
    186: 1257,
    204: 1251,
    222: 874,
    238: 1250,
    254: 437,
}
#: Maps an encoding to its superset. Producers often declare the former and write the latter.
SUPERSET_ENCODINGS = {
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "big5": "cp950",
    "tis-620": "cp874",
}
_DECLARATION = re.compile(rb"""(?:charset|encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_NON_ASCII_CONTEXT = re.compile(rb"[^\x80-\xff\n]{0,40}[\x80-\xff][^\n]{0,200}")
_TURKISH = re.compile("[\0-\x7fçğıöşüâîûÇĞİÖŞÜ‘’“”–…€]*+".encode("cp1254"))
_NON_ASCII_BYTES = bytes(range(0x80, 0x100))


def iter_decoded_chunks(file: IO[bytes], declared_encoding: str | None = None) -> Iterator[str]:
    """Yield the text of `file` in chunks. A signature or valid UTF-8 overrides
    `declared_encoding`.
    """
    chunk = file.read(CHUNK_BYTES)
    encoding = _detect_by_signature(chunk)
    if encoding is None:
        # A file may be ASCII for gigabytes, so detection is deferred to the first non-ASCII byte.
        while chunk and chunk.isascii():
            yield chunk.decode("ascii")
            chunk = file.read(CHUNK_BYTES)
        chunk += file.read(CHUNK_BYTES)
        encoding = _choose_encoding(chunk, declared_encoding)
    is_utf8 = encoding.startswith("utf-8")
    decoder = codecs.getincrementaldecoder(encoding)("mixed-1252" if is_utf8 else "replace")
    while chunk:
        yield decoder.decode(chunk)
        chunk = file.read(CHUNK_BYTES)
    yield decoder.decode(b"", final=True)


def detect_encoding(data: bytes, declared_encoding: str | None = None) -> str:
    """Return the encoding that `iter_decoded_chunks` would choose for `data`."""
    if encoding := _detect_by_signature(data[:CHUNK_BYTES]):
        return encoding
    non_ascii_match = re.search(rb"[\x80-\xff]", data)
    start = non_ascii_match.start() // CHUNK_BYTES * CHUNK_BYTES if non_ascii_match else 0
    return _choose_encoding(data[start : start + 2 * CHUNK_BYTES], declared_encoding)


def find_declared_encoding(file: IO[bytes]) -> str | None:
    """Return the encoding declared in the HTML or XML `file`, or None."""
    # Package parts are non-seekable streams, and are always Unicode.
    if not file.seekable():
        return None
    file.seek(0)
    match = _DECLARATION.search(file.read(16384))
    file.seek(0)
    return match[1].decode() if match else None


def _choose_encoding(sample: bytes, declared_encoding: str | None) -> str:
    return (
        "utf-8"
        if _is_utf8(sample)
        else _resolve_encoding(declared_encoding) or _guess_encoding(sample)
    )


def _decode_error_as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """Decode invalid UTF-8 bytes as Windows-1252, the usual encoding of appended text."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("mixed-1252", _decode_error_as_cp1252)


def get_code_page_codec(number: int) -> str:
    """Return the Python codec name for Windows code page `number`; "cp1252" if unknown."""
    special_cases = {1200: "utf-16-le", 10000: "mac_roman", 32768: "mac_roman", 65001: "utf-8"}
    return special_cases.get(number) or _resolve_encoding(f"cp{number}") or "cp1252"


def _detect_by_signature(head: bytes) -> str | None:
    """Return the encoding indicated by a BOM, NUL bytes or ISO 2022 escapes in `head`, or None."""
    for bom, encoding in BYTE_ORDER_MARKS:
        if head.startswith(bom):
            return encoding
    sample = head[:4096]
    if b"\0" in sample:
        for encoding, high_bytes in (("utf-32-le", sample[2::4]), ("utf-32-be", sample[1::4])):
            if not any(high_bytes) and not any(sample[3::4] if "le" in encoding else sample[::4]):
                return encoding
        even_nul_count, odd_nul_count = sample[::2].count(0), sample[1::2].count(0)
        if abs(even_nul_count - odd_nul_count) > max(
            len(sample) // 40, min(even_nul_count, odd_nul_count) * 2
        ):
            return "utf-16-be" if even_nul_count > odd_nul_count else "utf-16-le"
    return "iso2022_jp_ext" if b"\x1b$B" in sample and sample.isascii() else None


def _is_utf8(data: bytes) -> bool:
    text = codecs.utf_8_decode(data[: 1 << 21], "surrogateescape")[0]
    invalid_count = len(_INVALID_BYTE.findall(text))
    return invalid_count * 3 <= len(text) - len(text.encode("ascii", "ignore"))


def _resolve_encoding(name: str | None) -> str | None:
    """Return the codec for `name`, or None if it is unknown, ASCII, UTF-8 or not
    ASCII-compatible.
    """
    with suppress(LookupError, ValueError):
        name = codecs.lookup(name or "").name
        # The declaration was parsed as ASCII, so the encoding must be ASCII-compatible.
        if b"<a b='1'>".decode(name) == "<a b='1'>" and name not in ("ascii", "utf-8"):
            return SUPERSET_ENCODINGS.get(name, name)
    return None


def _guess_encoding(data: bytes) -> str:
    first_non_ascii = len(data) - len(data.lstrip(bytes(range(0x80))))
    sample = b"\n".join(
        _NON_ASCII_CONTEXT.findall(data, max(first_non_ascii - 40, 0), first_non_ascii + 65536)
    )
    ascii_count = len(sample.translate(None, _NON_ASCII_BYTES))
    if ascii_count * 2 > len(sample) and b"\0" not in sample and _is_likely_cp1252(sample):
        return "cp1252"
    if ascii_count * 2 > len(sample) and _TURKISH.fullmatch(sample):
        return "cp1254"
    from charset_normalizer import from_bytes

    if ascii_count * 4 < len(sample) * 3:
        start = data.rfind(b"\n", 0, first_non_ascii) + 1
        sample = data[start : start + 16384]
        if len(data) > start + 16384:
            sample = sample.rpartition(b"\n")[0] or sample
    matches = from_bytes(sample, cp_isolation=list(CANDIDATE_ENCODINGS), preemptive_behaviour=False)
    best_match = matches.best()
    if best_match is None:
        return "cp1252"
    # In a short text, a low coherence score is noise.
    min_coherence = best_match.coherence - 0.02 if best_match.coherence > 0.3 else 0
    tied_matches = (
        match
        for match in matches
        if match.chaos <= best_match.chaos and match.coherence >= min_coherence
    )
    names = {name for match in tied_matches for name in match.could_be_from_charset}
    return next((name for name in CANDIDATE_ENCODINGS if name in names), best_match.encoding)


def _is_likely_cp1252(sample: bytes) -> bool:
    """Return False if `sample` has the accent runs or mid-word symbols of misdecoded text."""
    text = sample.decode("cp1252", "replace")
    return not re.search(r"\ufffd|[À-ÿ]{4}|[a-z][³¹¾¿¼±¶ðþýìšžŸ][a-z]|[ƒ‚][^ ]?[ƒ‚]", text)
