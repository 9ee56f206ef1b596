"""Redact the non-XML parts: images, embedded objects and macros."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from reshelve.content import ExtractionError, type_detection
from reshelve.content.containers.zip import inflate_chunks
from reshelve.content.extraction import extract_document
from reshelve.content.ole import embedded_objects
from reshelve.content.ole.reader import MAGIC, CompoundFile, Entry
from reshelve.redaction import RedactionError, RedactionState, verification
from reshelve.redaction.office import metafiles

_VBA_MODULE_START = re.compile(rb"\x01..\0Attribut", re.DOTALL)
_CHUNK_BYTES = 4096


def build_black_png() -> bytes:
    from PIL import Image

    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def edit_image_part(data: bytes, state: RedactionState) -> bytes | None:
    """Return the redacted image `data`, or None if a black image must replace it."""
    media_type = type_detection.detect_media_type(io.BytesIO(data))
    if media_type in (type_detection.EMF, type_detection.WMF):
        copy = metafiles.edit_metafile(data, state)
    elif (
        media_type
        in (*type_detection.RASTER, type_detection.SVG, type_detection.XML, type_detection.PDF)
        or not data
    ):
        copy = state.redact_nested(data)
    else:
        copy = _edit_gzipped_metafile(data, state) if media_type == type_detection.GZIP else None
    if copy is None:
        state.notes["pictures blacked out"] += 1
    return copy


def _edit_gzipped_metafile(data: bytes, state: RedactionState) -> bytes | None:
    """Redact an EMZ or WMZ file, and drop its gzip header, which may contain a file name.

    Return None if `data` cannot be redacted.
    """
    chunks, remaining_bytes = [], state.settings.limits.expansion * len(data)
    for chunk in inflate_chunks([data], zlib.MAX_WBITS | 16):
        chunks.append(chunk)
        if (remaining_bytes := remaining_bytes - len(chunk)) < 0:
            return None
    metafile = b"".join(chunks)
    if type_detection.detect_media_type(io.BytesIO(metafile)) not in (
        type_detection.EMF,
        type_detection.WMF,
    ):
        return None
    copy = metafiles.edit_metafile(metafile, state)
    return copy and zlib.compress(copy, wbits=zlib.MAX_WBITS | 16)


def edit_embedded_object(name: str, data: bytes, state: RedactionState) -> bytes | None:
    """Return the redacted embedded object `data`, or None if it must be removed."""
    try:
        if not data.startswith(MAGIC):
            return state.redact_nested(data)
        if _is_clean(data, state):
            return data
    except RedactionError, ExtractionError:
        pass
    state.notes["embedded objects removed"] += 1
    state.dropped_texts.append(extract_object_text(name, data, state))
    return None


def edit_activex_control(data: bytes, state: RedactionState) -> bytes | None:
    """Return the ActiveX state `data`, or None to remove it. It need not be a compound file."""
    if data[16:].startswith(MAGIC) or data.startswith(MAGIC):
        return data if edit_embedded_object("", data[data.index(MAGIC) :], state) else None
    if verification.has_terms_in_bytes(data, state) or len(data) > _CHUNK_BYTES:
        state.notes["embedded objects removed"] += 1
        return None
    return data


def _iter_wrapped_files(
    name: str, data: bytes, state: RedactionState
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and bytes of each file that the object `data` wraps, or else of the object.

    A compound file is uncompressed, so no expansion limit applies.
    """
    for label, _, content in embedded_objects.iter_object_members(
        [data], name, state.settings, lambda *sizes: None
    ):
        if isinstance(content, ExtractionError):
            raise content
        yield label, content.read()


def extract_object_text(name: str, data: bytes, state: RedactionState) -> str:
    """Return as much of the text of the object `data` as can be extracted."""
    texts: list[str] = []
    with suppress(ExtractionError):
        for label, file in _iter_wrapped_files(name, data, state):
            texts.append(f"\n{label}\n")
            extract_document(io.BytesIO(file), texts.append, replace(state.settings, ocr=None))
    return "".join(texts)


def _is_clean(data: bytes, state: RedactionState) -> bool:
    """Return whether the bytes, streams and wrapped files of the compound file `data` are clean.

    Streams are searched separately because their sectors need not be contiguous.
    """
    if verification.has_terms_in_bytes(data, state):
        return False
    for storage, stream in _iter_streams(CompoundFile(io.BytesIO(data)).root):
        content, name = stream.read(), stream.name.lower()
        if name == "equation native":
            # Each character is stored in a separate record.
            content = re.sub(rb"[^ -~]", b"", content[28:])
        elif storage == "vba" and (match := _VBA_MODULE_START.search(content)):
            content += _decompress_vba(content[match.start() :])
        elif storage == "vba" and name == "dir":
            content = _decompress_vba(content)
        elif storage == "vba" and not name.startswith("_"):
            return False
        if verification.has_terms_in_bytes(content, state):
            return False
    return all(
        state.redact_nested(file) is file for _, file in _iter_wrapped_files("", data, state)
    )


def _iter_streams(root: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield each stream under `root`, with the lowercase name of its parent storage."""
    storages = [root]
    for storage in storages:
        for entry in storage.children.values():
            if entry.is_stream:
                yield storage.name.lower(), entry
            else:
                storages.append(entry)


def _decompress_vba(compressed_data: bytes) -> bytes:
    """Decompress VBA source, in which back-references hide repeated words from a byte search."""
    output, offset = bytearray(), 1
    while offset + 2 < len(compressed_data):
        header = int.from_bytes(compressed_data[offset : offset + 2], "little")
        end = offset + 3 + (header & 0xFFF)
        output += (
            _decompress_vba_chunk(compressed_data[offset + 2 : end])
            if header >> 15
            else compressed_data[offset + 2 : end]
        )
        offset = end
    return bytes(output)


def _decompress_vba_chunk(compressed_data: bytes) -> bytearray:
    output, source = bytearray(), io.BytesIO(compressed_data)
    while flags := source.read(1):
        for bit in range(8):
            if not flags[0] >> bit & 1:
                output += source.read(1)
            elif token := source.read(2):
                length_bits = 16 - max((len(output) - 1).bit_length(), 4)
                distance, length = divmod(int.from_bytes(token, "little"), 1 << length_bits)
                if distance >= len(output) or len(output) + length > _CHUNK_BYTES:
                    raise ExtractionError("failed", "a VBA macro is corrupt")
                for _ in range(length + 3):
                    output.append(output[-distance - 1])
    return output
