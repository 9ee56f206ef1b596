"""URLs of remote directories.

Paths are literal, with no percent-decoding. A location has no user and no password.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from reshelve.storage.spelling import decode_path

DEFAULT_PORTS = {"smb": 445, "s3": None, "sftp": 22}
_URL_TEMPLATES = {
    "smb": "smb://host/share/directory",
    "s3": "s3://bucket/directory",
    "sftp": "sftp://host/directory",
}
_URL = re.compile(
    r"(?s)(?P<scheme>\w{2,})://(?:(?P<user>[^/:]*)(?::(?P<password>[^/]*))?@)?"
    r"(?P<host>\[[0-9A-Fa-f:.]+\]|\w[\w.-]*)(?::(?P<port>[0-9]{1,5}))?(?:/(?P<path>.*))?"
)


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"\w{2,}://", text) is not None


def mask_url_credentials(text: str) -> str:
    """Mask URL credentials in `text`, up to the last @, since a password may contain anything."""
    return re.sub(r"(?s)(?<=\w\w://).*@", "***@", text)


class Url(NamedTuple):
    scheme: str
    user: str | None
    password: str | None
    #: For S3, the bucket.
    host: str
    port: int | None
    segments: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Url:
        """Parse `text`. Raises `ValueError` with a message that does not quote it."""
        scheme = text.partition("://")[0].lower()
        if scheme not in DEFAULT_PORTS:
            raise ValueError(
                "has an unsupported URL scheme; use smb://, s3://, sftp:// or a directory"
            )
        if (match := _URL.fullmatch(text)) is None:
            raise ValueError(f"should have the form {_URL_TEMPLATES[scheme]}")
        path = (match["path"] or "").removesuffix("/")
        segments = tuple(path.split("/")) if path else ()
        port = int(match["port"]) if match["port"] else DEFAULT_PORTS[scheme]
        if {"", ".", ".."} & set(segments) or (scheme == "smb" and (not segments or "\\" in path)):
            raise ValueError(
                f'should have the form {_URL_TEMPLATES[scheme]}, with no "//", "." or ".."'
            )
        if scheme == "s3" and port is not None:
            raise ValueError("should start with a bucket; set the server in the option endpoint")
        if port is not None and not 0 < port < 2**16:
            raise ValueError("has a port outside the range 1 to 65535")
        host = match["host"] if scheme == "s3" else match["host"].lower()
        return cls(scheme, match["user"] or None, match["password"], host, port, segments)

    @property
    def _authority(self) -> str:
        return self.host + (f":{self.port}" if self.port != DEFAULT_PORTS[self.scheme] else "")

    @property
    def location(self) -> str:
        return decode_path(
            os.fsencode("/".join([f"{self.scheme}:/", self._authority, *self.segments, ""]))
        )

    @property
    def root(self) -> Url:
        """The URL of the share, bucket or server root, which one connection serves."""
        return self._replace(segments=self.segments[: self.scheme == "smb"])

    def to_string(self) -> str:
        """Return the URL as a string, including any credentials."""
        userinfo = (self.user or "") + (f":{self.password}" if self.password else "")
        return "/".join(
            [
                f"{self.scheme}:/",
                (f"{userinfo}@" if userinfo else "") + self._authority,
                *self.segments,
            ]
        )


def is_within(inner: str, outer: str) -> bool:
    """Return whether the URL `inner` is at or under `outer`, allowing for host name aliases."""
    try:
        inner_url, outer_url = Url.parse(inner), Url.parse(outer)
    except ValueError:
        return False
    fold = str.upper if inner_url.scheme == "smb" else str
    prefix = inner_url.segments[: len(outer_url.segments)]
    if (inner_url.scheme, inner_url.port, *map(fold, prefix)) != (
        outer_url.scheme,
        outer_url.port,
        *map(fold, outer_url.segments),
    ):
        return False
    return inner_url.host == outer_url.host or (
        inner_url.scheme != "s3"
        and bool(_resolve_addresses(inner_url.host) & _resolve_addresses(outer_url.host))
    )


def _resolve_addresses(host: str) -> set[object]:
    import socket

    with suppress(OSError, UnicodeError):
        return {address_info[4][0] for address_info in socket.getaddrinfo(host.strip("[]"), None)}
    return set()
