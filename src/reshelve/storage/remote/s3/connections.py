"""HTTP/1.1 to one server, on connections that are kept. `http.client` only makes them.

Its parser of headers, with urllib3 on top, takes longer than a small object does to arrive.
"""

import base64
import re
import socket
import ssl
import time
import urllib.request
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from reshelve.errors import format_error
from reshelve.storage.remote.client import ConnectionLostError

_CHUNK, _BUFFER, _LONGEST_LINE, _MOST_HEADERS = 1 << 18, 1 << 16, 1 << 16, 500
#: Seconds. Some servers hang up on a connection that has been idle for five.
_KEPT_FOR = 4.0
_STATUS = re.compile(rb"HTTP/1\.([01]) (\d{3})")
_FAULTS = (OSError, EOFError, ValueError, HTTPException)


class _Connection:
    def __init__(self, connected: socket.socket) -> None:
        self.socket, self.reader = connected, connected.makefile("rb", _BUFFER)
        self.idle_since = 0.0

    def send(self, data: bytes) -> bool:
        """False if the server stopped listening, as it may once it has refused the request."""
        # The timeout of `sendall` is for the whole, which a slow line would not meet.
        left = memoryview(data)
        with suppress(ConnectionError, ssl.SSLEOFError):
            while left:
                left = left[self.socket.send(left) :]
        return not left

    def headers(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if (line := self.reader.readline(_LONGEST_LINE)) in (b"\r\n", b"\n"):
                return found
            name, _, value = line.decode(errors="surrogateescape").partition(":")
            found[name.lower()] = value.strip()
        raise EOFError

    def exactly(self, size: int) -> Iterator[bytes]:
        while size > 0:
            if not (chunk := self.reader.read(min(size, _CHUNK))):
                raise EOFError
            size -= len(chunk)
            yield chunk

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Response:
    """Read all of its body, or close it."""

    def __init__(self, connection: _Connection, method: str, idle: deque[_Connection] | None):
        self.status, is_old = 0, False
        while self.status < 200:
            if not (first := _STATUS.match(connection.reader.readline(_LONGEST_LINE))):
                raise EOFError
            self.status, is_old = int(first[2]), first[1] == b"0"
            #: By their names in lower case.
            self.headers = connection.headers()
        is_last = is_old or "close" in self.headers.get("connection", "").lower()
        self._data: bytes | None = None
        self._connection: _Connection | None = connection
        self._idle = None if is_last else idle
        self._has_body = method != "HEAD" and self.status not in (204, 304)

    def chunks(self) -> Iterator[bytes]:
        connection = self._connection
        assert connection is not None
        try:
            yield from self._body(connection) if self._has_body else ()
        except _FAULTS as error:
            self.close()
            raise _dropped(error) from None
        if self._idle is not None:
            self._connection, connection.idle_since = None, time.monotonic()
            self._idle.append(connection)
        self.close()

    def _body(self, connection: _Connection) -> Iterator[bytes]:
        line = partial(connection.reader.readline, _LONGEST_LINE)
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            while size := int(line().partition(b";")[0], 16):
                yield from connection.exactly(size)
                line()
            connection.headers()
        elif "content-length" in self.headers:
            yield from connection.exactly(int(self.headers["content-length"]))
        else:
            self._idle = None
            yield from iter(partial(connection.reader.read, _CHUNK), b"")

    def read(self) -> bytes:
        """All of the body, however often it is asked for."""
        if self._data is None:
            self._data = b"".join(self.chunks())
        return self._data

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class Connections:
    """For use on many threads at once. Whatever goes wrong raises `Dropped`."""

    def __init__(self, address: SplitResult, authorities: str | None, silence: float) -> None:
        self._address, self._silence = address, silence
        is_secure = address.scheme == "https"
        self._tls = ssl.create_default_context(cafile=authorities) if is_secure else None
        self._idle: deque[_Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes, silence: float
    ) -> Response:
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if method in ("PUT", "POST"):
            lines += f"content-length: {len(body)}\r\n"
        head = f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode(errors="surrogateescape")
        connection = None
        try:
            connection = self._kept() or _Connection(self._connect())
            if connection.socket.gettimeout() != silence:
                connection.socket.settimeout(silence)
            is_sent = connection.send(head + body)
            return Response(connection, method, self._idle if is_sent else None)
        except _FAULTS as error:
            if connection is not None:
                connection.close()
            # What broke one has most likely broken the others.
            _close_all(self._idle)
            raise _dropped(error) from None

    def _kept(self) -> _Connection | None:
        with suppress(IndexError):
            while time.monotonic() - (connection := self._idle.pop()).idle_since > _KEPT_FOR:
                connection.close()
            return connection
        return None

    def _connect(self) -> socket.socket:
        server = self._address.netloc
        secure = partial(HTTPSConnection, timeout=self._silence, context=self._tls)
        if self._tls is None:
            connection = HTTPConnection(server, timeout=self._silence)
        elif proxy := _proxy_for(self._address.hostname or ""):
            connection = secure(proxy.hostname or "", proxy.port or 80)
            login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            told = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
            connection.set_tunnel(server, headers=told if proxy.username else {})
        else:
            connection = secure(server)
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        return connection.sock


def _proxy_for(host: str) -> SplitResult | None:
    named = urllib.request.getproxies().get("https")
    if not named or urllib.request.proxy_bypass(host):
        return None
    proxy = urlsplit(named if "://" in named else f"http://{named}")
    if proxy.scheme != "http":
        raise ConnectionLostError("the proxy in HTTPS_PROXY should start with http://")
    return proxy


def _close_all(idle: deque[_Connection]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().close()


def _dropped(error: Exception) -> ConnectionLostError:
    if isinstance(error, ssl.SSLError):
        return ConnectionLostError(
            f"no secure connection: {getattr(error, 'reason', None) or error}"
        )
    is_told = isinstance(error, OSError) and not isinstance(error, TimeoutError)
    return ConnectionLostError(
        format_error(error) if is_told else "the connection broke or timed out"
    )
