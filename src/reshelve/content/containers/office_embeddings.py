"""Objects embedded in the zipped formats: Office Open XML and OpenDocument."""

import html
import posixpath
import re
import tempfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import unquote

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers import zip as zips
from reshelve.content.containers.streams import (
    MAX_IN_MEMORY_BYTES,
    SizeCallback,
    iter_file_chunks,
    open_chunk_stream,
    translate_parser_errors,
)
from reshelve.content.ole import embedded_objects

# If a package has only these parts, its relationships need not be parsed.
_STANDARD_PART = re.compile(
    rb"\.(?:xml|rels|vml|odttf|fntdata|png|jpe?g|gif|[ew]mf|tiff?|bmp|svg|wdp)$"
    rb"|printersettings|activex|vbaproject|^xl/.*(?<!object)\.bin$"
)
_EMBEDDING = re.compile(rb"<[^<>]*/(?:oleObject|package)[\"'][^<>]*>")
_TARGET = re.compile(rb"\sTarget\s*=\s*([\"'])(.*?)\1")
_MANIFEST_ENTRY = re.compile(rb"<(?:\w+:)?file-entry\s[^<>]*>")
_ATTRIBUTE = re.compile(rb"(full-path|media-type)\s*=\s*([\"'])(.*?)\2")
_MANIFEST = b"META-INF/manifest.xml"
# Charts and formulas are omitted, because they are read as part of the parent document.
_DOCUMENT_EXTENSIONS = {
    b"application/vnd.oasis.opendocument.text": ".odt",
    b"application/vnd.oasis.opendocument.spreadsheet": ".ods",
    b"application/vnd.oasis.opendocument.presentation": ".odp",
    b"application/vnd.oasis.opendocument.graphics": ".odg",
}
_ODF_OBJECT = re.compile(rb"(?:Object ?\d+|Obj[0-9A-F]+)(?:\.\w+)?")


def iter_ooxml_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    embedded_parts: set[bytes] | None = None
    for entry in zips.iter_zip_entries(file):
        name = entry.name.lower().replace(b"\\", b"/")
        if entry.is_directory or name.endswith(b".rels"):
            continue
        if b"embeddings/" not in name:
            if _STANDARD_PART.search(name):
                continue
            embedded_parts = (
                _find_embedded_parts(file) if embedded_parts is None else embedded_parts
            )
            if name not in embedded_parts:
                continue
        member_name = posixpath.basename(zips.decode_entry_name(entry, settings))
        yield from embedded_objects.iter_object_members(
            zips.iter_entry_chunks(file, entry), member_name, settings, declare_size
        )


def _find_embedded_parts(file: IO[bytes]) -> set[bytes]:
    """Return the names of the parts that relationships mark as embedded objects, in any
    directory.
    """
    part_names = set()
    for entry in zips.iter_zip_entries(file):
        if entry.name.endswith(b".rels"):
            directory = b"/" + posixpath.dirname(posixpath.dirname(entry.name))
            for relationship in _EMBEDDING.findall(_read_entry_prefix(file, entry)):
                if target := _TARGET.search(relationship):
                    path = unquote(html.unescape(target[2].decode(errors="replace"))).encode()
                    part_names.add(
                        posixpath.normpath(posixpath.join(directory, path)).lower().lstrip(b"/")
                    )
    return part_names


def _read_entry_prefix(file: IO[bytes], entry: zips.Entry) -> bytes:
    return open_chunk_stream(zips.iter_entry_chunks(file, entry)).read(
        min(entry.size, 8 * MAX_IN_MEMORY_BYTES)
    )


def iter_odf_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    entries = [entry for entry in zips.iter_zip_entries(file) if not entry.is_directory]
    manifest = next(
        (_read_entry_prefix(file, entry) for entry in entries if entry.name == _MANIFEST), b""
    )
    if b"encryption-data" in manifest:
        raise ExtractionError("encrypted", "the document is password-protected")
    media_types = {}
    for element in _MANIFEST_ENTRY.findall(manifest):
        attributes = {name: value for name, _, value in _ATTRIBUTE.findall(element)}
        media_types[attributes.get(b"full-path", b"")] = attributes.get(b"media-type", b"")
    for entry in entries:
        directory, _, relative_path = entry.name.partition(b"/")
        if relative_path == b"content.xml" and (
            extension := _DOCUMENT_EXTENSIONS.get(media_types.get(directory + b"/", b""))
        ):
            content = open_chunk_stream(
                _repackage_directory(file, entries, directory + b"/", media_types, settings)
            )
            yield Member(directory.decode(errors="replace") + extension, None, content)
        elif _ODF_OBJECT.fullmatch(entry.name) or media_types.get(entry.name, b"").endswith(
            b"oleobject"
        ):
            name = posixpath.basename(zips.decode_entry_name(entry, settings))
            yield from embedded_objects.iter_object_members(
                zips.iter_entry_chunks(file, entry), name, settings, declare_size
            )


def _repackage_directory(
    file: IO[bytes],
    entries: list[zips.Entry],
    directory: bytes,
    media_types: dict[bytes, bytes],
    settings: ExtractionOptions,
) -> Iterator[bytes]:
    """Yield a standalone ODF package built from the `entries` under `directory`."""
    import zipfile

    manifest_entries = b"".join(
        b'<manifest:file-entry manifest:full-path="%b" manifest:media-type="%b"/>'
        % (path.removeprefix(directory) or b"/", media_type)
        for path, media_type in media_types.items()
        if path.startswith(directory)
    )
    namespace = b"urn:oasis:names:tc:opendocument:xmlns:manifest:1.0"
    manifest = b'<manifest:manifest xmlns:manifest="%b">%b</manifest:manifest>' % (
        namespace,
        manifest_entries,
    )
    parts = [entry for entry in entries if entry.name.startswith(directory)]
    if sum(entry.size for entry in parts) > settings.limits.allowance:
        raise ExtractionError("too_large", "the embedded document exceeds the expansion limit")
    with tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=settings.spill) as spool_file:
        # A default ZipInfo has a fixed date, which makes the output deterministic.
        with (
            translate_parser_errors("the embedded object is corrupt"),
            zipfile.ZipFile(spool_file, "w") as package,
        ):
            package.writestr(zipfile.ZipInfo("mimetype"), media_types[directory])
            package.writestr(zipfile.ZipInfo(_MANIFEST.decode()), manifest)
            for entry in parts:
                name = entry.name.removeprefix(directory)
                if name not in (b"mimetype", _MANIFEST):
                    with package.open(zipfile.ZipInfo(name.decode(errors="replace")), "w") as part:
                        part.writelines(zips.iter_entry_chunks(file, entry))
        spool_file.seek(0)
        yield from iter_file_chunks(spool_file)
