"""PDF attachments, at document level and in page annotations."""

import ctypes
import hashlib
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import PureWindowsPath
from typing import IO, Any

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import CHUNK_BYTES, SizeCallback
from reshelve.content.dates import parse_pdf_date

_EMBEDDED_FILE_KEY, _ANNOTATION_KEY, _OBJECT_STREAM_KEY = b"/EF", b"/FileAttachment", b"/ObjStm"
_KEYS = re.compile(b"/(?:EF|FileAttachment|ObjStm)")
_STREAM = re.compile(rb"stream\r?\n?")


def iter_pdf_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    pdf_keys = _find_attachment_keys(file)
    if _EMBEDDED_FILE_KEY not in pdf_keys:
        return
    from pypdfium2 import raw

    from reshelve.content.pdfium import open_pdfium_document

    file.seek(0)
    with closing(open_pdfium_document(file)) as document:
        # A page attachment is often also in the document-level list.
        seen_keys = set()
        for index in range(document.count_attachments()):
            member, key = _read_attachment(raw.FPDFDoc_GetAttachment(document, index))
            seen_keys.add(key)
            yield member
        for handle in _iter_page_attachments(document) if _ANNOTATION_KEY in pdf_keys else ():
            member, key = _read_attachment(handle)
            if key not in seen_keys and not isinstance(member.content, ExtractionError):
                yield member


def _find_attachment_keys(file: IO[bytes]) -> set[bytes]:
    """Return the attachment keys that `file` may contain, to avoid loading every page of a PDF."""
    pdf_keys = set()
    for chunk_offset in range(0, file.seek(0, io.SEEK_END), CHUNK_BYTES):
        file.seek(chunk_offset)
        for match in _KEYS.finditer(file.read(CHUNK_BYTES + len(_ANNOTATION_KEY))):
            pdf_keys.add(match[0])
            if match[0] == _OBJECT_STREAM_KEY:
                if (objects := _read_object_stream(file, chunk_offset + match.end())) is None:
                    return {_EMBEDDED_FILE_KEY, _ANNOTATION_KEY}
                pdf_keys.update(
                    key for key in (_EMBEDDED_FILE_KEY, _ANNOTATION_KEY) if key in objects
                )
    return pdf_keys


def _read_object_stream(file: IO[bytes], offset: int) -> bytes | None:
    """Inflate the object stream at `offset`; None if encrypted, too large or otherwise encoded."""
    file.seek(offset)
    head = file.read(1024)
    if not (stream_match := _STREAM.search(head)) or b"/Predictor" in head[: stream_match.start()]:
        return None
    file.seek(offset + stream_match.end())
    inflater, objects = zlib.decompressobj(), b""
    try:
        while (
            not inflater.eof
            and len(objects) < 16 * CHUNK_BYTES
            and (compressed_chunk := file.read(1 << 14))
        ):
            objects += inflater.decompress(compressed_chunk)
    except zlib.error:
        return None
    return objects if inflater.eof else None


def _iter_page_attachments(document: Any) -> Iterator[Any]:
    from pypdfium2 import raw

    for page in document:
        with closing(page):
            for index in range(raw.FPDFPage_GetAnnotCount(page)):
                annotation = raw.FPDFPage_GetAnnot(page, index)
                try:
                    if handle := raw.FPDFAnnot_GetFileAttachment(annotation):
                        yield handle
                finally:
                    raw.FPDFPage_CloseAnnot(annotation)


def _read_attachment(handle: Any) -> tuple[Member, tuple[str, bytes]]:
    """Return the attachment `handle` as a member, with its (name, SHA-256) deduplication key."""
    from pypdfium2 import raw

    from reshelve.content.pdfium import read_pdfium_text

    name = PureWindowsPath(read_pdfium_text(raw.FPDFAttachment_GetName, handle)).name
    # In a portfolio, the name is prefixed with a directory ID.
    name = re.sub(r"^<\d+>", "", name)
    modified = parse_pdf_date(
        read_pdfium_text(raw.FPDFAttachment_GetStringValue, handle, b"ModDate\0")
    )
    size = ctypes.c_ulong()
    if not raw.FPDFAttachment_GetFile(handle, None, 0, size):
        error = ExtractionError("failed", "the attachment's content is missing")
        return Member(name, modified, error), (name, b"")
    buffer = ctypes.create_string_buffer(size.value)
    raw.FPDFAttachment_GetFile(handle, buffer, size.value, size)
    data = buffer.raw
    return Member(name, modified, io.BytesIO(data)), (name, hashlib.sha256(data).digest())
