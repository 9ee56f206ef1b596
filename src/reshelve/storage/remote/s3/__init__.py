"""Buckets at Amazon, and on servers that speak as it does."""

import base64
import errno
import hashlib
import re
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain
from urllib.parse import quote
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from reshelve.errors import Refused, format_error
from reshelve.storage.remote.client import (
    DIRECTORY_MODE,
    FILE_MODE,
    STAGING_PATTERN,
    ConnectionLostError,
    ConnectionOptions,
    Entry,
    RemoteClient,
    build_os_error,
    build_permissions_error,
    is_private,
    iter_blocks,
)
from reshelve.storage.remote.s3 import keys, uploads
from reshelve.storage.remote.s3.connections import Response
from reshelve.storage.remote.s3.keys import key_of
from reshelve.storage.remote.s3.wire import UnexpectedResponseError, Wire

#: The most keys in a page, and in one deletion.
_PAGE = 1000
_ENTRIES_PER_CALL = 20_000
#: One request copies at most 5 GB.
_COPIED_WHOLE, _COPIED_PART = 4 << 30, 1 << 30
_BYTES = {"content-type": "application/octet-stream"}


class Bucket(RemoteClient):
    can_rename_directories = False

    def __init__(self, login: ConnectionOptions) -> None:
        self._wire, self._keeps_private = Wire(login), login.keep_private
        #: Staged objects that have been copied to their targets.
        self._spent: list[bytes] = []
        # A policy may allow only the job's own prefix to be listed.
        query = _listing("".join(f"{step}/" for step in login.url.segments).encode(), 1)
        response = self._wire.send("GET", query=query)
        region = response.headers.get("x-amz-bucket-region", "")
        if response.status >= 300 and re.fullmatch("[a-z0-9-]+", region):
            self._wire.aim(region)
            response = self._wire.send("GET", query=query)
        try:
            self._wire.answer(response)
        except UnexpectedResponseError as error:
            raise Refused(str(error)) from None
        except OSError as error:
            way_out = "check the keys' rights, the region and the endpoint"
            if self._wire.keys is None:
                way_out = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise Refused(
                f"cannot list {login.url.location}: {format_error(error)}; {way_out}"
            ) from None

    def _page(self, query: dict[str, str | bytes], token: str = "") -> tuple[Element, str]:
        more = {"continuation-token": token} if token else {}
        page = self._wire.answer(self._wire.send("GET", query=query | more))
        following = page.findtext("NextContinuationToken") or ""
        is_cut = page.findtext("IsTruncated") == "true"
        if page.tag != "ListBucketResult" or (is_cut and following in ("", token)):
            raise build_os_error(errno.EPROTO, "the server does not give the whole listing")
        return page, following if is_cut else ""

    def _first_keys(self, prefix: bytes, most: int) -> list[bytes]:
        found: list[bytes] = []
        token = ""
        while True:
            page, token = self._page(_listing(prefix, most) | {"delimiter": "/"}, token)
            found += keys.keys_in(page, "Contents/Key")
            found += keys.keys_in(page, "CommonPrefixes/Prefix")
            if len(found) >= most or not token:
                return found

    def list_entries(self, folder: bytes, bookmark: bytes) -> tuple[Sequence[Entry], bytes]:
        prefix, token = key_of(folder), bookmark.decode()
        found: dict[tuple[bytes, int], Entry] = {}
        while True:
            page, token = self._page(_listing(prefix, _PAGE) | {"delimiter": "/"}, token)
            found |= {entry[:2]: entry for entry in keys.entries_in(page, prefix)}
            if not token or len(found) >= _ENTRIES_PER_CALL:
                break
        last = (
            max(key_of(name) + b"/" * (mode == DIRECTORY_MODE) for name, mode in found)
            if token
            else b""
        )

        def is_prefix_too(name: bytes) -> bool:
            """Keys come in order, so only a name that the last starts with may be so later on."""
            step = key_of(name)
            undecided = token and last.startswith(step) and last < step + b"/"
            return (name, DIRECTORY_MODE) in found or bool(
                undecided and self._first_keys(prefix + step + b"/", 1)
            )

        return [
            entry._replace(name=keys.MARK + name)
            if mode == FILE_MODE and is_prefix_too(name)
            else entry
            for (name, mode), entry in found.items()
        ], token.encode()

    def get_entry(self, path: bytes) -> Entry | None:
        if not path or path.endswith(b"/"):
            return (
                Entry(b"", DIRECTORY_MODE)
                if not path or self._first_keys(key_of(path), 1)
                else None
            )
        response = self._wire.send("HEAD", key_of(path))
        return None if response.status == 404 else _described(self._wire.checked(response))

    def read(self, path: bytes, start: int, end: int | None) -> Generator[bytes | Entry]:
        if start != end:
            span = {"range": f"bytes={start}-{'' if end is None else end - 1}"}
            whole = not start and end is None
            response = self._wire.send(
                "GET", key_of(path), None, {} if whole else span, streaming=True
            )
            with closing(response):
                if response.status != 416:
                    yield _described(self._wire.checked(response))
                    yield from _content(response, start, end)
                    return
        yield _described(self._wire.checked(self._wire.send("HEAD", key_of(path))))

    @cached_property
    def _is_public(self) -> bool:
        """As far as the server will say."""
        response = self._wire.send("GET", query={"policyStatus": ""})
        return response.status == 200 and b"<ispublic>true<" in response.read().lower()

    def _check_privacy(self, mode: int) -> None:
        if self._keeps_private and is_private(mode) and self._is_public:
            raise build_permissions_error("the bucket is public")

    def create(self, path: bytes, chunks: Iterable[bytes], mode: int, mtime: int | None) -> None:
        self._check_privacy(mode)
        # An object's own date cannot be set. This is where rclone and s3fs look for it.
        headers = _BYTES | ({} if mtime is None else {"x-amz-meta-mtime": _seconds(mtime)})
        parts = iter_blocks(chunks, uploads.part_sizes())
        _, first, is_all = next(parts)
        if is_all:
            self._wire.checked(self._wire.send("PUT", _own_key(path), None, headers, first))
        else:
            contents = chain([first], (block for _, block, _ in parts))
            uploads.upload(self._wire, _own_key(path), headers, (({}, c) for c in contents))

    def set_attributes(self, path: bytes, now: Entry, mode: int, mtime: int | None) -> None:
        self._check_privacy(mode)

    def make_directory(self, folder: bytes, mode: int) -> None:
        if not STAGING_PATTERN.search(folder) and not self.get_entry(folder):
            self._wire.checked(self._wire.send("PUT", _own_key(folder)))

    def rename(self, old: bytes, new: bytes, replace: bool) -> None:
        wire = self._wire
        source = {"x-amz-copy-source": quote(f"{wire.bucket}/".encode() + old)}
        try:
            wire.answer(wire.send("PUT", _own_key(new), None, source))
        except OSError:
            staged = wire.checked(wire.send("HEAD", old))
            if (size := _described(staged).size) <= _COPIED_WHOLE:
                raise
            spans = (
                f"bytes={at}-{min(at + _COPIED_PART, size) - 1}"
                for at in range(0, size, _COPIED_PART)
            )
            parts = ((source | {"x-amz-copy-source-range": span}, b"") for span in spans)
            kept = {k: v for k, v in staged.headers.items() if k.startswith("x-amz-meta-")}
            uploads.upload(wire, new, _BYTES | kept, parts)
        if STAGING_PATTERN.search(old):
            self._spent.append(old)
        else:
            self.remove(old)

    def remove(self, path: bytes) -> None:
        key = key_of(path)
        if path.endswith(b"/") and set(self._first_keys(key, 2)) - {key}:
            raise build_os_error(errno.ENOTEMPTY)
        self._wire.checked(self._wire.send("DELETE", key))

    def flush(self) -> None:
        spent, self._spent = self._spent, []
        self._delete(spent)

    def _delete(self, doomed: Sequence[bytes]) -> None:
        for start in range(0, len(doomed), _PAGE):
            some = doomed[start : start + _PAGE]
            listed = "".join(f"<Object><Key>{escape(k.decode())}</Key></Object>" for k in some)
            body = f"<Delete><Quiet>true</Quiet>{listed}</Delete>".encode()
            digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
            # XML cannot hold every key, and not every server deletes in bulk.
            with suppress(OSError):
                if listed.isprintable():
                    sent = self._wire.send(
                        "POST", b"", {"delete": ""}, {"content-md5": digest}, body
                    )
                    if self._wire.answer(sent).find("Error") is None:
                        continue
            for key in some:
                with suppress(FileNotFoundError):
                    self._wire.checked(self._wire.send("DELETE", key))

    def remove_tree(self, folder: bytes) -> None:
        prefix, token = key_of(folder), ""
        while True:
            page, token = self._page(_listing(prefix, _PAGE), token)
            self._delete([*keys.keys_in(page, "Contents/Key")])
            if not token:
                break
        # What a killed run had begun to upload is unseen, and still paid for.
        with suppress(OSError):
            begun = self._wire.answer(
                self._wire.send("GET", query={"uploads": "", "prefix": prefix})
            )
            for key, upload in zip(
                keys.keys_in(begun, "Upload/Key"), begun.iterfind("Upload"), strict=True
            ):
                if key.startswith(prefix):
                    self._wire.send("DELETE", key, {"uploadId": upload.findtext("UploadId") or ""})
        # A server that keeps objects as files has real folders.
        if self._first_keys(prefix, 1):
            self._remove_folders(folder)

    def _remove_folders(self, folder: bytes) -> None:
        for entry in self.list_entries(folder, b"")[0]:
            if stat.S_ISDIR(entry.mode):
                self._remove_folders(folder + entry.name + b"/")
        self._wire.send("DELETE", key_of(folder))


