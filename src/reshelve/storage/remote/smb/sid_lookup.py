"""The names of users and groups, from the file server itself: [MS-LSAT] over a named pipe."""

import errno
import struct
import threading
import uuid

from reshelve.storage.remote.client import build_os_error
from reshelve.storage.remote.smb import messages
from reshelve.storage.remote.smb.security_descriptor import Principal, sid_text
from reshelve.storage.remote.smb.transport import Wire

_LSA = uuid.UUID("12345778-1234-abcd-ef00-0123456789ab").bytes_le + struct.pack("<I", 0)
_NDR = uuid.UUID("8a885d04-1ceb-11c9-9fe8-08002b104860").bytes_le + struct.pack("<I", 2)
_CALL, _ANSWER, _BIND, _BOUND = 0, 2, 11, 12
_OPEN_POLICY, _LOOK_UP_SIDS, _MAY_LOOK_UP = 44, 15, 0x800
_FRAGMENT = 4280
_POINTER = 0x2_0000
_KINDS = {1: "user", 2: "group", 4: "group", 5: "group", 9: "user"}


class Accounts:
    def __init__(self, wire: Wire, host: str) -> None:
        self._wire, self._host = wire, host
        self._known: dict[bytes, Principal] = {}
        self._lock = threading.Lock()
        self._tree, self._pipe = 0, b""
        #: Empty if the server will not say.
        self._policy: bytes | None = None

    def named(self, sid: bytes) -> Principal:
        with self._lock:
            if sid not in self._known:
                try:
                    found = self._look_up(sid)
                except OSError, struct.error, UnicodeError:
                    found = None
                self._known[sid] = found or Principal("sid", sid_text(sid))
            return self._known[sid]

    def _look_up(self, sid: bytes) -> Principal | None:
        if self._policy is None:
            self._policy = b""
            self._policy = self._open()
        if not self._policy:
            return None
        one_sid = struct.pack("<5I", 1, _POINTER, 1, _POINTER + 4, sid[1]) + sid
        answer = self._call(_LOOK_UP_SIDS, self._policy + one_sid + struct.pack("<4I", 0, 0, 1, 0))
        return _principal_in(answer)

    def _open(self) -> bytes:
        joined = self._wire.one(messages.joining(rf"\\{self._host}\IPC$")).checked()
        self._tree = int.from_bytes(joined[36:40], "little")
        opening = messages.opening(b"lsarpc", 0x12_019F)
        self._pipe = self._wire.one(opening, tree=self._tree).handle()
        offer = struct.pack("<HHIIHH", _FRAGMENT, _FRAGMENT, 0, 1, 0, 1) + _LSA + _NDR
        self._exchange(_BIND, offer, _BOUND)
        return self._call(_OPEN_POLICY, struct.pack("<II20xI", 0, 24, _MAY_LOOK_UP))[:20]

    def _call(self, operation: int, arguments: bytes) -> bytes:
        body = struct.pack("<IHH", len(arguments), 0, operation) + arguments
        answer = self._exchange(_CALL, body, _ANSWER)[8:]
        if any(answer[-4:]):
            raise build_os_error(errno.ENOENT)
        return answer

    def _exchange(self, kind: int, body: bytes, wanted: int) -> bytes:
        packet = struct.pack("<BBBBIHHI", 5, 0, kind, 3, 0x10, 16 + len(body), 0, 1) + body
        request = messages.exchanging(packet, _FRAGMENT)
        answer = self._wire.one(request, self._pipe, self._tree).output()
        if answer[2:3] != bytes([wanted]):
            raise build_os_error(errno.EPROTO)
        return answer[16:]


def _principal_in(answer: bytes) -> Principal | None:
    """Whatever a structure points to follows it, in order."""
    at = 0

    def words(count: int) -> tuple[int, ...]:
        nonlocal at
        at += 4 * count
        return struct.unpack_from(f"<{count}I", answer, at - 4 * count)

    def text() -> str:
        length = words(3)[2]
        start = at
        words((length + 1) // 2)
        return answer[start : start + 2 * length].decode("utf-16-le")

    domains = []
    if words(1)[0] and words(3)[1]:
        for _, has_name, has_sid in [words(3) for _ in range(words(1)[0])]:
            domains.append(text() if has_name else "")
            if has_sid:
                words(2 + words(1)[0])
    use, _, has_name, domain = words(7)[3:]
    if use & 0xFFFF not in _KINDS or not has_name:
        return None
    name = "\\".join(filter(None, [*domains[domain : domain + 1], text()]))
    return Principal(_KINDS[use & 0xFFFF], name)
