"""Word 97 to 2003 formatting that affects the text: list numbers and tracked deletions."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from reshelve.content.readers.list_numbers import ListCounters, ListLevel

STYLE_SHEET, CHARACTERS, PARAGRAPHS, LISTS, LIST_OVERRIDES = 1, 12, 13, 73, 74
DELETED, LIST_LEVEL, LIST_OVERRIDE, TABLE = 0x0800, 0x260A, 0x460B, 0xD608
NUMBER_STYLES = {1: "upperRoman", 2: "lowerRoman", 3: "upperLetter", 4: "lowerLetter", 5: "ordinal"}
NUMBER_STYLES |= {22: "decimalZero", 23: "bullet", 255: "none"}
PAGE_BYTES = 512


class WordFile(NamedTuple):
    main: bytes
    table: bytes

    def get_structure_range(self, structure_index: int) -> tuple[int, int]:
        return struct.unpack_from("<II", self.main, 154 + 8 * structure_index)

    def get_structure(self, structure_index: int) -> bytes:
        start, size = self.get_structure_range(structure_index)
        return self.table[start : start + size]

    def iter_pages(self, structure_index: int) -> Iterator[bytes]:
        page_table = self.get_structure(structure_index)
        page_count = max(len(page_table) - 4, 0) // 8
        for page in (
            struct.unpack_from(f"<{page_count}I", page_table, 4 * page_count + 4)
            if page_count
            else ()
        ):
            yield self.main[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]


@lru_cache(maxsize=1024)
def _parse_properties(data: bytes) -> dict[int, int]:
    """Return the one- and two-byte property modifiers in `data`, keyed by opcode."""
    properties, offset = {}, 0
    while offset + 3 <= len(data):
        opcode, offset = data[offset] | data[offset + 1] << 8, offset + 2
        size = (1, 1, 2, 4, 2, 2, 1 + data[offset], 3)[opcode >> 13]
        if opcode == TABLE:
            size = 1 + int.from_bytes(data[offset : offset + 2], "little")
        elif size <= 2:
            properties[opcode] = int.from_bytes(data[offset : offset + size], "little")
        offset += size
    return properties


def find_deletion_boundaries(file: WordFile) -> list[int]:
    """Return sorted offsets that alternate between the start and the end of deleted text."""
    boundaries: set[int] = set()
    for page in file.iter_pages(CHARACTERS):
        if b"\0\x08\x81" in page or b"\0\x08\x01" in page:
            run_count = page[-1]
            offsets = struct.unpack_from(f"<{run_count + 1}I", page)
            for run_index, word_offset in enumerate(page[4 * run_count + 4 :][:run_count]):
                offset = 2 * word_offset + 1
                if (
                    word_offset
                    and _parse_properties(page[offset : offset + page[offset - 1]]).get(DELETED, 0)
                    & 1
                ):
                    boundaries ^= {offsets[run_index], offsets[run_index + 1]}
    return sorted(boundaries)


class ListNumbering:
    def __init__(self, file: WordFile) -> None:
        self._counters = ListCounters()
        #: Per list override: the list ID, its levels, and the levels to restart on first use.
        self._overrides: list[tuple[int, dict[int, ListLevel], list[int]]] = []
        if file.get_structure(LISTS) and file.get_structure(LIST_OVERRIDES):
            self._read_overrides(file.get_structure(LIST_OVERRIDES), _parse_list_definitions(file))

    def __bool__(self) -> bool:
        return any(
            level.style != "bullet"
            for override in self._overrides
            for level in override[1].values()
        )

    def format_next_number(self, override: int, depth: int) -> str:
        if not 0 < override <= len(self._overrides):
            return ""
        list_id, levels, restarts = self._overrides[override - 1]
        while restarts:
            self._counters.restart_level(list_id, restarts.pop())
        return self._counters.format_next_number(list_id, levels, depth)

    def _read_overrides(self, data: bytes, definitions: dict[int, dict[int, ListLevel]]) -> None:
        (override_count,) = struct.unpack_from("<I", data)
        offset = 4 + 16 * override_count
        for list_id, level_count in struct.iter_unpack("<I8xB3x", data[4:offset]):
            levels, restarts = dict(definitions.get(list_id, {})), []
            offset += 4
            for _ in range(level_count):
                start, flags = struct.unpack_from("<iB", data, offset)
                offset, depth = offset + 8, flags & 15
                if flags & 0x20:
                    levels[depth], offset = _parse_level(data, offset)
                elif flags & 0x10 and depth in levels:
                    levels[depth] = levels[depth]._replace(start=start)
                if flags & 0x10:
                    restarts.append(depth)
            self._overrides.append((list_id, levels, restarts))


def _parse_list_definitions(file: WordFile) -> dict[int, dict[int, ListLevel]]:
    start = file.get_structure_range(LISTS)[0] + 2
    offset = start + 28 * struct.unpack_from("<H", file.table, start - 2)[0]
    definitions: dict[int, dict[int, ListLevel]] = {}
    for list_id, flags in struct.iter_unpack("<I22xBx", file.table[start:offset]):
        levels = definitions[list_id] = {}
        for depth in range(1 if flags & 1 else 9):
            levels[depth], offset = _parse_level(file.table, offset)
    return definitions


def _parse_level(data: bytes, offset: int) -> tuple[ListLevel, int]:
    """Parse the list level at `offset`; return it and its end offset."""
    start, style, flags, character_size, paragraph_size, restart = struct.unpack_from(
        "<iBB18xBBBx", data, offset
    )
    offset += 28 + character_size + paragraph_size + 2
    end = offset + 2 * struct.unpack_from("<H", data, offset - 2)[0]
    text = data[offset:end].decode("utf-16-le", "replace")
    pattern = re.sub("[\0-\x08]", lambda depth: f"%{ord(depth[0]) + 1}", text)
    restart_limit = restart if flags & 8 else None
    return ListLevel(
        start, NUMBER_STYLES.get(style, "decimal"), pattern, bool(flags & 4), restart_limit
    ), end


def _parse_styles(data: bytes) -> dict[int, dict[int, int]]:
    """Return the properties of each paragraph style, including inherited ones."""
    header_size, style_count, base_size = struct.unpack_from("<3H", data)
    offset, declared_styles = 2 + header_size, {}
    for style_index in range(style_count):
        start, offset = offset + 2, offset + 2 + struct.unpack_from("<H", data, offset)[0]
        if (
            offset > start
            and (type_and_base := struct.unpack_from("<H", data, start + 2)[0]) & 15 == 1
        ):
            start += base_size + 4 + 2 * struct.unpack_from("<H", data, start + base_size)[0]
            size = int.from_bytes(data[start : start + 2], "little")
            declared_styles[style_index] = (
                type_and_base >> 4,
                _parse_properties(data[start + 4 : start + 2 + size]),
            )

    def resolve_style(style_index: int, depth: int = 0) -> dict[int, int]:
        if style_index not in declared_styles or depth > 16:
            return {}
        return (
            resolve_style(declared_styles[style_index][0], depth + 1)
            | declared_styles[style_index][1]
        )

    return {style_index: resolve_style(style_index) for style_index in declared_styles}


def find_list_items(file: WordFile) -> tuple[ListNumbering, dict[int, tuple[int, int]]]:
    """Return the numbering and a map from each list item's offset to its (override, level)."""
    numbering, items = ListNumbering(file), {}
    styles = _parse_styles(file.get_structure(STYLE_SHEET)) if numbering else {}
    for page in file.iter_pages(PARAGRAPHS) if numbering else ():
        paragraph_count = page[-1]
        word_offsets = page[4 * paragraph_count + 4 :: 13]
        for offset, word_offset in zip(
            struct.unpack_from(f"<{paragraph_count}I", page), word_offsets, strict=False
        ):
            position = 2 * word_offset + 1
            position, size = (
                (position, 2 * page[position - 1] - 1)
                if page[position - 1]
                else (position + 1, 2 * page[position])
            )
            style = styles.get(int.from_bytes(page[position : position + 2], "little"), {})
            properties = (
                style | _parse_properties(page[position + 2 : position + size])
                if word_offset
                else {}
            )
            if override := properties.get(LIST_OVERRIDE):
                items[offset] = override, properties.get(LIST_LEVEL, 0)
    return numbering, items