def _listing(prefix: bytes, most: int) -> dict[str, str | bytes]:
    return {"list-type": "2", "encoding-type": "url", "max-keys": str(most), "prefix": prefix}


def _own_key(path: bytes) -> bytes:
    """For what is written, a path must be the key as it stands."""
    try:
        return path.decode().encode()
    except UnicodeError:
        raise build_os_error(errno.EINVAL, "a key must be UTF-8") from None


def _seconds(nanoseconds: int) -> str:
    whole, part = divmod(abs(nanoseconds), 10**9)
    return f"{'-' * (nanoseconds < 0)}{whole}.{part:09}"


def _described(response: Response) -> Entry:
    """Without its date, which some servers round otherwise here than in a listing."""
    headers = response.headers
    size = headers.get("content-range", "").rpartition("/")[2] or headers.get("content-length", "")
    if not size.isdigit():
        raise ConnectionLostError("the server does not tell the size")
    return Entry(b"", FILE_MODE, int(size), None, keys.version_of(headers.get("etag")))


def _content(response: Response, start: int, end: int | None) -> Iterator[bytes]:
    """A server may ignore a range, and send it all."""
    at = start if response.status == 206 else 0
    for chunk in response.chunks():
        if wanted := chunk[max(start - at, 0) : None if end is None else end - at]:
            yield wanted
        at += len(chunk)
        # A connection is used again only if its response has been read to the end.
        if end is not None and at > end:
            return


connect = Bucket
