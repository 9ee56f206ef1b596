"""Locating OLE objects in doc, xls and ppt files, and unwrapping the files they contain."""

import re
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PureWindowsPath
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    iter_byte_range,
    iter_file_chunks,
    open_chunk_stream,
    spool_stream,
    take_bytes,
    translate_parser_errors,
)
from reshelve.content.containers.zip import inflate_chunks
from reshelve.content.mail.message import decode_with_fallback
from reshelve.content.ole.reader import MAGIC, CompoundFile, Entry
from reshelve.content.ole.writer import build_storage_tree, serialize_compound_file

_NATIVE_STREAM = "\x01ole10native"
_EXTENSIONS = {
    "worddocument": ".doc",
    "workbook": ".xls",
    "book": ".xls",
    "powerpoint document": ".ppt",
    "visiodocument": ".vsd",
    "__properties_version1.0": ".msg",
}
_WRAPPER_STREAMS = ("package", "package_stream", "contents", "embeddedodf")
_PAYLOAD_SIGNATURES = (
    b"%PDF",
    b"PK\3\4",
    b"{\\rtf",
    MAGIC,
    b"AC10",
    b"BM",
    b"\x89PNG",
    b"\xff\xd8\xff",
)
# Formulas, form controls and macros belong to the document and are not separate files.
_NON_FILE_STREAMS = ("equation native", "\x03ocxname", "\x03ocxdata", "vba")
# Word and Publisher store objects in one storage; Excel and PowerPoint 4 in the root.
_TOP_LEVEL_OBJECT = re.compile(r"mbd|object\d")
_FORMS = b"Microsoft Forms"
_EMBEDDED_FILE, _OBJECT_RECORD, _ENCRYPTED_USER = 3, 0x1011, b"\xdf\xc4\xd1\xf3"
_CORRUPT_REASON = "the embedded object is corrupt"


def iter_ole_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    """Yield the embedded files of a doc, an xls or a standalone OLE wrapper."""
    # Excel before version 5 has no compound file, and so no objects.
    if file.read(len(MAGIC)) != MAGIC:
        return
    root = CompoundFile(file).root
    yield from _extract_payload(root, "") or ()
    pool = root.children.get("objectpool")
    pool = pool or root.children.get("objects")
    top_level_objects = (
        entry for name, entry in root.children.items() if _TOP_LEVEL_OBJECT.match(name)
    )
    for storage in chain(pool.children.values() if pool else (), top_level_objects):
        yield from unwrap_storage(storage, storage.name)


def iter_ppt_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    streams = CompoundFile(file).root.children
    if "pp97_dualstorage" in streams:
        streams = streams["pp97_dualstorage"].children
    if (user_stream := streams.get("current user")) and user_stream.read()[
        12:16
    ] == _ENCRYPTED_USER:
        raise ExtractionError("encrypted", "the presentation is password-protected")
    document, object_count = streams["powerpoint document"], 0
    with spool_stream(open_chunk_stream(document.iter_chunks()), settings) as records:
        offset = 0
        while len(header := records.read(8)) == 8:
            options, record_type, size = struct.unpack("<HHI", header)
            if record_type == _OBJECT_RECORD and size > 4:
                object_count += 1
                is_compressed = options >> 4
                data = (
                    iter_byte_range(records, offset + 12, size - 4)
                    if is_compressed
                    else iter_byte_range(records, offset + 8, size)
                )
                data = inflate_chunks(data) if is_compressed else data
                yield from iter_object_members(
                    data, f"object{object_count}", settings, declare_size
                )
            records.seek(offset := offset + 8 + size)


