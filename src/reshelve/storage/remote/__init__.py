"""Storage on SMB, S3 and SFTP servers: the logic common to each protocol's `RemoteClient`."""

import errno
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from reshelve.errors import DocumentError, ErrorCode, Stopped, format_error
from reshelve.storage import HAS_CREATED, RECORD, SYNTHETIC_MODE, FileStat, Listing
from reshelve.storage.remote.client import (
    ConnectionLostError,
    ConnectionOptions,
    Entry,
    RemoteClient,
    is_staging,
)
from reshelve.storage.remote.connection_pool import get_session
from reshelve.storage.spelling import encode_path

#: The delay before each retry of a request that fails while its server is available.
_RETRY_DELAYS_SECONDS = (0.0, 0.1, 0.5, 2.0)
#: Distinguishes a page token from a name, which cannot contain a slash.
_PAGE_TOKEN_PREFIX = b"/"
_NANOSECONDS_PER_SECOND, _TIME_MODULUS = 10**9, 2**64


class RemoteStorage:
    remote = True

    def __init__(self, options: ConnectionOptions, *, with_acls: bool = False) -> None:
        self._options, self._with_acls = options, with_acls
        self._root_length = len(options.url.root.location)
        self._interrupted_writes: set[str] = set()

    def check_connection(self) -> None:
        """Raise `Refused` unless the server is reachable and accepts the credentials."""
        get_session(self._options).open(self._options)

    def _to_remote_path(self, location: str) -> bytes:
        return encode_path(location[self._root_length :])

    def _get_client(self, failed_client: RemoteClient | None = None) -> RemoteClient:
        return get_session(self._options).get_client(self._options, failed_client)

    def _call_with_reconnect[Result](self, request: Callable[[RemoteClient], Result]) -> Result:
        client, delays = self._get_client(), iter(_RETRY_DELAYS_SECONDS)
        while True:
            try:
                return request(client)
            except ConnectionLostError as error:
                client = self._reconnect(error, client, delays)

    def _reconnect(
        self, error: ConnectionLostError, client: RemoteClient, delays: Iterator[float]
    ) -> RemoteClient:
        """Return the client for a retry, after the next of `delays`.

        When `delays` is exhausted although the server is up, raise `OSError` for this item only.
        """
        client = self._get_client(client)
        if (delay := next(delays, None)) is None:
            raise OSError(errno.EPROTO, f"the request failed repeatedly ({error})") from None
        time.sleep(delay)
        return client

    def list(self, folder: str, only: Sequence[bytes] | None = None) -> Listing:
        path = self._to_remote_path(folder)
        if only is None or only[0].startswith(_PAGE_TOKEN_PREFIX):
            start = only[0].removeprefix(_PAGE_TOKEN_PREFIX) if only else b""
            entries, page_token = self._list_page(path, start)
        else:
            entries, page_token = self._find_entries(path, only), b""
        if self._with_acls:
            entries = self._call_with_reconnect(lambda client: client.load_acls(path, entries))
        return Listing(
            [entry.name for entry in entries],
            b"".join(map(_pack_record, entries)),
            {entry_index: entry.link for entry_index, entry in enumerate(entries) if entry.link},
            {entry_index: entry.error for entry_index, entry in enumerate(entries) if entry.error},
            [_PAGE_TOKEN_PREFIX + page_token] if page_token else (),
            {
                entry_index: entry.access
                for entry_index, entry in enumerate(entries)
                if entry.access
            },
        )

    def _list_page(self, path: bytes, page_token: bytes) -> tuple[Sequence[Entry], bytes]:
        entries, page_token = self._call_with_reconnect(
            lambda client: client.list_entries(path, page_token)
        )
        if any(not entry.name or b"/" in entry.name or b"\0" in entry.name for entry in entries):
            raise OSError(errno.EPROTO, "the server listed an invalid file name")
        return entries, page_token

    def _iter_entries(self, path: bytes) -> Iterator[Entry]:
        page_token = b""
        while True:
            entries, page_token = self._list_page(path, page_token)
            yield from entries
            if not page_token:
                return

    def _find_entries(self, path: bytes, names: Sequence[bytes]) -> Sequence[Entry]:
        """Return the entries for `names` from the listing of `path`, to match a full crawl."""
        requested_names = set(names)
        matches = [entry for entry in self._iter_entries(path) if entry.name in requested_names]
        missing_names = sorted(requested_names - {entry.name for entry in matches})
        return matches + [
            Entry(name, 0, error="no such file or directory") for name in missing_names
        ]

    def names(self, folder: str) -> tuple[Sequence[bytes], Sequence[bytes]]:
        directories: list[bytes] = []
        others: list[bytes] = []
        for entry in self._iter_entries(self._to_remote_path(folder)):
            (directories if stat.S_ISDIR(entry.mode) else others).append(entry.name)
        return directories, others

    def _get_entry(self, location: str) -> Entry | None:
        path = self._to_remote_path(location)
        return self._call_with_reconnect(lambda client: client.get_entry(path))

    def is_directory(self, location: str) -> bool:
        entry = self._get_entry(location)
        return entry is not None and stat.S_ISDIR(entry.mode)

    def stamp(self, location: str) -> FileStat | None:
        entry = self._get_entry(location)
        return entry and FileStat(entry.size, _to_int64(entry.mtime or 0), _to_int64(entry.ctime))

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        """Yield the content of `location`, resuming at the same offset after a lost connection."""
        path, offset = self._to_remote_path(location), 0
        client, delays = self._get_client(), iter(_RETRY_DELAYS_SECONDS)
        while True:
            start_offset, end = (
                offset,
                _get_optional_min(limit, None if expect is None else expect[0]),
            )
            try:
                with closing(client.read(path, offset, end)) as parts:
                    for part in parts:
                        if isinstance(part, Entry):
                            expect = _check_unchanged(part, expect)
                        else:
                            offset += len(part)
                            yield part
                break
            except ConnectionLostError as error:
                delays = iter(_RETRY_DELAYS_SECONDS) if offset > start_offset else delays
                client = self._reconnect(error, client, delays)
        if expect is None or offset != _get_optional_min(limit, expect[0]):
            raise _build_source_changed_error()

    def write(
        self, location: str, chunks: Iterable[bytes], mode: int, mtime: int | None = None
    ) -> None:
        client = self._get_client()
        try:
            client.create(self._to_remote_path(location), chunks, mode, mtime)
        except FileExistsError:
            if location not in self._interrupted_writes:
                raise
            # The server processed the interrupted request only after its partial file was removed.
            self._remove_partial_file(location)
            raise OSError(errno.EAGAIN, "a partial file from an earlier attempt exists") from None
        except ConnectionLostError as error:
            self._interrupted_writes.add(location)
            self._get_client(client)
            self._remove_partial_file(location)
            # `chunks` is consumed, so the caller must retry.
            raise OSError(errno.ECONNRESET, str(error)) from None
        except OSError, DocumentError:
            self._remove_partial_file(location)
            raise

    def _remove_partial_file(self, location: str) -> None:
        """Remove a partial file, since its directory may be published as a whole."""
        try:
            self.remove(location)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENAMETOOLONG) and self.stamp(location):
                message = f"cannot remove a partial file from the output: {format_error(error)}"
                raise Stopped(message, ErrorCode.IO_ERROR) from None

    def restamp(self, location: str, mode: int, mtime: int | None = None) -> None:
        if (entry := self._get_entry(location.rstrip("/"))) is None:
            return
        if stat.S_ISLNK(entry.mode):
            raise DocumentError(
                "the target in the output has been replaced by a link", ErrorCode.TARGET_CONFLICT
            )
        path = self._to_remote_path(location.rstrip("/"))
        self._call_with_reconnect(lambda client: client.set_attributes(path, entry, mode, mtime))

    def make_folder(self, folder: str, mode: int) -> None:
        path, attempt_count = self._to_remote_path(folder), 0

        def create_directory(client: RemoteClient) -> None:
            nonlocal attempt_count
            attempt_count += 1
            client.make_directory(path, mode)

        try:
            self._call_with_reconnect(create_directory)
        except OSError:
            # SFTP has no status code for "already exists".
            if (entry := self._get_entry(folder.rstrip("/"))) is None:
                raise
            if not stat.S_ISDIR(entry.mode):
                raise DocumentError(
                    "the output has a file or link where a directory is required; "
                    "move or delete it",
                    ErrorCode.TARGET_CONFLICT,
                ) from None
            # An interrupted attempt may have created the directory without restricting its
            # permissions.
            if attempt_count > 1 and not is_staging(path) and not any(self._iter_entries(path)):
                self.restamp(folder, mode)

    def publish(self, staged: str, location: str, replace: FileStat | None = None) -> None:
        existing_stat = self.stamp(location)
        if existing_stat not in (None, replace):
            raise DocumentError(
                "another file appeared at the target during the run", ErrorCode.TARGET_CONFLICT
            )
        self._rename(staged, location, existing_stat is not None)

    def publish_folder(self, staged: str, folder: str) -> bool:
        try:
            if not self._get_client().can_rename_directories or self.stamp(folder.rstrip("/")):
                return False
            self._rename(staged.rstrip("/"), folder.rstrip("/"), False)
        except OSError:
            return False
        return True

    def _rename(self, old_location: str, new_location: str, replace: bool) -> None:
        paths, was_attempted = (
            (self._to_remote_path(old_location), self._to_remote_path(new_location)),
            False,
        )

        def rename_once(client: RemoteClient) -> None:
            nonlocal was_attempted
            # The rename may have succeeded, with only the response lost.
            if not was_attempted or client.get_entry(paths[0]) or not client.get_entry(paths[1]):
                was_attempted = True
                client.rename(*paths, replace)

        self._call_with_reconnect(rename_once)

    def remove(self, location: str) -> None:
        path = self._to_remote_path(location)
        try:
            self._call_with_reconnect(lambda client: client.remove(path))
        except FileNotFoundError:
            return

    def discard(self, folder: str) -> None:
        path = self._to_remote_path(folder)
        self._call_with_reconnect(lambda client: client.remove_tree(path))

    def flush(self, folder: str) -> None:
        """Finish deferred requests. Durability of acknowledged writes is left to the server."""
        self._call_with_reconnect(lambda client: client.flush())


