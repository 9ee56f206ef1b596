"""Windows and Samba shares."""

import errno
import stat
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, repeat

from reshelve.errors import DocumentError, format_error
from reshelve.storage.remote.client import (
    LINK_MODE,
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
from reshelve.storage.remote.smb import messages, security_descriptor, statuses
from reshelve.storage.remote.smb.login import log_in
from reshelve.storage.remote.smb.messages import CLOSE, LINK_ITSELF, NO_FOLDER, Reply, Request
from reshelve.storage.remote.smb.sid_lookup import Accounts
from reshelve.storage.remote.smb.transport import Chain, Wire
from reshelve.storage.spelling import decode_path

_BLOCKS_AHEAD, _LISTS_AHEAD = 4, 64
#: The first read of a file whose size is not known, and each read of a folder.
_GUESS = 1 << 18
_MAY_SECURE = messages.READ_CONTROL | messages.WRITE_DAC
_NOT_KEPT = "the share does not keep the permissions that it is given"


class Share(RemoteClient):
    def __init__(self, login: ConnectionOptions) -> None:
        granted = log_in(login)
        self._wire, self._block = Wire(granted, login.read_timeout), granted.block
        accounts = Accounts(self._wire, login.url.host.strip("[]"))
        self._access = lru_cache(4096)(partial(security_descriptor.access_in, named=accounts.named))
        self._keeps_private = login.keep_private
        #: Who owns what this login creates, once the share has shown that it keeps a list.
        self._owner: bytes | None = None

    def list_entries(self, folder: bytes, bookmark: bytes) -> tuple[Sequence[Entry], bytes]:
        wire, page = self._wire, messages.listing(min(self._block, _GUESS))
        opening = messages.opening(folder, messages.READ_DATA, messages.A_FOLDER)
        opened, *pages = wire.run(opening, page, page)
        found: list[Entry] = []
        try:
            for reply in chain(pages, map(wire.one, repeat(page), repeat(opened.handle()))):
                if reply.status in (statuses.NO_MORE_FILES, statuses.NO_SUCH_FILE):
                    break
                found += messages.entries_in(reply.buffer())
        finally:
            wire.let_go(opened.handle())
        steps = folder.split(b"/")
        return [self._unlooped(steps, e) if e.name in steps else e for e in found], b""

    def _unlooped(self, steps: list[bytes], entry: Entry) -> Entry:
        """Samba shows a link as what it points to, so one to a folder above would never end."""
        for depth, step in enumerate(steps if stat.S_ISDIR(entry.mode) and entry.inode else ()):
            if step == entry.name:
                above = b"/".join(steps[: depth + 1])
                found = self._wire.run(messages.opening(above, 0), messages.FILE_ID, CLOSE)[1]
                if not found.status and int.from_bytes(found.buffer(), "little") == entry.inode:
                    return entry._replace(mode=LINK_MODE, link="/" + decode_path(above))
        return entry

    def load_acls(self, folder: bytes, entries: Sequence[Entry]) -> Sequence[Entry]:
        def ask(entry: Entry) -> tuple[Entry, Chain | None]:
            if entry.error or stat.S_ISLNK(entry.mode):
                return entry, None
            try:
                opening = messages.opening(folder + entry.name, messages.READ_CONTROL, LINK_ITSELF)
            except OSError as error:
                return entry._replace(error=format_error(error)), None
            return entry, self._wire.begin(opening, messages.SECURITY, CLOSE)

        asked = pipeline_requests(ask, entries, _LISTS_AHEAD)
        return [self._told(entry, sent) if sent else entry for entry, sent in asked]

    def _told(self, entry: Entry, sent: Chain) -> Entry:
        try:
            opened, found, _ = self._wire.replies(sent)
            access = None if found.status in statuses.UNSUPPORTED else self._access(found.buffer())
        except OSError as error:
            return entry._replace(error=format_error(error))
        except struct.error, IndexError:
            return entry._replace(error="the server gives permissions that cannot be read")
        # NTFS brings the sizes and dates in a listing up to date only now and then.
        return opened.entry(entry.name, entry.inode)._replace(access=access)

    def get_entry(self, path: bytes) -> Entry | None:
        opening = messages.opening(path, 0, 0 if path.endswith(b"/") else LINK_ITSELF)
        try:
            opened = self._wire.run(opening, CLOSE)[0]
            if path.endswith(b"/") or not opened.is_reparse_point():
                return opened.entry()
            found = self._wire.run(opening, messages.REPARSE_TAG, CLOSE)[1].buffer()
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            return Entry(b"", LINK_MODE)
        return opened.entry(tag=int.from_bytes(found[4:], "little"))

    def read(self, path: bytes, start: int, end: int | None) -> Generator[bytes | Entry]:
        wire, opening = self._wire, messages.opening(path, messages.READ_DATA, NO_FOLDER)
        first = min(self._block, _GUESS) if end is None else end - start
        if first <= self._block:
            reading = [messages.reading(start, first)] if first else []
            opened, *read, closed = wire.run(opening, *reading, CLOSE)
            yield (before := opened.entry())
            for content in filter(None, map(_content, read)):
                start += len(content)
                yield content
            yield _after(closed, before)
            end = before.size if end is None else min(end, before.size)
            if start >= end:
                return
        assert end is not None
        opened = wire.one(opening)
        handle = opened.handle()
        try:
            yield (before := opened.entry())
            yield from self._stretch(handle, start, end)
        except BaseException:
            wire.let_go(handle)
            raise
        yield _after(wire.one(CLOSE, handle), before)

    def _stretch(self, handle: bytes, start: int, end: int) -> Iterator[bytes]:
        def ask(at: int) -> tuple[int, Chain]:
            length = min(self._block, end - at)
            return at + length, self._wire.send(messages.reading(at, length), handle=handle)

        while start < end:
            for goal, sent in pipeline_requests(ask, range(start, end, self._block), _BLOCKS_AHEAD):
                if not (content := _content(self._wire.wait(sent.pending[0]))):
                    return
                start += len(content)
                yield content
                if start != goal:
                    break

    def create(self, path: bytes, chunks: Iterable[bytes], mode: int, mtime: int | None) -> None:
        wire, hides = self._wire, self._hides(mode)
        access = messages.WRITE_DATA | messages.WRITE_ATTRIBUTES | _MAY_SECURE * hides
        opening = messages.opening(path, access, NO_FOLDER, new=True)
        dating = [] if mtime is None else [messages.dating(mtime)]
        parts = iter_blocks(chunks, repeat(self._block))
        _, first, is_all = next(parts)
        if is_all and (self._owner or not hides):
            hiding = [self._hiding(False)] if hides else []
            writing = [messages.writing(0, first)] if first else []
            requests = [opening, *hiding, *writing, *dating, CLOSE]
            for request, reply in zip(requests, wire.run(*requests), strict=True):
                _confirm(request, reply)
            return
        handle = self._opened(opening, hides)
        try:
            if hides:
                self._hide(handle, False)
            writes = (messages.writing(*p[:2]) for p in chain([(0, first, False)], parts) if p[1])
            for sent in pipeline_requests(partial(wire.send, handle=handle), writes, _BLOCKS_AHEAD):
                _confirm(sent.requests[0], wire.wait(sent.pending[0]))
            for request in dating:
                wire.one(request, handle).checked()
        finally:
            closed = wire.one(CLOSE, handle)
        closed.checked()

    def _hides(self, mode: int) -> bool:
        return self._keeps_private and is_private(mode)

    def _opened(self, opening: Request, hides: bool) -> bytes:
        reply = self._wire.one(opening)
        if hides and reply.status == statuses.DENIED:
            raise build_os_error(
                errno.EACCES, "this user may not write there, or not set permissions"
            )
        return reply.handle()

    def _hiding(self, is_folder: bool) -> Request:
        assert self._owner is not None
        return messages.securing(security_descriptor.only_for(self._owner, is_folder))

    def _hide(self, handle: bytes, is_folder: bool) -> None:
        """Leave it to its owner alone, and make sure that the share has done so."""
        one = partial(self._wire.one, handle=handle)
        with suppress(OSError):
            if owner := security_descriptor.owner_in(one(messages.SECURITY).buffer()):
                one(messages.securing(security_descriptor.only_for(owner, is_folder))).checked()
                if not security_descriptor.has_other_readers(
                    one(messages.SECURITY).buffer(), owner
                ):
                    self._owner = owner
                    return
        raise build_permissions_error(_NOT_KEPT)

    def set_attributes(self, path: bytes, now: Entry, mode: int, mtime: int | None) -> None:
        hides = self._hides(mode)
        opening = messages.opening(path, messages.WRITE_ATTRIBUTES | _MAY_SECURE * hides)
        handle = self._opened(opening, hides)
        try:
            if hides:
                self._hide(handle, stat.S_ISDIR(now.mode))
            if mtime is not None:
                self._wire.one(messages.dating(mtime), handle).checked()
        finally:
            self._wire.one(CLOSE, handle)

    def make_directory(self, folder: bytes, mode: int) -> None:
        # A file keeps the list that it inherited where it was staged, so staging has the output's.
        wire, hides = self._wire, self._hides(mode) and not is_staging(folder)
        opening = messages.opening(folder, _MAY_SECURE * hides, messages.A_FOLDER, new=True)
        if not hides:
            wire.run(opening, CLOSE)[1].checked()
            return
        if self._owner:
            if not wire.run(opening, self._hiding(True), CLOSE)[1].status:
                return
            opening = messages.reopening(opening)
        handle = self._opened(opening, hides)
        try:
            self._hide(handle, True)
        except DocumentError:
            wire.one(CLOSE, handle)
            # The next run would take it for sound.
            with suppress(OSError):
                self.remove(folder)
            raise
        wire.one(CLOSE, handle)

    def rename(self, old: bytes, new: bytes, replace: bool) -> None:
        self._change(old, messages.renaming(new, replace))

    def remove(self, path: bytes) -> None:
        self._change(path, messages.DELETING)

    def _change(self, path: bytes, change: Request) -> None:
        opening = messages.opening(path, messages.DELETE, LINK_ITSELF)
        for reply in self._wire.run(opening, change, CLOSE):
            reply.checked()

    def close(self) -> None:
        self._wire.close()


def _content(reply: Reply) -> bytes:
    return b"" if reply.status == statuses.END_OF_FILE else reply.content()


def _after(closed: Reply, before: Entry) -> Entry:
    """A server need not describe a file that it closes."""
    return closed.entry() if closed.checked()[messages.BODY + 2] & 1 else before


def _confirm(request: Request, reply: Reply) -> None:
    reply.checked()
    if request.command == messages.WRITE and reply.written() != request.payload:
        raise build_os_error(errno.ENOSPC)


connect = Share
