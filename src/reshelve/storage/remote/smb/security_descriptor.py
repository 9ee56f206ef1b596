"""Windows security descriptors: [MS-DTYP] 2.4."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from reshelve.storage.acls import RemoteAcl

_EVERYONE = bytes.fromhex("010100000000000100000000")
#: The system itself and the administrators, who can read anything anyway.
_ALMIGHTY = {
    bytes.fromhex(sid) for sid in ("010100000000000512000000", "01020000000000052000000020020000")
}
_FOR_FILES, _FOR_FOLDERS, _NOT_FOR_ITSELF, _INHERITED = 0x1, 0x2, 0x8, 0x10
_HANDED_DOWN = {1: "default:files:", 2: "default:folders:", 3: "default:"}
#: Whether each type of entry denies. The last two have a condition, which is not read.
_DENIES = {0x0: False, 0x1: True, 0x9: False, 0xA: True}
_ALL, _FULL_CONTROL = 0x1000_0000, 0x1F_01FF
#: Each with its generic right.
_RIGHTS = {
    "r": 0x8000_0001,
    "w": 0x4000_0006,
    "x": 0x2000_0020,
    "d": 0x1_0000,
    "p": 0x4_0000,
    "o": 0x8_0000,
}
_HEAD = struct.Struct("<BxHIIII")


class Principal(NamedTuple):
    #: `user`, `group`, or `sid` where the server does not know it.
    kind: str
    name: str


class _Rule(NamedTuple):
    denies: bool
    flags: int
    mask: int
    sid: bytes


def sid_text(sid: bytes) -> str:
    numbers = (number for (number,) in struct.iter_unpack("<I", sid[8:]))
    return "-".join(map(str, ("S", sid[0], int.from_bytes(sid[2:8]), *numbers)))


def _sid_at(data: bytes, at: int) -> bytes:
    return data[at : at + 8 + 4 * data[at + 1]] if at else b""


def owner_in(descriptor: bytes) -> bytes:
    return _sid_at(descriptor, _HEAD.unpack_from(descriptor)[2])


def _rules(descriptor: bytes) -> Iterator[_Rule]:
    if not (at := _HEAD.unpack_from(descriptor)[5]):
        # No list at all, unlike an empty one, lets everybody do everything.
        yield _Rule(False, 0, _FULL_CONTROL, _EVERYONE)
        return
    (count,) = struct.unpack_from("<H", descriptor, at + 4)
    at += 8
    for _ in range(count):
        kind, flags, size, mask = struct.unpack_from("<BBHI", descriptor, at)
        if kind in _DENIES:
            yield _Rule(_DENIES[kind], flags, mask, _sid_at(descriptor, at + 8))
        at += size


def access_in(descriptor: bytes, named: Callable[[bytes], Principal]) -> RemoteAcl:
    explicit: dict[str, None] = {}
    inherited: dict[str, None] = {}
    for denies, flags, mask, sid in _rules(descriptor):
        rights = "".join(sign if mask & (bits | _ALL) else "-" for sign, bits in _RIGHTS.items())
        who = ":".join(Principal("other", "") if sid == _EVERYONE else named(sid))
        text, into = (
            f"{'deny:' * denies}{who}:{rights}",
            inherited if flags & _INHERITED else explicit,
        )
        if not flags & _NOT_FOR_ITSELF:
            into[text] = None
        if scope := _HANDED_DOWN.get(flags & (_FOR_FILES | _FOR_FOLDERS)):
            into[scope + text] = None
    sids = (_sid_at(descriptor, at) for at in _HEAD.unpack_from(descriptor)[2:4])
    owner, group = (named(sid).name if sid else None for sid in sids)
    return RemoteAcl(owner, group, tuple(explicit), tuple(inherited))


def only_for(owner: bytes, is_folder: bool) -> bytes:
    """A descriptor whose list has one entry, and inherits none."""
    flags = (_FOR_FILES | _FOR_FOLDERS) * is_folder
    rule = struct.pack("<BBHI", 0, flags, 8 + len(owner), _FULL_CONTROL) + owner
    head = _HEAD.pack(1, 0x9004, 0, 0, 0, _HEAD.size)
    return head + struct.pack("<BxHH2x", 2, 8 + len(rule), 1) + rule


def has_other_readers(descriptor: bytes, owner: bytes) -> bool:
    # A share that keeps no lists says that everybody is the owner.
    return owner == _EVERYONE or any(
        mask & (_RIGHTS["r"] | _ALL) and sid != owner and sid not in _ALMIGHTY
        for denies, flags, mask, sid in _rules(descriptor)
        if not denies and not flags & _NOT_FOR_ITSELF
    )
