"""Extraction of encoded files embedded in text, HTML or XML."""

import io
import re

from reshelve.content import encoded_files, type_detection
from reshelve.content.charset_detection import iter_decoded_chunks
from reshelve.content.readers import ExtractionState, metafiles
from reshelve.content.readers.tag_stripper import strip_tags

#: Each encoded file is loaded fully into memory.
MAX_FILE_CHARS = 32 << 20
#: A match that ends this close to the end of a chunk may continue in the next chunk.
OVERLAP_CHARS = 256
_IMAGE_TYPE_SUFFIX = re.compile(r"image/[\w.+;=-]+\Z")
_IMAGE_TYPES = {*type_detection.RASTER, type_detection.EMF, type_detection.WMF, type_detection.SVG}


class InlineFileScanner:
    """Incremental scanner. A file's text is written after the chunk in which the file ends."""

    def __init__(self, state: ExtractionState) -> None:
        self._state, self._remainder = state, ""

    def feed(self, chunk: str, is_last: bool = False) -> None:
        source, consumed_end = self._remainder + chunk, 0
        pending_start = len(source)
        for match in encoded_files.find_encoded_files(source):
            if match.end() - match.start() > MAX_FILE_CHARS:
                self._state.record_error(
                    "too_large", f"an inline encoded file exceeds {MAX_FILE_CHARS:,} characters"
                )
            elif not is_last and match.end() + OVERLAP_CHARS > len(source):
                pending_start = match.start()
                break
            else:
                with self._state.capture_errors():
                    self._read_match(match)
            consumed_end = match.end()
        self._remainder = source[max(pending_start - OVERLAP_CHARS, consumed_end) :]

    def _read_match(self, match: re.Match[str]) -> None:
        if match["encrypted"]:
            self._state.record_error("encrypted", "the text contains an encrypted PGP block")
            return
        prefix = match.string[max(match.start() - OVERLAP_CHARS, 0) : match.start()]
        data = encoded_files.decode_file(match)
        if _IMAGE_TYPE_SUFFIX.search(prefix):
            read_inline_image(self._state, data)
        # Skip fonts, which style sheets embed as data URLs.
        elif not data.startswith((b"wOF", b"OTTO", b"\0\1\0\0")) and data[34:36] != b"LP":
            read_file(self._state, data)


def read_inline_files(state: ExtractionState) -> None:
    """Extract the encoded files of a document whose own text has already been written."""
    state.file.seek(0)
    scanner = InlineFileScanner(state)
    for chunk in iter_decoded_chunks(state.file):
        scanner.feed(chunk)
    scanner.feed("", is_last=True)


def read_file(state: ExtractionState, data: bytes) -> None:
    if type_detection.detect_media_type(io.BytesIO(data)) in _IMAGE_TYPES:
        read_inline_image(state, data)
    else:
        state.buffer_text("\n")
        state.extract_embedded("", data)


def read_inline_image(state: ExtractionState, data: bytes) -> None:
    if data[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        source = data.decode(errors="replace")
        state.write_line(strip_tags(source).strip())
        InlineFileScanner(state).feed(source, is_last=True)
    elif data:
        metafiles.read_metafile_or_bitmap(state, data)
