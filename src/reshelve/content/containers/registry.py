"""Registry that maps container media types to their member iterators."""

from collections.abc import Iterator
from importlib import import_module
from typing import IO

from reshelve.content import ExtractionOptions, Member, type_detection
from reshelve.content.containers.streams import SizeCallback, translate_parser_errors

# Each value is `module.function(file, settings, declare_size)` in `content`, imported lazily.
_ARCHIVES = {
    type_detection.ZIP: "containers.zip.iter_zip_members",
    type_detection.JAR: "containers.zip.iter_zip_members",
    type_detection.TAR: "containers.tar.iter_tar_members",
    type_detection.GZIP: "containers.tar.iter_compressed_members",
    type_detection.BZIP2: "containers.tar.iter_compressed_members",
    type_detection.XZ: "containers.tar.iter_compressed_members",
    type_detection.SEVEN_ZIP: "containers.seven_zip.iter_7z_members",
    type_detection.PST: "mail.pst.iter_pst_members",
    type_detection.MBOX: "mail.mbox.iter_mbox_members",
}
_MEMBER_ITERATORS = {
    **_ARCHIVES,
    type_detection.EML: "mail.mime.iter_mime_members",
    type_detection.MHTML: "mail.mime.iter_mime_members",
    type_detection.MSG: "mail.msg.iter_msg_members",
    type_detection.PDF: "containers.pdf.iter_pdf_members",
    type_detection.RTF: "containers.rtf.iter_rtf_members",
    type_detection.DOC: "ole.embedded_objects.iter_ole_members",
    type_detection.XLS: "ole.embedded_objects.iter_ole_members",
    type_detection.PUB: "ole.embedded_objects.iter_ole_members",
    type_detection.OLE: "ole.embedded_objects.iter_ole_members",
    type_detection.PPT: "ole.embedded_objects.iter_ppt_members",
    **dict.fromkeys(type_detection.OOXML, "containers.office_embeddings.iter_ooxml_members"),
}


def is_archive(media_type: str) -> bool:
    """Return whether `media_type` has members and no text of its own."""
    return media_type in _ARCHIVES


def is_container(media_type: str) -> bool:
    """Return whether `iter_members` supports `media_type`."""
    return _find_iterator_path(media_type) is not None


def _find_iterator_path(media_type: str) -> str | None:
    if media_type.startswith(type_detection.ODF_PREFIX):
        return "containers.office_embeddings.iter_odf_members"
    return _MEMBER_ITERATORS.get(media_type)


def iter_members(
    file: IO[bytes],
    media_type: str,
    settings: ExtractionOptions,
    declare_size: SizeCallback = lambda member_count, byte_count: None,
) -> Iterator[Member]:
    """Yield the direct members of the seekable `file` in a deterministic order.

    If the listing is incomplete, raises `ExtractionError` after the readable members.
    """
    if (iterator_path := _find_iterator_path(media_type)) is None:
        return
    module_name, function_name = iterator_path.rsplit(".", 1)
    iterate = getattr(import_module(f"reshelve.content.{module_name}"), function_name)
    file.seek(0)
    with translate_parser_errors("the container is corrupt"):
        yield from iterate(file, settings, declare_size)