def iter_object_members(
    chunks: Iterable[bytes], name: str, settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    """Yield the file in an object's `chunks`, which contain an OLE wrapper or the file itself."""
    chunk_iterator = iter(chunks)
    try:
        with translate_parser_errors(_CORRUPT_REASON):
            head = next(chunk_iterator, b"")
            if not head.startswith(MAGIC):
                yield from (
                    [Member(name, None, open_chunk_stream(chain([head], chunk_iterator)))]
                    if head
                    else []
                )
                return
            with spool_stream(
                open_chunk_stream(_declare_chunks(chain([head], chunk_iterator), declare_size)),
                settings,
            ) as file:
                root = CompoundFile(file).root
                if any(stream_name in root.children for stream_name in _EXTENSIONS):
                    file.seek(0)
                    yield Member(
                        _build_member_name(root, name),
                        None,
                        open_chunk_stream(iter_file_chunks(file)),
                    )
                else:
                    yield from unwrap_storage(root, name)
    except ExtractionError as error:
        if error.status == "too_large":
            raise
        yield Member(name, None, error)


def _declare_chunks(chunks: Iterable[bytes], declare_size: SizeCallback) -> Iterator[bytes]:
    # A wrapper is decompressed before any member is read, so it must count towards the limits.
    for chunk in chunks:
        declare_size(0, len(chunk))
        yield chunk


def unwrap_storage(storage: Entry, name: str) -> list[Member]:
    """Return one member for `storage`, or none if it is a link, an image or a control."""
    try:
        with translate_parser_errors(_CORRUPT_REASON):
            if (payload := _extract_payload(storage, name)) is not None:
                return payload
            if not _is_file(storage):
                return []
    except ExtractionError as error:
        return [Member(name, None, error)]
    return [
        Member(
            _build_member_name(storage, name),
            None,
            open_chunk_stream(serialize_compound_file(build_storage_tree(storage), storage.clsid)),
        )
    ]


def _is_file(storage: Entry) -> bool:
    streams = storage.children
    if any(stream_name in streams for stream_name in _EXTENSIONS):
        return True
    if any(stream_name in streams for stream_name in _NON_FILE_STREAMS):
        return False
    if (comp_obj := streams.get("\x01compobj")) and _FORMS in comp_obj.read():
        return False
    # Streams whose names start with a control character only describe the object.
    return any(name >= " " for name in streams)


def _build_member_name(storage: Entry, name: str) -> str:
    extension = next(
        (suffix for stream_name, suffix in _EXTENSIONS.items() if stream_name in storage.children),
        None,
    )
    return _ensure_extension(name, extension) if extension else name


def _ensure_extension(name: str, extension: str) -> str:
    is_unchanged = not name or name.lower().endswith(extension)
    return name if is_unchanged else name.removesuffix(".bin") + extension


def _extract_payload(storage: Entry, name: str) -> list[Member] | None:
    """Return the members wrapped in `storage`, or None if it is not a wrapper."""
    streams = storage.children
    if any(stream_name in streams for stream_name in _EXTENSIONS):
        return None
    if native_stream := streams.get(_NATIVE_STREAM):
        content = open_chunk_stream(native_stream.iter_chunks())
        content.read(4)
        return unwrap_packager_object(content, name)
    for entry in filter(None, map(streams.get, _WRAPPER_STREAMS)):
        head = next(entry.iter_chunks(), b"")[:1024]
        if b"%PDF-" in head and not head.startswith(_PAYLOAD_SIGNATURES[1:]):
            return [
                Member(
                    _ensure_extension(name, ".pdf"), None, open_chunk_stream(entry.iter_chunks())
                )
            ]
        if head.startswith(_PAYLOAD_SIGNATURES):
            return [Member(name, None, open_chunk_stream(entry.iter_chunks()))]
    return None


def unwrap_packager_object(content: IO[bytes], name: str) -> list[Member]:
    """Return the file in the Windows Packager object `content`, or else its raw data."""
    head = content.read(CHUNK_BYTES)
    fields = head[2:].split(b"\0", 2)
    if not head.startswith(b"\2\0") or len(fields) < 3 or len(fields[2]) < 8:
        return (
            [Member(name, None, open_chunk_stream(chain([head], iter_file_chunks(content))))]
            if head
            else []
        )
    label, path, body = fields
    object_type, temp_path_length = struct.unpack_from("<2xHI", body)
    if object_type != _EMBEDDED_FILE:
        return []
    (size,) = struct.unpack_from("<I", body, 8 + temp_path_length)
    start = 12 + temp_path_length
    names = [decode_with_fallback(label, None), decode_with_fallback(path, None)]
    names = _parse_unicode_names(body[start + size :])[1:] or names
    # The label may be a caption, and the path may refer to a temporary copy.
    label_name, path_name = (PureWindowsPath(text).name for text in names)
    name = label_name if "." in label_name else path_name or label_name or name
    return [
        Member(
            name,
            None,
            open_chunk_stream(take_bytes(chain([body[start:]], iter_file_chunks(content)), size)),
        )
    ]


def _parse_unicode_names(tail: bytes) -> list[str]:
    """Parse the UTF-16 temporary path, label and path that newer writers append in `tail`."""
    names = []
    for _ in range(3):
        end = 4 + 2 * int.from_bytes(tail[:4], "little")
        if len(tail) < end:
            return []
        names.append(tail[4:end].decode("utf-16-le", "replace"))
        tail = tail[end:]
    return names if any(names[1:]) else []
