"""Remove image metadata that cannot be verified as free of terms, without changing pixels."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator

from reshelve.content import type_detection
from reshelve.redaction import RedactionState, charsets, escapes, tiff_tags
from reshelve.redaction.offset_map import MappedText

#: A thumbnail in binary, base64 or hexadecimal. It may show cropped or masked content.
_EMBEDDED_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|8BIM\x04[\x09\x0c]|/9j/|iVBORw0KGg|Raw profile type"
)
_MAX_TEXT_BYTES = 1 << 24
_EXIF_HEADER = b"Exif\0\0"
_PNG_NUMERIC_CHUNKS = (
    b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB sBIT bKGD pHYs tIME cICP acTL fcTL fdAT"
)
_JPEG_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd8\xff]")
_JPEG_KNOWN_SEGMENTS = (b"http://ns.adobe.com/xap/", b"Photoshop 3.0", b"ICC_PROFILE", b"Ducky")
#: The VP8X header flag for each metadata chunk.
_WEBP_FLAGS = {b"ICCP": 0x20, b"EXIF": 0x08, b"XMP ": 0x04}


def sanitize_metadata(data: bytes, media_type: str, state: RedactionState) -> bytes:
    """Return the image `data` without unsafe metadata, or the same object if it has none."""
    copy = b"".join(_SANITIZERS[media_type](data, state))
    if data.startswith(copy) and not data[len(copy) :].strip(b"\0\r\n"):
        return data
    state.notes["pictures that lost metadata"] += 1
    return copy


def _is_clean(block: bytes, state: RedactionState) -> bool:
    """Return whether the metadata `block` contains neither a term nor an embedded image."""
    if charsets.record_terms_in_bytes(block, state) or _EMBEDDED_IMAGE.search(block):
        return False
    texts = {
        view.text
        for view in escapes.iter_unescaped_views(MappedText(block.decode(errors="replace")))
    }
    return not (
        any(map(state.find_and_count, sorted(texts)))
        or any(charsets.iter_matching_encodings(block[:4096], state))
    )


def _sanitize_exif(block: bytes, state: RedactionState) -> bytes:
    """Return the EXIF `block` without unsafe tags, or empty bytes if it is malformed."""
    tags = block.removeprefix(_EXIF_HEADER)
    try:
        copy = tiff_tags.sanitize_tiff(tags, lambda value: _is_clean(value, state), has_pages=False)
    except struct.error:
        return b""
    return block[: len(block) - len(tags)] + copy


def _sanitize_tiff(data: bytes, state: RedactionState) -> Iterator[bytes]:
    yield tiff_tags.sanitize_tiff(data, lambda value: _is_clean(value, state), has_pages=True)


def _sanitize_png(data: bytes, state: RedactionState) -> Iterator[bytes]:
    yield data[:8]
    offset, name = 8, b""
    while name != b"IEND" and offset + 12 <= len(data):
        size, name = struct.unpack_from(">I4s", data, offset)
        chunk, offset = data[offset : offset + size + 12], offset + size + 12
        if name in _PNG_NUMERIC_CHUNKS.split():
            yield chunk
        elif name == b"eXIf" and (tags := _sanitize_exif(chunk[8:-4], state)):
            yield chunk[:8] + tags + struct.pack(">I", zlib.crc32(name + tags))
        elif (text := _read_png_text(name, chunk[8:-4])) and _is_clean(text, state):
            yield chunk


def _read_png_text(name: bytes, body: bytes) -> bytes | None:
    """Return the decompressed `body` of a text or profile chunk, or None if it is not readable."""
    key, _, rest = body.partition(b"\0")
    if name == b"tEXt" or (name == b"iTXt" and rest.startswith(b"\0")):
        return body
    if name not in (b"zTXt", b"iCCP", b"iTXt"):
        return None
    compressed_data = rest[2:].split(b"\0", 2)[-1] if name == b"iTXt" else rest[1:]
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(compressed_data, _MAX_TEXT_BYTES)
    except zlib.error:
        return None
    return body[: len(body) - len(compressed_data)] + text if inflater.eof and key else None


def _sanitize_jpeg(data: bytes, state: RedactionState) -> Iterator[bytes]:
    yield data[:2]
    offset = 2
    while (match := _JPEG_MARKER.search(data, offset)) and (marker := match[0][1]) != 0xD9:
        start = match.start()
        offset = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        body = data[start + 4 : offset]
        if marker == 0xDA:
            offset = (
                next_match.start()
                if (next_match := _JPEG_MARKER.search(data, offset))
                else len(data)
            )
            yield data[start:offset]
        elif marker < 0xE0:
            yield data[start:offset]
        elif body := _sanitize_jpeg_segment(marker, body, state):
            yield match[0] + struct.pack(">H", len(body) + 2) + body
    yield b"\xff\xd9" if match else b""


def _sanitize_jpeg_segment(marker: int, body: bytes, state: RedactionState) -> bytes:
    """Return the sanitized `body` of a metadata segment, or empty bytes to remove the segment."""
    if marker == 0xE0 and body.startswith(b"JFIF\0"):
        # The last two bytes of the JFIF header are the thumbnail dimensions.
        return body[:12] + b"\0\0"
    if marker == 0xEE and body.startswith(b"Adobe"):
        return body[:12]
    if body.startswith(_EXIF_HEADER):
        return _sanitize_exif(body, state)
    is_known = marker == 0xFE or body.startswith(_JPEG_KNOWN_SEGMENTS)
    return body if is_known and _is_clean(body, state) else b""


def _sanitize_gif(data: bytes, state: RedactionState) -> Iterator[bytes]:
    def get_palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    yield data[: (offset := 13 + get_palette_size(data[10]))]
    while (block_type := data[offset : offset + 2]).startswith((b",", b"!")):
        start, blocks = offset, []
        offset += 2 if block_type.startswith(b"!") else 11 + get_palette_size(data[offset + 9])
        while size := data[offset]:
            blocks.append(data[offset + 1 : offset + 1 + size])
            offset += 1 + size
        offset += 1
        is_required = block_type.startswith((b",", b"!\xf9")) or blocks[:1] == [b"NETSCAPE2.0"]
        if is_required or (block_type == b"!\xfe" and _is_clean(b"".join(blocks), state)):
            yield data[start:offset]
    yield b";"


def _sanitize_webp(data: bytes, state: RedactionState) -> Iterator[bytes]:
    chunks, offset, end = bytearray(), 12, min(8 + int.from_bytes(data[4:8], "little"), len(data))
    while offset + 8 <= end:
        name, size = struct.unpack_from("<4sI", data, offset)
        body, offset = data[offset + 8 : offset + 8 + size], offset + 8 + size + size % 2
        if name == b"EXIF":
            body = _sanitize_exif(body, state)
        elif name not in (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF"):
            body = body if name in _WEBP_FLAGS and _is_clean(body, state) else b""
        if body:
            chunks += struct.pack("<4sI", name, size) + body + bytes(size % 2)
        elif data[12:16] == b"VP8X":
            chunks[8] &= ~_WEBP_FLAGS.get(name, 0)
    yield b"RIFF" + struct.pack("<I", len(chunks) + 4) + b"WEBP" + chunks


def _sanitize_jp2(data: bytes, state: RedactionState) -> Iterator[bytes]:
    if data.startswith(b"\xff\x4f"):
        yield _sanitize_codestream(data, state)
        return
    offset = 0
    while offset + 8 <= len(data):
        (size, name), header_size = struct.unpack_from(">I4s", data, offset), 8
        if size == 1:
            size, header_size = int.from_bytes(data[offset + 8 : offset + 16]), 16
        box = data[offset : offset + max(size, header_size)] if size else data[offset:]
        offset += len(box)
        if name == b"jp2c":
            yield box[:header_size] + _sanitize_codestream(box[header_size:], state)
            return
        if name in (b"jP  ", b"ftyp", b"jp2h") or (name == b"xml " and _is_clean(box, state)):
            yield box


def _sanitize_codestream(data: bytes, state: RedactionState) -> bytes:
    """Blank the unsafe comments before the first tile, and all bytes after the end marker."""
    copy, offset = bytearray(data), 2
    while (marker := data[offset : offset + 2]) not in (b"\xff\x90", b""):
        start, offset = offset + 6, offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if marker == b"\xff\x64" and not _is_clean(data[start:offset], state):
            copy[start:offset] = b" " * len(data[start:offset])
    while data.startswith(b"\xff\x90", offset) and (
        size := int.from_bytes(data[offset + 6 : offset + 10])
    ):
        offset += size
    return bytes(
        copy[: offset + 2].ljust(len(data), b"\0") if data.startswith(b"\xff\xd9", offset) else copy
    )


def _sanitize_bmp(data: bytes, state: RedactionState) -> Iterator[bytes]:
    pixel_offset, header_size = struct.unpack_from("<II", data, 10)
    if header_size == 12:
        (width, height, _, depth), compression, size = struct.unpack_from("<4H", data, 18), 0, 0
    else:
        width, height, _, depth, compression, size = struct.unpack_from("<iiHHII", data, 18)
    if compression in (0, 3, 6):
        size = (width * depth + 31) // 32 * 4 * abs(height)
    used_size = min(14 + header_size + (4 << depth if depth <= 8 else 16), pixel_offset)
    header = bytearray(data[:used_size].ljust(pixel_offset, b"\0"))
    if header_size == 124 and data[70:74] in (b"DEBM", b"KNIL"):
        # The embedded or linked color profile is removed, so declare sRGB.
        header[70:74], header[126:134] = b"BGRs", bytes(8)
    yield bytes(header)
    yield data[pixel_offset : pixel_offset + size] if size else data[pixel_offset:]


_SANITIZERS: dict[str, Callable[[bytes, RedactionState], Iterator[bytes]]] = {
    type_detection.PNG: _sanitize_png,
    type_detection.JPEG: _sanitize_jpeg,
    type_detection.GIF: _sanitize_gif,
    type_detection.TIFF: _sanitize_tiff,
    type_detection.BMP: _sanitize_bmp,
    type_detection.WEBP: _sanitize_webp,
    type_detection.JP2: _sanitize_jp2,
}
