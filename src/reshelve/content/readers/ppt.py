"""PowerPoint 97 to 2003: all text records, including those from earlier incremental saves."""

import re
import struct
from collections import Counter
from collections.abc import Iterator

from reshelve.content.ole.reader import CompoundFile
from reshelve.content.readers import (
    DAMAGED_REASON,
    EncryptedDocumentError,
    ExtractionState,
    UnsupportedVariantError,
    office_art,
)
from reshelve.content.readers.properties import read_property_sets

DOCUMENT, MASTER, HEADERS, SHAPE = 1000, 1016, 4057, 0xF004
UTF16_TEXT, BYTE_TEXT, STRING, BINARY_TAG, PLACEHOLDER = 4000, 4008, 4026, 5003, 3011
DIRECTORY, LIST, LIST_ENTRY, SLIDES, MASTERS = 6002, 4080, 1011, 0, 1
#: Fonts and styles, and the image index.
NON_TEXT_RECORDS = {1010, 0xF000}
#: Placeholders on a master that only contain prompts such as "Click to edit".
PROMPT_PLACEHOLDERS = b"\1\2\3\4\5\6"
OBJECT = b"\0\x11\x10"
ENCRYPTED = b"\xdf\xc4\xd1\xf3"
_HEADER = struct.Struct("<HHI")
_BREAKS = str.maketrans("\r\x0b", "\n\n")
_INTERNAL = re.compile(r"___PPT|\*$")


def read_ppt(state: ExtractionState) -> None:
    root = CompoundFile(state.file).root
    streams = root.children.get("pp97_dualstorage", root).children
    user_stream = streams["current user"].read() if "current user" in streams else b""
    if user_stream[12:16] == ENCRYPTED or "encryptedsummary" in streams:
        raise EncryptedDocumentError
    data = streams["powerpoint document"].read() if "powerpoint document" in streams else b""
    if "pp97_dualstorage" not in root.children and (not data or "header" in streams):
        raise UnsupportedVariantError
    slide_count = _PresentationReader(state, data).read_slides()
    read_property_sets(state, root)
    state.result.pages = slide_count
    office_art.read_shapes(state, data)
    if "pictures" in streams:
        office_art.read_images(state, streams["pictures"].read())
    if OBJECT in data:
        state.extract_members()


def _parse_persist_directory(data: bytes) -> Iterator[tuple[int, int]]:
    numbers = (number for (number,) in struct.iter_unpack("<I", data[: len(data) // 4 * 4]))
    for entry in numbers:
        first_id = entry & 0xFFFFF
        yield from zip(range(first_id, first_id + (entry >> 20)), numbers, strict=False)


class _PresentationReader:
    def __init__(self, state: ExtractionState, data: bytes) -> None:
        self.state, self.data = state, data
        self.footers: list[str] = []
        #: For each of the slide and master lists, maps a slide ID to its persist directory ID.
        self.slide_lists: dict[int, dict[int, int]] = {}

    def read_slides(self) -> int:
        """Write the text of all records and return the slide count."""
        data, offset = self.data, 0
        directory: dict[int, int] = {}
        texts: dict[int, str] = {}
        while offset + 8 <= len(data):
            flags, record_type, size = _HEADER.unpack_from(data, offset)
            start, offset = offset + 8, offset + 8 + size
            if offset > len(data):
                self.state.record_error("failed", DAMAGED_REASON)
            elif record_type == DIRECTORY:
                directory.update(_parse_persist_directory(data[start:offset]))
            if flags & 15 == 15:
                texts[start - 8] = "".join(
                    self.collect_texts(start, min(offset, len(data)), record_type)
                )
                self.state.write_text(texts[start - 8])
        # Repeat footer and master text once for each slide that displays it.
        slide_offsets = [
            directory.get(persist_id, 0) for persist_id in self.slide_lists.get(SLIDES, {}).values()
        ]
        master_use_counts = Counter(
            int.from_bytes(data[offset + 28 : offset + 32], "little") for offset in slide_offsets
        )
        for master, persist_id in self.slide_lists.get(MASTERS, {}).items():
            self.state.write_text(
                texts.get(directory.get(persist_id, -1), "") * (master_use_counts[master] - 1)
            )
        self.state.write_text("".join(dict.fromkeys(self.footers)) * (len(slide_offsets) - 1))
        return len(slide_offsets)

    def collect_texts(self, offset: int, end: int, parent_type: int) -> list[str]:
        data, texts, is_prompt = self.data, [], False
        # Containers are entered by skipping their headers, which avoids recursion.
        headers_end = 0
        persist_ids: dict[int, int] = {}
        while offset + 8 <= end:
            flags, record_type, size = _HEADER.unpack_from(data, offset)
            offset += 8
            if flags & 15 == 15 or record_type == BINARY_TAG:
                if record_type == SHAPE:
                    is_prompt = False
                elif record_type == LIST:
                    persist_ids = self.slide_lists[flags >> 4] = {}
                elif record_type == HEADERS and parent_type == DOCUMENT:
                    headers_end = offset + size
                elif record_type in NON_TEXT_RECORDS or (
                    record_type == BINARY_TAG and not self.is_record_sequence(offset, size)
                ):
                    offset += size
                continue
            if record_type == PLACEHOLDER:
                is_prompt = size > 4 and data[offset + 4 : offset + 5] in PROMPT_PLACEHOLDERS
            elif record_type == LIST_ENTRY:
                persist_id, slide_id = struct.unpack_from("<I8xI", data, offset)
                persist_ids[slide_id] = persist_id
            elif record_type in (UTF16_TEXT, BYTE_TEXT, STRING) and not is_prompt:
                encoding = "latin-1" if record_type == BYTE_TEXT else "utf-16-le"
                text = data[offset : offset + size].decode(encoding, "replace").translate(_BREAKS)
                if offset < headers_end:
                    self.footers.append(text + "\n")
                if _INTERNAL.match(text):
                    pass
                elif (
                    record_type == STRING
                    and parent_type in (MASTER, DOCUMENT)
                    and offset >= headers_end
                ):
                    self.state.write_metadata(text if parent_type == DOCUMENT else "")
                else:
                    texts.append(text + "\n")
            offset += size
        return texts

    def is_record_sequence(self, offset: int, size: int) -> bool:
        """Return whether a binary tag contains records (as for comments) and not arbitrary data."""
        end = min(offset + size, len(self.data))
        while offset + 8 <= end:
            offset += 8 + _HEADER.unpack_from(self.data, offset)[2]
        return offset == end