def _get_optional_min(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _to_int64(number: int) -> int:
    return (number + _TIME_MODULUS // 2) % _TIME_MODULUS - _TIME_MODULUS // 2


def _build_source_changed_error() -> DocumentError:
    return DocumentError(
        "the file changed after it was examined; run the job again", ErrorCode.SOURCE_CHANGED
    )


def _check_unchanged(entry: Entry, expect: Sequence[int] | None) -> Sequence[int]:
    """Raise `DocumentError` if `entry` differs from `expect`; return the stat to expect next."""
    if not stat.S_ISREG(entry.mode):
        raise (
            DocumentError("not a regular file", ErrorCode.READ_FAILED)
            if expect is None
            else _build_source_changed_error()
        )
    if expect is None:
        return entry.size, entry.mtime or 0, entry.ctime
    size, mtime, ctime = expect
    mtime_matches = entry.mtime is None or not (entry.mtime - mtime) % _TIME_MODULUS
    if entry.size != size or not mtime_matches or (entry.ctime - ctime) % _TIME_MODULUS:
        raise _build_source_changed_error()
    return expect


def _pack_record(entry: Entry) -> bytes:
    field_mask = (0 if entry.created is None else HAS_CREATED) | (
        0 if entry.has_mode else SYNTHETIC_MODE
    )
    # An unknown mtime is encoded as an out-of-range value.
    mtime = (-(2**62), 0) if entry.mtime is None else divmod(entry.mtime, _NANOSECONDS_PER_SECOND)
    return RECORD.pack(
        *(field_mask, 0, 0, entry.mode & 0xFFFF, entry.inode, entry.size),
        *divmod(entry.created or 0, _NANOSECONDS_PER_SECOND),
        *divmod(entry.ctime, _NANOSECONDS_PER_SECOND),
        *mtime,
    )
