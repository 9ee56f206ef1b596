"""SMB 2 requests and replies: [MS-SMB2] 2.2, with the structures of [MS-FSCC] 2.4.

smbprotocol makes an object of every field, which takes longer than a small file does to arrive.
"""

import errno
import struct
from collections.abc import Iterator
from typing import NamedTuple

from reshelve.storage.remote.client import (
    DIRECTORY_MODE,
    FILE_MODE,
    LINK_MODE,
    Entry,
    build_os_error,
)
from reshelve.storage.remote.smb.statuses import error_for

READ_DATA, WRITE_DATA, READ_ATTRIBUTES, WRITE_ATTRIBUTES = 0x1, 0x2, 0x80, 0x100
DELETE, READ_CONTROL, WRITE_DAC = 0x1_0000, 0x2_0000, 0x4_0000
A_FOLDER, NO_FOLDER, LINK_ITSELF = 0x1, 0x40, 0x20_0000
WRITE = 9
#: Where a message goes on after its header.
BODY = 64

_IS_FOLDER, _IS_REPARSE_POINT = 0x10, 0x400
_STANDS_FOR_A_NAME, _DFS_TAGS = 0x2000_0000, (0x8000_000A, 0x8000_0012)
_EXISTING, _NEW = 1, 2
_1970 = 116_444_736_000_000_000
_CREATE = struct.Struct("<HBBIQQIIIIIHHII")
_FACTS = struct.Struct("<q8xqq8xQI")
_LISTED = struct.Struct("<I4xq8xqqQ8xIII4xQ")


class Request(NamedTuple):
    command: int
    #: The body is these two, with a file's handle between them if there is an `after`.
    before: bytes
    after: bytes | None = None
    #: The most bytes that it moves, either way.
    payload: int = 0


class Reply(NamedTuple):
    status: int
    #: With its header, from whose start all offsets count.
    data: bytes

    def checked(self) -> bytes:
        if self.status:
            raise error_for(self.status)
        return self.data

    def handle(self) -> bytes:
        return self.checked()[BODY + 64 : BODY + 80]

    def buffer(self) -> bytes:
        """What a query has found."""
        start, length = struct.unpack_from("<HI", self.checked(), BODY + 2)
        return self.data[start : start + length]

    def content(self) -> bytes:
        start, length = struct.unpack_from("<BxI", self.checked(), BODY + 2)
        return self.data[start : start + length]

    def output(self) -> bytes:
        start, length = struct.unpack_from("<II", self.checked(), BODY + 32)
        return self.data[start : start + length]

    def written(self) -> int:
        return int.from_bytes(self.checked()[BODY + 4 : BODY + 8], "little")

    def is_reparse_point(self) -> bool:
        return bool(_FACTS.unpack_from(self.checked(), BODY + 8)[4] & _IS_REPARSE_POINT)

    def entry(self, name: bytes = b"", inode: int = 0, tag: int = 0) -> Entry:
        """The file, as opening or closing it shows."""
        created, written, changed, size, attributes = _FACTS.unpack_from(self.checked(), BODY + 8)
        return _entry(name, created, written, changed, size, attributes, tag, inode)


def _entry(
    name: bytes, created: int, written: int, changed: int, size: int, flags: int, tag: int, id: int
) -> Entry:
    # Deduplicated and archived files are reparse points too, and are read as any file is.
    is_link = flags & _IS_REPARSE_POINT and (tag & _STANDS_FOR_A_NAME or tag in _DFS_TAGS)
    mode = LINK_MODE if is_link else DIRECTORY_MODE if flags & _IS_FOLDER else FILE_MODE
    link = "another share" if is_link and tag in _DFS_TAGS else None
    born = (created - _1970) * 100 if created > 0 else None
    times = (written - _1970) * 100, (changed - _1970) * 100, born
    return Entry(name, mode, size, *times, id, link=link)


