"""SFTP servers."""

import errno
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat

from reshelve.storage.remote.client import (
    ConnectionLostError,
    ConnectionOptions,
    Entry,
    RemoteClient,
    build_os_error,
    build_permissions_error,
    is_private,
    is_staging,
    iter_blocks,
    pipeline_requests,
)
from reshelve.storage.remote.multiplexer import Pending
from reshelve.storage.remote.sftp import wire
from reshelve.storage.remote.sftp.login import log_in
from reshelve.storage.remote.sftp.wire import Reply, Request, Wire, attributes, text
from reshelve.storage.spelling import decode_path

#: What every server must take in one request.
_BLOCK = 1 << 15
_BLOCKS_AHEAD, _MOST_PAGES_AHEAD = 64, 32
_TO_READ, _TO_CREATE = (0x1).to_bytes(4), (0x2 | 0x8 | 0x20).to_bytes(4)
_RENAME_OVER = b"posix-rename@openssh.com"
_NOT_KEPT = "the server does not keep the permissions that it is given"


def _at(path: bytes) -> bytes:
    return text(b"/" + path)


class Host(RemoteClient):
    def __init__(self, login: ConnectionOptions) -> None:
        self._wire = Wire(log_in(login), login.read_timeout)
        self._keeps_private = login.keep_private
        #: Whether the server has shown that it makes a private file when asked to.
        self._trusted = False

    def _let_go(self, handle: bytes) -> None:
        with suppress(ConnectionLostError):
            self._wire.send((wire.CLOSE, handle))

    def list_entries(self, folder: bytes, bookmark: bytes) -> tuple[Sequence[Entry], bytes]:
        handle = text(self._wire.one(wire.OPENDIR, _at(folder)).text())
        found: list[Entry] = []
        try:
            count, is_all = 2, False
            while not is_all:
                pages = self._wire.run(*[(wire.READDIR, handle)] * count)
                found += (e for page in pages if not page.is_end for e in page.entries())
                count, is_all = min(4 * count, _MOST_PAGES_AHEAD), any(p.is_end for p in pages)
        finally:
            self._let_go(handle)
        found = [entry for entry in found if entry.name not in (b".", b"..")]
        links = [n for n, entry in enumerate(found) if stat.S_ISLNK(entry.mode)]
        asked = [(wire.READLINK, _at(folder + found[n].name)) for n in links]
        for n, reply in zip(links, self._wire.run(*asked), strict=True):
            if not reply.status:
                found[n] = found[n]._replace(link=decode_path(next(reply.entries()).name))
        return found, b""

    def get_entry(self, path: bytes) -> Entry | None:
        try:
            return self._wire.one(wire.LSTAT, _at(path)).entry()
        except FileNotFoundError:
            return None

    def read(self, path: bytes, start: int, end: int | None) -> Generator[bytes | Entry]:
        looking, opening = (wire.LSTAT, _at(path)), (wire.OPEN, _at(path) + _TO_READ + attributes())
        if end is None:
            # Nobody has looked at it yet, and opening a pipe would hang the server.
            yield (before := self._wire.one(*looking).entry())
            end = before.size
        seen, opened = self._wire.run(looking, opening)
        handle = None if opened.status else text(opened.text())
        try:
            yield seen.checked().entry()
            opened.checked()
            assert handle is not None
            yield from self._stretch(handle, start, end)
        finally:
            if handle is not None:
                self._let_go(handle)

    def _stretch(self, handle: bytes, start: int, end: int) -> Iterator[bytes | Entry]:
        """A server keeps to the order of the requests on one file, so the last look is the last."""
        step = _BLOCK

        def ask(at: int) -> tuple[int, list[Pending[Reply]]]:
            goal = min(at + step, end)
            reading = wire.READ, handle + at.to_bytes(8) + (goal - at).to_bytes(4)
            return goal, self._wire.send(reading, *[(wire.FSTAT, handle)] * (goal == end))

        while start < end:
            for goal, (reading, *looking) in pipeline_requests(
                ask, range(start, end, step), _BLOCKS_AHEAD
            ):
                reply = self._wire.wait(reading)
                if reply.is_end or not (content := reply.checked().text()):
                    return
                start += len(content)
                yield content
                if start != goal:
                    step = len(content)
                    break
                yield from (self._wire.wait(last).checked().entry() for last in looking)

    def _wanted(self, mode: int) -> int | None:
        return mode if self._keeps_private else None

    def create(self, path: bytes, chunks: Iterable[bytes], mode: int, mtime: int | None) -> None:
        opening = _at(path) + _TO_CREATE + attributes(self._wanted(mode))
        try:
            handle = text(self._wire.one(wire.OPEN, opening).text())
        except OSError as error:
            exists = error.errno == errno.EPROTO and self.get_entry(path)
            raise build_os_error(errno.EEXIST) if exists else error from None
        ending = [(wire.CLOSE, handle)]
        if mtime is not None:
            ending.append((wire.SETSTAT, _at(path) + attributes(mtime=mtime)))
        closed = False

        def send(request: Request) -> Pending[Reply]:
            nonlocal closed
            closed |= request is ending[0]
            return self._wire.send(request)[0]

        try:
            if not self._trusted and self._is_exposed(path, mode):
                raise build_permissions_error(_NOT_KEPT)
            writes = (
                (wire.WRITE, handle + at.to_bytes(8) + text(block))
                for at, block, _ in iter_blocks(chunks, repeat(_BLOCK))
                if block
            )
            for pending in pipeline_requests(send, chain(writes, ending), _BLOCKS_AHEAD):
                self._wire.wait(pending).checked()
        finally:
            if not closed:
                self._wire.run(ending[0])

    def _is_exposed(self, path: bytes, mode: int) -> bool:
        """Whether something private is open to others, even after being told again."""
        if not self._keeps_private or not is_private(mode):
            return False
        if self._wire.one(wire.LSTAT, _at(path)).entry().mode & 0o77 & ~mode == 0:
            self._trusted |= not path.endswith(b"/")
            return False
        self._wire.run((wire.SETSTAT, _at(path) + attributes(mode)))
        return bool(self._wire.one(wire.LSTAT, _at(path)).entry().mode & 0o77 & ~mode)

    def set_attributes(self, path: bytes, now: Entry, mode: int, mtime: int | None) -> None:
        narrows = self._keeps_private and now.mode & 0o777 & ~mode
        if narrows or mtime is not None:
            kept = now.mode & (mode | 0o7000) if narrows else None
            self._wire.one(wire.SETSTAT, _at(path) + attributes(kept, mtime))
        if narrows and self._is_exposed(path, mode):
            raise build_permissions_error(_NOT_KEPT)

    def make_directory(self, folder: bytes, mode: int) -> None:
        self._wire.one(wire.MKDIR, _at(folder[:-1]) + attributes(self._wanted(mode)))
        if not is_staging(folder) and not self._trusted and self._is_exposed(folder, mode):
            self.remove(folder)
            raise build_permissions_error(_NOT_KEPT)

    def rename(self, old: bytes, new: bytes, replace: bool) -> None:
        if replace and _RENAME_OVER in self._wire.extensions:
            self._wire.one(wire.EXTENDED, text(_RENAME_OVER) + _at(old) + _at(new))
            return
        if replace:
            with suppress(FileNotFoundError):
                self.remove(new)
        self._wire.one(wire.RENAME, _at(old) + _at(new))

    def remove(self, path: bytes) -> None:
        if not path.endswith(b"/"):
            self._wire.one(wire.REMOVE, _at(path))
            return
        try:
            self._wire.one(wire.RMDIR, _at(path[:-1]))
        except OSError as error:
            if error.errno == errno.EPROTO and self.list_entries(path, b"")[0]:
                raise build_os_error(errno.ENOTEMPTY) from None
            raise

    def close(self) -> None:
        self._wire.close()


connect = Host
