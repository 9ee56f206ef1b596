"""Outlook pst and ost mailboxes, read with libpff. Each item is converted to an eml."""

import ctypes
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    CHUNK_BYTES,
    SizeCallback,
    open_chunk_stream,
    translate_parser_errors,
)
from reshelve.content.mail import mapi
from reshelve.content.mail.eml_writer import Attachment, serialize_eml
from reshelve.content.mail.message import sanitize_attachment_name
from reshelve.content.mail.mime import build_message_name
from reshelve.errors import format_install_hint

_MAX_ATTACHMENT_DEPTH = 50
_EMBEDDED_MESSAGE, _HEADERS, _MEDIA_TYPE = 5, 0x7D, 0x370E
_CORRUPT_REASON = "the message is corrupt"


def iter_pst_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    try:
        import pypff
    except ImportError:
        raise ExtractionError(
            "unsupported", f"pst requires an optional dependency; {format_install_hint('pst')}"
        ) from None
    store = pypff.file()
    store.open_file_object(file)
    try:
        mail_folders, has_errors = _list_mail_folders(store.root_folder)
        declare_size(sum(message_count for _, _, message_count in mail_folders), 0)
        for path, mail_folder, message_count in mail_folders:
            for index in range(message_count):
                yield from _read_message(path, mail_folder, index)
    finally:
        store.close()
    if has_errors:
        raise ExtractionError("failed", "the mailbox has corrupt directories")


def _list_mail_folders(root: Any) -> tuple[list[tuple[str, Any, int]], bool]:
    """Return (path, mail folder, message count) tuples, and whether any was unreadable."""
    results, has_errors, pending, visited_ids = [], False, [("", root)], set()
    while pending:
        path, mail_folder = pending.pop()
        if mail_folder.identifier in visited_ids:
            continue
        visited_ids.add(mail_folder.identifier)
        try:
            results.append((path, mail_folder, mail_folder.number_of_sub_messages))
        except OSError:
            has_errors = True
        try:
            children = [
                (sanitize_attachment_name(child.name) or "_", child)
                for child in mail_folder.sub_folders
            ]
        except OSError:
            has_errors, children = True, []
        pending += [(f"{path}{name}/", child) for name, child in reversed(children)]
    return results, has_errors


def _read_message(path: str, mail_folder: Any, index: int) -> Iterator[Member]:
    try:
        with translate_parser_errors(_CORRUPT_REASON):
            message = mail_folder.get_sub_message(index)
            properties = _read_properties(message.get_record_set(0))
            name, date = build_message_name(properties.get_subject(), ".eml"), properties.get_date()
    except ExtractionError as error:
        yield Member(path + build_message_name(None, ".eml"), None, error)
        return
    yield Member(path + name, date, open_chunk_stream(_convert_to_eml(message, properties)))


def _read_properties(record_set: Any, charset: str | None = None) -> mapi.Properties:
    values = {
        entry.entry_type: (entry.value_type, partial(_read_entry_data, entry))
        for entry in record_set.entries
    }
    return mapi.Properties(values, charset)


def _read_entry_data(entry: Any) -> bytes:
    return entry.data or b""


def _convert_to_eml(message: Any, properties: mapi.Properties, depth: int = 0) -> Iterator[bytes]:
    try:
        table = message.recipients
        rows = (
            [_read_properties(row, properties.charset) for row in table.record_sets]
            if table
            else []
        )
    except OSError:
        # Fall back to the recipient names in the message properties.
        rows = []
    attachments = _iter_attachments(message, properties.charset, depth)
    return serialize_eml(
        properties.to_mail(rows), properties.get_text(_HEADERS), attachments, depth
    )


def _iter_attachments(message: Any, charset: str | None, depth: int) -> Iterator[Attachment]:
    try:
        attachment_count = message.number_of_attachments
    except OSError:
        yield Attachment("", ExtractionError("failed", "the attachment table is corrupt"))
        return
    for index in range(attachment_count):
        name = ""
        try:
            with translate_parser_errors("the attachment is corrupt"):
                item = message.get_attachment(index)
                properties = _read_properties(item.get_record_set(0), charset)
                name, method = (
                    properties.get_file_name(),
                    properties.get_integer(mapi.ATTACH_METHOD),
                )
                if method == _EMBEDDED_MESSAGE:
                    yield _read_attached_message(item, charset, depth + 1)
                elif method not in mapi.LINK_ATTACH_METHODS:
                    type_and_id = (
                        properties.get_text(_MEDIA_TYPE),
                        properties.get_text(mapi.CONTENT_ID),
                    )
                    yield Attachment(name, _iter_attachment_chunks(item), *type_and_id)
        except ExtractionError as error:
            yield Attachment(name, error)


def _iter_attachment_chunks(attachment: Any) -> Iterator[bytes]:
    for offset in range(0, size := attachment.size, CHUNK_BYTES):
        yield attachment.read_buffer(min(CHUNK_BYTES, size - offset))


def _read_attached_message(attachment: Any, charset: str | None, depth: int) -> Attachment:
    if depth > _MAX_ATTACHMENT_DEPTH:
        raise ExtractionError(
            "too_large", f"message nesting exceeds the depth limit of {_MAX_ATTACHMENT_DEPTH}"
        )
    if not attachment.number_of_sub_items:
        _load_message(attachment)
    if not attachment.number_of_sub_items:
        raise ExtractionError(
            "unsupported", "the installed libpff does not support attached messages"
        )
    message = attachment.get_sub_item(0)
    properties = _read_properties(message.get_record_set(0), charset)
    name = build_message_name(properties.get_subject(), ".eml")
    return Attachment(name, _convert_to_eml(message, properties, depth), is_generated_eml=True)


def _load_message(attachment: Any) -> None:
    """Load the attached message as a sub-item of `attachment`, via a call that pypff lacks."""
    import pypff

    library = ctypes.PyDLL(pypff.__file__)
    if not hasattr(library, "libpff_attachment_get_item"):
        return
    # libpff's handle is the first field of each of pypff's objects.
    handle = ctypes.c_void_p.from_address(id(attachment) + object.__basicsize__)
    item = ctypes.c_void_p()
    if library.libpff_attachment_get_item(handle, ctypes.byref(item), None) != 1:
        raise ExtractionError("failed", "the attached message is corrupt")
    library.libpff_item_free(ctypes.byref(item), None)
