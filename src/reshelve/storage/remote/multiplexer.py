"""Many numbered requests in flight on one connection."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from reshelve.errors import format_error
from reshelve.storage.remote.client import ConnectionLostError

type Pending[Reply] = SimpleQueue[Reply | None]

_RECEIVED_AT_ONCE = 1 << 18


class Stream(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...


class Line[Reply](ABC):
    """Each message has its length in front, in four bytes. One thread hands out the replies."""

    def __init__(self, stream: Stream, silence: float) -> None:
        """The stream must time out after `silence`, so that sending cannot hang."""
        self._stream, self._silence = stream, silence
        self._pending: dict[int, Pending[Reply]] = {}
        self._sending = threading.Lock()
        self._stirred = time.monotonic()
        self.broken: str | None = None
        threading.Thread(target=self._listen, name="replies", daemon=True).start()

    @abstractmethod
    def _replies_in(self, message: bytes) -> Iterable[tuple[int, Reply]]:
        """Each with the number of its request."""

    @abstractmethod
    def _hang_up(self) -> None: ...

    def _expect(self, number: int) -> Pending[Reply]:
        pending = self._pending[number] = SimpleQueue()
        return pending

    def _send(self, data: bytes) -> None:
        try:
            with self._sending:
                if self.broken is None:
                    self._stream.sendall(data)
        except (OSError, EOFError) as error:
            self.close(format_error(error))
        if self.broken is not None:
            raise ConnectionLostError(self.broken)

    def wait(self, pending: Pending[Reply]) -> Reply:
        """A reply may be long in coming behind others, so only a silent server counts as gone."""
        while True:
            try:
                reply = pending.get(timeout=self._silence)
            except Empty:
                if time.monotonic() - self._stirred < self._silence:
                    continue
                self.close("the server does not answer")
                reply = None
            if reply is None:
                raise ConnectionLostError(self.broken)
            return reply

    def _listen(self) -> None:
        held = bytearray()
        try:
            while True:
                try:
                    data = self._stream.recv(_RECEIVED_AT_ONCE)
                except TimeoutError:
                    continue
                if not data:
                    return self.close("the server closed the connection")
                self._stirred = time.monotonic()
                held += data
                while len(held) >= (end := 4 + int.from_bytes(held[:4])):
                    message = bytes(memoryview(held)[4:end])
                    del held[:end]
                    for number, reply in self._replies_in(message):
                        if (pending := self._pending.pop(number, None)) is not None:
                            pending.put(reply)
        except Exception as error:
            self.close(
                str(error) if isinstance(error, ConnectionLostError) else format_error(error)
            )

    def close(self, why: str = "the connection was closed") -> None:
        self.broken = self.broken or why
        with suppress(OSError, EOFError):
            self._hang_up()
        with suppress(KeyError):
            while True:
                self._pending.popitem()[1].put(None)
