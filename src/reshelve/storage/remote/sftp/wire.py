"""Version 3 of SFTP, which every server speaks: draft-ietf-secsh-filexfer-02.

paramiko's own client waits for each reply, and cannot be shared by threads.
"""

import errno
import itertools
import stat
import struct
from collections.abc import Iterator

import paramiko

from reshelve.storage.acls import RemoteAcl
from reshelve.storage.remote.client import ConnectionLostError, Entry, build_os_error
from reshelve.storage.remote.multiplexer import Line, Pending
from reshelve.storage.spelling import decode_path

OPEN, CLOSE, READ, WRITE, LSTAT, FSTAT, SETSTAT = range(3, 10)
OPENDIR, READDIR, REMOVE, MKDIR, RMDIR = range(11, 16)
RENAME, READLINK, EXTENDED = 18, 19, 200
_VERSION, _STATUS = 2, 101
_AT_THE_END = 1
_ERRORS = {2: errno.ENOENT, 3: errno.EACCES, 8: errno.ENOTSUP}
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES, _HAS_MORE = 0x1, 0x2, 0x4, 0x8, 0x8000_0000
#: No request has this number, and the greeting has none.
_GREETING = -1

Request = tuple[int, bytes]


def text(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def attributes(mode: int | None = None, mtime: int | None = None) -> bytes:
    flags = _HAS_MODE * (mode is not None) | _HAS_TIMES * (mtime is not None)
    times = [] if mtime is None else [min(max(mtime // 10**9, 0), 2**32 - 1)] * 2
    return b"".join(n.to_bytes(4) for n in (flags, *([] if mode is None else [mode]), *times))


class Reply:
    def __init__(self, message: bytes) -> None:
        self._message, self._at = message, 5
        self.status = self.number() if message[0] == _STATUS else 0

    @property
    def is_end(self) -> bool:
        return self.status == _AT_THE_END

    def checked(self) -> Reply:
        if self.status in _ERRORS:
            raise build_os_error(_ERRORS[self.status])
        if self.status:
            raise build_os_error(
                errno.EPROTO, f"the server says: {decode_path(self.text()[:200]) or 'failure'}"
            )
        return self

    def number(self, size: int = 4) -> int:
        self._at += size
        return int.from_bytes(self._message[self._at - size : self._at])

    def text(self) -> bytes:
        length = self.number()
        self._at += length
        return self._message[self._at - length : self._at]

    def entry(self, name: bytes = b"", as_listed: bytes = b"") -> Entry:
        """`as_listed` is a line of `ls -l`, and the only place for the names of owner and group."""
        flags = self.number()
        size = self.number(8) if flags & _HAS_SIZE else 0
        owners = [str(self.number()), str(self.number())] if flags & _HAS_OWNER else []
        mode = self.number() if flags & _HAS_MODE else 0
        mtime = self.number(8) % 2**32 * 10**9 if flags & _HAS_TIMES else None
        for _ in range(2 * self.number() if flags & _HAS_MORE else 0):
            self.text()
        words = as_listed.split(None, 5)
        if len(words) == 6 and words[1].isdigit() and words[4].isdigit():
            owners = [decode_path(word) for word in words[2:4]]
        access = RemoteAcl(owners[0], owners[1]) if owners else None
        whole = stat.S_IFMT(mode) and (flags & _HAS_SIZE or not stat.S_ISREG(mode))
        error = None if whole else "the server does not tell its type and size"
        return Entry(name, mode, size, mtime, has_mode=True, access=access, error=error)

    def entries(self) -> Iterator[Entry]:
        for _ in range(self.checked().number()):
            yield self.entry(self.text(), self.text())


class Wire(Line[Reply]):
    def __init__(self, channel: paramiko.Channel, silence: float) -> None:
        self._channel, self._numbers = channel, itertools.count()
        super().__init__(channel, silence)
        greeting = self._expect(_GREETING)
        self._send(struct.pack(">IBI", 5, 1, 3))
        reply = self.wait(greeting)
        self.extensions = {
            name for name, _ in iter(lambda: (reply.text(), reply.text()), (b"", b""))
        }

    def send(self, *requests: Request) -> list[Pending[Reply]]:
        packets, pending = [], []
        for kind, body in requests:
            number = next(self._numbers) % 2**32
            pending.append(self._expect(number))
            packets += [struct.pack(">IBI", len(body) + 5, kind, number), body]
        try:
            self._send(b"".join(packets))
        except paramiko.SSHException as error:
            raise ConnectionLostError(str(error)) from None
        return pending

    def run(self, *requests: Request) -> list[Reply]:
        return [self.wait(pending) for pending in self.send(*requests)]

    def one(self, kind: int, body: bytes) -> Reply:
        return self.run((kind, body))[0].checked()

    def _replies_in(self, message: bytes) -> Iterator[tuple[int, Reply]]:
        number = _GREETING if message[0] == _VERSION else int.from_bytes(message[1:5])
        yield number, Reply(message)

    def _hang_up(self) -> None:
        self._channel.get_transport().close()
