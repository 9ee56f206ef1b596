"""Outlook's msg files."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

from reshelve.content import ExtractionError, ExtractionOptions, Member
from reshelve.content.containers.streams import (
    SizeCallback,
    open_chunk_stream,
    translate_parser_errors,
)
from reshelve.content.mail import mapi
from reshelve.content.mail.message import Mail
from reshelve.content.mail.mime import build_message_name
from reshelve.content.ole.reader import CompoundFile, Entry
from reshelve.content.ole.writer import build_storage_tree, serialize_compound_file

_PROPERTIES_STREAM, _NAMED_PROPERTIES, _VALUE_PREFIX = (
    "__properties_version1.0",
    "__nameid_version1.0",
    "__substg1.0_",
)
# The header size of the properties stream depends on the type of its parent object.
_TOP_HEADER_BYTES, _NESTED_HEADER_BYTES, _ROW_HEADER_BYTES = 32, 24, 8


def read_msg(file: IO[bytes]) -> Mail:
    """Parse the headers and bodies of `file`. RTF is used only if there is no text or HTML body."""
    with translate_parser_errors("the message is corrupt"):
        root = CompoundFile(file).root
        message = _read_properties(root, _TOP_HEADER_BYTES)
        rows = (row for name, row in root.children.items() if name.startswith("__recip"))
        mail = message.to_mail(
            _read_properties(row, _ROW_HEADER_BYTES, message.charset) for row in rows
        )
    for name, row in root.children.items():
        if name.startswith("__attach"):
            # `iter_msg_members` reports a corrupt attachment.
            with suppress(ExtractionError), translate_parser_errors("the attachment is corrupt"):
                attachment = _read_properties(row, _ROW_HEADER_BYTES, message.charset)
                mail.attachments.append(
                    (attachment.get_file_name(), attachment.get_text(mapi.CONTENT_ID) or "")
                )
    return mail


def iter_msg_members(
    file: IO[bytes], settings: ExtractionOptions, declare_size: SizeCallback
) -> Iterator[Member]:
    root = CompoundFile(file).root
    rows = [row for name, row in root.children.items() if name.startswith("__attach")]
    charset = _read_properties(root, _TOP_HEADER_BYTES).charset if rows else None
    for row in rows:
        try:
            yield from _read_attachment(row, root, charset)
        except ExtractionError as error:
            yield Member("", None, error)


def _read_attachment(row: Entry, root: Entry, charset: str | None) -> Iterator[Member]:
    attachment = _read_properties(row, _ROW_HEADER_BYTES, charset)
    name, modified = attachment.get_file_name(), attachment.get_datetime(mapi.MODIFIED)
    if data := row.children.get(_VALUE_PREFIX + "37010102"):
        yield Member(name, modified, open_chunk_stream(data.iter_chunks()))
    elif (storage := row.children.get(_VALUE_PREFIX + "3701000d")) is None:
        if attachment.get_integer(mapi.ATTACH_METHOD) not in mapi.LINK_ATTACH_METHODS:
            yield Member(
                name, modified, ExtractionError("failed", "the attachment's content is missing")
            )
    elif properties_stream := storage.children.get(_PROPERTIES_STREAM):
        nested_properties, values = (
            _read_properties(storage, _NESTED_HEADER_BYTES, charset),
            properties_stream.read(),
        )
        # A standalone message needs a longer header and the parent's named properties.
        tree = build_storage_tree(storage) | {
            properties_stream.name: values[:_NESTED_HEADER_BYTES]
            + bytes(8)
            + values[_NESTED_HEADER_BYTES:]
        }
        if _NAMED_PROPERTIES not in storage.children:
            tree[_NAMED_PROPERTIES] = root.children.get(_NAMED_PROPERTIES, {})
        name = build_message_name(
            name.removesuffix(".msg") or nested_properties.get_subject(), ".msg"
        )
        yield Member(
            name,
            nested_properties.get_date(),
            open_chunk_stream(serialize_compound_file(tree, root.clsid)),
        )
    else:
        from reshelve.content.ole.embedded_objects import unwrap_storage

        for member in unwrap_storage(storage, name):
            yield member._replace(modified=modified)


def _read_properties(
    storage: Entry, header_size: int, charset: str | None = None
) -> mapi.Properties:
    values: dict[int, tuple[int, Callable[[], bytes]]] = {}
    if properties_stream := storage.children.get(_PROPERTIES_STREAM):
        rows = properties_stream.read()[header_size:]
        for property_type, key, value in struct.iter_unpack(
            "<HH4x8s", rows[: len(rows) // 16 * 16]
        ):
            if property_type not in (mapi.PT_STRING8, mapi.PT_UNICODE, mapi.PT_BINARY):
                values[key] = property_type, partial(bytes, value)
    for name, entry in storage.children.items():
        tag = name.removeprefix(_VALUE_PREFIX)
        if len(tag) == 8 and entry.size and not tag.strip("0123456789abcdef"):
            values[int(tag[:4], 16)] = int(tag[4:], 16), entry.read
    return mapi.Properties(values, charset)
