"""Requests to one bucket. botocore finds the keys; its client is slower than a server."""

import errno
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError

from reshelve.errors import Refused, format_error
from reshelve.storage.remote.client import ConnectionLostError, ConnectionOptions, build_os_error
from reshelve.storage.remote.s3.connections import Connections, Response
from reshelve.storage.remote.s3.signing import signed

#: Of botocore's ways to find keys, those that ask no other server: above all, no metadata address.
_OFFLINE = ("env", "shared-credentials-file", "custom-process", "config-file")
_LOGIN_FAULTS = {
    "InvalidAccessKeyId": "the access key is wrong",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "InvalidToken": "the session token is wrong",
    "ExpiredToken": "the session token has expired",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
}
_ERRORS: dict[str, tuple[int, str | None]] = {
    "InvalidObjectState": (errno.ENODATA, "it is archived; restore it first"),
    "KeyTooLongError": (errno.ENAMETOOLONG, None),
    **dict.fromkeys(("QuotaExceeded", "XMinioStorageFull"), (errno.ENOSPC, None)),
}
_PASSING = ("InternalError", "OperationAborted", "RequestTimeout", "SlowDown")
_BY_STATUS = {403: errno.EACCES, 404: errno.ENOENT, 416: errno.ERANGE, 501: errno.ENOTSUP}
_UNSIGNED = {"accept-encoding": "identity", "user-agent": "reshelve"}
#: A server may say nothing while it copies an object, or joins its parts.
_SLOWER = 10


class _Profile(NamedTuple):
    keys: Credentials | None
    settings: Mapping[str, str]


@lru_cache(8)
def _profile(environment: tuple[tuple[str, str], ...], needs_keys: bool) -> _Profile:
    from botocore.session import Session

    session = Session()
    resolver = session.get_component("credential_provider")
    resolver.providers = [p for p in resolver.providers if p.METHOD in _OFFLINE]
    return _Profile(
        resolver.load_credentials() if needs_keys else None, session.get_scoped_config()
    )


def parsed(data: bytes) -> ElementTree.Element:
    """With no namespace in its tags."""
    try:
        root = ElementTree.fromstring(data)
    except ElementTree.ParseError:
        raise ConnectionLostError("its answer is not S3's") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


class Wire:
    def __init__(self, login: ConnectionOptions) -> None:
        self._login, self.bucket = login, login.url.host
        if bool(login.user) != bool(login.password):
            raise Refused(
                "S3 needs an access key and a secret key; give both user and password, "
                "or set RESHELVE_S3_USER and RESHELVE_S3_PASSWORD"
            )
        environment = {k: v for k, v in os.environ.items() if k.startswith("AWS_")}
        try:
            profile = _profile(tuple(environment.items()), not login.user)
        except BotoCoreError as error:
            raise Refused(f"cannot read the AWS keys ({type(error).__name__}); set them") from None
        self.keys = Credentials(login.user, login.password) if login.user else profile.keys
        self._endpoint = login.endpoint or profile.settings.get("endpoint_url")
        self._authorities = environment.get("AWS_CA_BUNDLE") or profile.settings.get("ca_bundle")
        self.aim(login.region or profile.settings.get("region") or "us-east-1")

    def aim(self, region: str) -> None:
        self.region, self._prefix = region, f"/{self.bucket}/"
        origin = f"https://s3.{region}.amazonaws.com"
        if self._endpoint:
            given = urlsplit(self._endpoint)
            origin = f"{given.scheme}://{given.netloc}"
            self._prefix = given.path.rstrip("/") + self._prefix
        elif self.bucket.replace("-", "").isalnum() and self.bucket == self.bucket.lower():
            # A name with a dot would not fit the certificate.
            origin, self._prefix = f"https://{self.bucket}.s3.{region}.amazonaws.com", "/"
        address = urlsplit(origin)
        self._host = address.netloc.lower().removesuffix(
            ":443" if address.scheme == "https" else ":80"
        )
        try:
            if address.scheme not in ("http", "https") or address.port == 0:
                raise ValueError
            self._connections = Connections(address, self._authorities, self._login.read_timeout)
        except ValueError:
            raise Refused("the endpoint should look like https://host:9000") from None
        except OSError as error:
            raise Refused(f"cannot read {self._authorities}: {format_error(error)}") from None

    def send(
        self,
        method: str,
        key: bytes = b"",
        query: Mapping[str, str | bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        *,
        streaming: bool = False,
    ) -> Response:
        """The response, whatever its status. The names of `headers` are in lower case."""
        target = self._prefix + quote(key)
        target += "?" + urlencode(sorted(query.items()), quote_via=quote) if query else ""
        sent = {"host": self._host, **(headers or {})}
        if self.keys is not None:
            try:
                keys = self.keys.get_frozen_credentials()
            except BotoCoreError:
                raise ConnectionLostError("the keys cannot be renewed") from None
            sent = signed(keys, self.region, method, target, sent, body)
        is_slow = "x-amz-copy-source" in sent or (method == "POST" and bool(body))
        silence = self._login.read_timeout * (_SLOWER if is_slow else 1)
        response = self._connections.send(method, target, sent | _UNSIGNED, body, silence)
        if not streaming:
            response.read()
        return response

    def checked(self, response: Response) -> Response:
        if response.status < 300:
            return response
        try:
            code = parsed(response.read()).findtext("Code") or ""
        except ConnectionLostError:
            code = ""
        raise self.error_for(response.status, code)

    def answer(self, response: Response) -> ElementTree.Element:
        """A request that takes long has the status 200 before it is known to succeed."""
        root = parsed(self.checked(response).read())
        if root.tag == "Error":
            raise self.error_for(response.status, root.findtext("Code") or "")
        return root

    def error_for(self, status: int, code: str) -> Exception:
        """Only the code is passed on: the rest of an error repeats the access key."""
        place = self._login.url.root.location
        if code in _LOGIN_FAULTS:
            return UnexpectedResponseError(f"{place} refused the login: {_LOGIN_FAULTS[code]}")
        if code == "NoSuchBucket":
            return UnexpectedResponseError(
                f"there is no bucket {place}; check its name and the endpoint"
            )
        if code in _ERRORS:
            return build_os_error(*_ERRORS[code])
        if status in _BY_STATUS:
            return build_os_error(_BY_STATUS[status])
        words = f"the server answers {status} {code}".strip()
        passes = status >= 500 or status in (408, 429) or code in _PASSING
        return ConnectionLostError(words) if passes else build_os_error(errno.EPROTO, words)


class UnexpectedResponseError(ConnectionLostError):
    """What would strike every request. Logging in again tells whether it lasts."""