def entries_in(listed: bytes) -> Iterator[Entry]:
    at = 0
    while True:
        step, created, written, changed, size, flags, length, tag, id = _LISTED.unpack_from(
            listed, at
        )
        raw = listed[at + _LISTED.size : at + _LISTED.size + length]
        name = raw.decode("utf-16-le", "surrogatepass").encode("utf-8", "surrogatepass")
        if name not in (b".", b".."):
            yield _entry(name, created, written, changed, size, flags, tag, id)
        if not step:
            return
        at += step


def _spelt(path: bytes) -> bytes:
    try:
        # One would lead to another folder, and the other to a hidden stream of another file.
        if b"\\" not in path and b":" not in path:
            text = path.rstrip(b"/").replace(b"/", b"\\").decode("utf-8", "surrogatepass")
            if len(name := text.encode("utf-16-le", "surrogatepass")) < 2**16:
                return name
    except UnicodeError:
        pass
    raise build_os_error(errno.EINVAL, "the share allows no such name")


def opening(path: bytes, access: int, options: int = 0, *, new: bool = False) -> Request:
    """Others may go on using a file that exists. One that is new, they may only delete."""
    name, shared, disposition = _spelt(path), 4 if new else 7, _NEW if new else _EXISTING
    wanted = access | READ_ATTRIBUTES, 0, shared, disposition, options
    head = _CREATE.pack(57, 0, 0, 2, 0, 0, *wanted, BODY + _CREATE.size, len(name), 0, 0)
    return Request(5, head + (name or b"\0"))


def reopening(request: Request) -> Request:
    """For a file that `request` has opened, and may have made."""
    *before, _, options, at, length, _, _ = _CREATE.unpack_from(request.before)
    head = _CREATE.pack(*before, _EXISTING, options, at, length, 0, 0)
    return request._replace(before=head + request.before[_CREATE.size :])


def joining(share: str) -> Request:
    name = share.encode("utf-16-le")
    return Request(3, struct.pack("<HHHH", 9, 0, BODY + 8, len(name)) + name)


#: Its reply describes the file.
CLOSE = Request(6, struct.pack("<HHI", 24, 1, 0), b"")


def reading(at: int, length: int) -> Request:
    return Request(8, struct.pack("<HBBIQ", 49, BODY + 16, 0, length, at), bytes(17), length)


def writing(at: int, data: bytes) -> Request:
    head = struct.pack("<HHIQ", 49, BODY + 48, len(data), at)
    return Request(WRITE, head, bytes(16) + data, len(data))


def exchanging(data: bytes, most: int) -> Request:
    """Write to a named pipe, and read its answer."""
    tail = struct.pack("<8I", BODY + 56, len(data), 0, 0, 0, most, 1, 0)
    return Request(11, struct.pack("<HHI", 57, 0, 0x11C017), tail + data, most)


def listing(most: int) -> Request:
    tail = struct.pack("<HHI", BODY + 32, 2, most) + "*".encode("utf-16-le")
    return Request(14, struct.pack("<HBBI", 33, 38, 0, 0), tail, most)


def _asking(kind: int, what: int, most: int, parts: int = 0) -> Request:
    head = struct.pack("<HBBIHHIII", 41, kind, what, most, 0, 0, 0, parts, 0)
    return Request(16, head, b"\0", most)


#: Owner, group and the list that grants access. No list is longer than this.
SECURITY = _asking(3, 0, 1 << 16, 0x7)
FILE_ID, REPARSE_TAG = _asking(1, 6, 8), _asking(1, 35, 8)


def _setting(kind: int, what: int, data: bytes, parts: int = 0) -> Request:
    head = struct.pack("<HBBIHHI", 33, kind, what, len(data), BODY + 32, 0, parts)
    return Request(17, head, data, len(data))


DELETING = _setting(1, 13, b"\1")


def dating(mtime: int) -> Request:
    return _setting(1, 4, struct.pack("<4q8x", 0, 0, max(mtime // 100 + _1970, 1), 0))


def renaming(path: bytes, replace: bool) -> Request:
    name = _spelt(path)
    return _setting(1, 10, (struct.pack("<?15xI", replace, len(name)) + name).ljust(24, b"\0"))


def securing(descriptor: bytes) -> Request:
    return _setting(3, 0, descriptor, 0x4)
