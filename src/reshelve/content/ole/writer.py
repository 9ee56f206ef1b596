"""Serializes one storage of a compound file as a standalone compound file."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from reshelve.content.ole.reader import (
    DIRECTORY_ENTRY,
    MAGIC,
    MINI_STREAM_CUTOFF_BYTES,
    ROOT,
    STORAGE,
    STREAM,
    Entry,
)

_SECTOR_BYTES, _IDS_PER_SECTOR, _IDS_IN_HEADER = 512, 128, 109
_FREE, _END_OF_CHAIN, _FAT_SECTOR, _DIFAT_SECTOR = 0xFFFFFFFF, 0xFFFFFFFE, 0xFFFFFFFD, 0xFFFFFFFC

#: Maps a name to a stream's bytes, a storage's children, or an entry of another compound file.
Tree = Mapping[str, "bytes | Tree | Entry"]


@dataclass
class _Node:
    name: str
    entry_type: int
    clsid: bytes = b""
    size: int = 0
    data: Iterable[bytes] = ()
    start: int = 0
    left: int = _FREE
    right: int = _FREE
    child: int = _FREE

    def to_bytes(self) -> bytes:
        name = self.name.encode("utf-16-le")[:62]
        links = self.left, self.right, self.child
        return DIRECTORY_ENTRY.pack(
            name, len(name) + 2, self.entry_type, 1, *links, self.clsid, self.start, self.size
        )


def build_storage_tree(storage: Entry) -> dict[str, bytes | Tree | Entry]:
    return {entry.name: entry for entry in storage.children.values()}


def serialize_compound_file(tree: Tree, clsid: bytes = b"") -> Iterator[bytes]:
    root = _Node("Root Entry", ROOT, clsid)
    nodes = [root]
    root.child = _append_children(tree, nodes)
    mini_streams = [
        node for node in nodes if node.entry_type == STREAM and node.size < MINI_STREAM_CUTOFF_BYTES
    ]
    regular_streams = [
        node
        for node in nodes
        if node.entry_type == STREAM and node.size >= MINI_STREAM_CUTOFF_BYTES
    ]
    mini_fat: list[int] = []
    for node in mini_streams:
        node.start = _allocate_chain(mini_fat, node.size, 64)
    root.size = 64 * len(mini_fat)

    fat: list[int] = []
    directory_start = _allocate_chain(fat, len(nodes) * DIRECTORY_ENTRY.size)
    mini_fat_start = _allocate_chain(fat, 4 * len(mini_fat))
    for node in (root, *regular_streams):
        node.start = _allocate_chain(fat, node.size)
    # The FAT must also cover its own sectors and the DIFAT sectors.
    data_sector_count, fat_sector_count, difat_sector_count = len(fat), 0, 0
    while (
        fat_sector_count * _IDS_PER_SECTOR
        < data_sector_count + fat_sector_count + difat_sector_count
    ):
        fat_sector_count += 1
        difat_sector_count = _divide_rounding_up(
            max(fat_sector_count - _IDS_IN_HEADER, 0), _IDS_PER_SECTOR - 1
        )
    fat += [_FAT_SECTOR] * fat_sector_count + [_DIFAT_SECTOR] * difat_sector_count
    fat_sectors, difat_start = (
        range(data_sector_count, data_sector_count + fat_sector_count),
        data_sector_count + fat_sector_count,
    )

    yield MAGIC + struct.pack("<16x5H10x", 0x3E, 3, 0xFFFE, 9, 6)
    yield struct.pack("<II4xI", fat_sector_count, directory_start, MINI_STREAM_CUTOFF_BYTES)
    yield struct.pack("<II", mini_fat_start, _divide_rounding_up(len(mini_fat), _IDS_PER_SECTOR))
    yield struct.pack(
        "<II", difat_start if difat_sector_count else _END_OF_CHAIN, difat_sector_count
    )
    yield _pack_sector_ids(fat_sectors[:_IDS_IN_HEADER], _IDS_IN_HEADER)
    yield b"".join(node.to_bytes() for node in nodes)
    yield DIRECTORY_ENTRY.pack(b"", 0, 0, 0, _FREE, _FREE, _FREE, b"", 0, 0) * (-len(nodes) % 4)
    yield _pack_sector_ids(mini_fat, _IDS_PER_SECTOR)
    for node in mini_streams:
        yield from chain(node.data, [bytes(-node.size % 64)])
    yield bytes(-root.size % _SECTOR_BYTES)
    for node in regular_streams:
        yield from chain(node.data, [bytes(-node.size % _SECTOR_BYTES)])
    yield _pack_sector_ids(fat, _IDS_PER_SECTOR)
    for index in range(difat_sector_count):
        sector_ids = fat_sectors[_IDS_IN_HEADER + index * (_IDS_PER_SECTOR - 1) :][
            : _IDS_PER_SECTOR - 1
        ]
        next_sector = difat_start + index + 1 if index + 1 < difat_sector_count else _END_OF_CHAIN
        yield _pack_sector_ids(sector_ids, _IDS_PER_SECTOR - 1) + struct.pack("<I", next_sector)


def _append_children(tree: Tree, nodes: list[_Node]) -> int:
    """Append the children in `tree` to `nodes` as a binary search tree; return its root index."""
    first_index = len(nodes)
    names = sorted(tree, key=lambda name: (len(name), name.upper()))
    nodes += [_Node(name, STORAGE) for name in names]
    for node in nodes[first_index:]:
        item = tree[node.name]
        if isinstance(item, bytes):
            node.entry_type, node.size, node.data = STREAM, len(item), [item]
        elif not isinstance(item, Entry):
            node.child = _append_children(item, nodes)
        elif item.is_stream:
            node.entry_type, node.size, node.data = (
                STREAM,
                item.get_validated_size(),
                item.iter_chunks(),
            )
        else:
            node.clsid, node.child = item.clsid, _append_children(build_storage_tree(item), nodes)
    return _build_balanced_tree(nodes, first_index, first_index + len(names))


def _build_balanced_tree(nodes: list[_Node], start: int, end: int) -> int:
    if start == end:
        return _FREE
    middle = (start + end) // 2
    nodes[middle].left = _build_balanced_tree(nodes, start, middle)
    nodes[middle].right = _build_balanced_tree(nodes, middle + 1, end)
    return middle


def _divide_rounding_up(size: int, unit: int) -> int:
    return -(-size // unit)


def _allocate_chain(fat: list[int], size: int, sector_size: int = _SECTOR_BYTES) -> int:
    """Append a chain for `size` bytes to `fat` and return its first sector."""
    if not size:
        return _END_OF_CHAIN
    start = len(fat)
    fat += [*range(start + 1, start + _divide_rounding_up(size, sector_size)), _END_OF_CHAIN]
    return start


def _pack_sector_ids(sector_ids: list[int] | range, multiple: int) -> bytes:
    """Pack `sector_ids`, padded with free-sector markers to a count divisible by `multiple`."""
    return struct.pack(f"<{len(sector_ids)}I", *sector_ids) + b"\xff" * (
        -len(sector_ids) % multiple * 4
    )
