"""Sending chains of requests, each of which costs one round trip, within the server's credit."""

import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from reshelve.storage.remote.client import ConnectionLostError
from reshelve.storage.remote.multiplexer import Line, Pending
from reshelve.storage.remote.smb.login import Granted
from reshelve.storage.remote.smb.messages import CLOSE, Reply, Request, reopening
from reshelve.storage.remote.smb.statuses import INTERNAL_ERROR, PENDING

#: In a chain, the handle that its first request opens.
_JUST_OPENED = b"\xff" * 16
_RELATED = 0x4
_HEADER = struct.Struct("<4sHHIHHIIQIIQ16x")
_ANSWERED = struct.Struct("<8xI2xH8xQ")
_CREDITS_WANTED = 2048


class Chain(NamedTuple):
    requests: Sequence[Request]
    pending: Sequence[Pending[Reply]]


def _charges(requests: Sequence[Request]) -> list[int]:
    return [(request.payload + 0xFFFF) >> 16 or 1 for request in requests]


class Wire(Line[Reply]):
    def __init__(self, granted: Granted, silence: float) -> None:
        self._granted, self._number, self._credits = granted, granted.number, granted.credits
        #: The most credits that a chain may take: all that the server has granted at one time.
        self._affordable, self._takes_chains = granted.credits, True
        self._credit = threading.Condition(threading.Lock())
        granted.socket.settimeout(silence)
        granted.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(granted.socket, silence)

    def send(self, *requests: Request, handle: bytes = _JUST_OPENED, tree: int = 0) -> Chain:
        granted = self._granted
        charges = _charges(requests)
        number = self._numbers(sum(charges))
        more = 32 * (self._credits < _CREDITS_WANTED)
        parts: list[bytes] = []
        pending = []
        for (command, before, after, _), charge in zip(requests, charges, strict=True):
            body = before if after is None else before + handle + after
            is_last = len(parts) == len(requests) - 1
            body += b"" if is_last else bytes(-len(body) % 8)
            header = _HEADER.pack(
                *(b"\xfeSMB", _HEADER.size, charge * granted.charges, 0, command, charge + more),
                granted.seal.flags | (_RELATED if parts else 0),
                0 if is_last else _HEADER.size + len(body),
                *(number, 0, tree or granted.tree, granted.session),
            )
            parts.append(header + body)
            pending.append(self._expect(number))
            number += charge
        message = granted.seal.sealed(parts)
        self._send(len(message).to_bytes(4) + message)
        return Chain(requests, pending)

    def _numbers(self, count: int) -> int:
        with self._credit:
            while self._credits < count and self.broken is None:
                if not self._credit.wait(self._silence):
                    raise ConnectionLostError("the server takes no more requests")
            self._credits -= count
            self._number += count
            return self._number - count

    def one(self, request: Request, handle: bytes = b"", tree: int = 0) -> Reply:
        return self.wait(self.send(request, handle=handle, tree=tree).pending[0])

    def begin(self, *requests: Request) -> Chain:
        """Send a chain that starts by opening a file."""
        is_whole = self._takes_chains and sum(_charges(requests)) <= self._affordable
        return Chain(requests, self.send(*requests[: None if is_whole else 1]).pending)

    def replies(self, chain: Chain) -> list[Reply]:
        """Raises if the file could not be opened."""
        opening, *rest = chain.requests
        replies = [self.wait(pending) for pending in chain.pending]
        opened = replies[0]
        if len(replies) < len(chain.requests):
            return replies + [self.one(request, opened.handle()) for request in rest]
        is_open = not opened.status and (rest[-1] is not CLOSE or bool(replies[-1].status))
        if any(reply.status == INTERNAL_ERROR for reply in replies):
            # Windows fails a request that would have to wait, yet carries out those after it.
            # They may have moved a listing on, so it takes a new handle.
            self._takes_chains = False
            if is_open:
                self.one(CLOSE, opened.handle())
            return self.run(opening if opened.status else reopening(opening), *rest)
        handle = opened.handle()
        if is_open and rest[-1] is CLOSE:
            # The closing may have failed along with what went before.
            replies[-1] = self.one(CLOSE, handle)
        return replies

    def run(self, *requests: Request) -> list[Reply]:
        return self.replies(self.begin(*requests))

    def let_go(self, handle: bytes) -> None:
        """Close a file, and do not wait."""
        with suppress(ConnectionLostError):
            self.send(CLOSE, handle=handle)

    def _replies_in(self, message: bytes) -> Iterator[tuple[int, Reply]]:
        found, credits = [], 0
        for part in self._granted.seal.opened(message):
            status, granted, number = _ANSWERED.unpack_from(part)
            credits += granted
            if status != PENDING:
                found.append((number, Reply(status, part)))
        with self._credit:
            self._credits += credits
            self._affordable = max(self._affordable, self._credits)
            self._credit.notify_all()
        return iter(found)

    def _hang_up(self) -> None:
        with self._credit:
            self._credit.notify_all()
        with self._granted.socket as connection:
            connection.shutdown(socket.SHUT_RDWR)
