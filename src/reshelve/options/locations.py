"""Options for a local or remote directory."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from reshelve.errors import ErrorCode, Failure, Refused, Stopped, format_error
from reshelve.options.base import (
    LocalPath,
    NonEmptyStr,
    Options,
    ensure_list,
    resolve_option_path,
    validate_local_path,
)
from reshelve.options.credentials import SECRET_MASK, LazyCredential, Secret
from reshelve.storage.spelling import location_of
from reshelve.storage.urls import Url, is_url

if TYPE_CHECKING:
    from reshelve.storage.remote import RemoteStorage

_URL_PARTS = re.compile(r"(?s)(\w+://)([^/]*@)?(.*)")
_OPTIONS_BY_SCHEME = {
    "smb": {"user", "password"},
    "s3": {"user", "password", "endpoint", "region"},
    "sftp": {"user", "password", "key_file", "host_key", "known_hosts"},
}
_AWS_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")


class ExpandedUrl(str):
    """A URL with its variables expanded. A saved job records its `template` instead."""

    template: str


def _attach_template(url: str, template: str) -> str:
    if "${" not in template:
        return url
    expanded_url = ExpandedUrl(url)
    expanded_url.template = template
    return expanded_url


def _expand_variables(template: str) -> str:
    try:
        return Secret(template).reveal()
    except Refused as error:
        raise ValueError(str(error)) from None


def _parse_path_or_url(value: object) -> Path | str:
    template = value.template if isinstance(value, ExpandedUrl) else str(value)
    if isinstance(value, str) and re.match(r"\$\{\w+\}", value):
        value = _expand_variables(value)
    if (
        not isinstance(value, str)
        or not is_url(value)
        or not (parts := _URL_PARTS.fullmatch(value))
    ):
        return resolve_option_path(Path(validate_local_path(value)))
    # Variables are expanded in the host and path, but not in the credentials, which are recorded.
    url = Url.parse(parts[1] + (parts[2] or "") + _expand_variables(parts[3]))
    if url.password and str(Secret(url.password)) == SECRET_MASK:
        raise ValueError("contains a password; put it in an environment variable and write ${NAME}")
    return _attach_template(url.to_string(), template)


def _parse_endpoint(template: str) -> str:
    endpoint = _expand_variables(template)
    if not re.fullmatch(r"https?://(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w/.-]*)?", endpoint):
        raise ValueError("should have the form https://host:9000, without credentials")
    return _attach_template(endpoint, template)


#: A local directory, or a URL string.
PathOrUrl = Annotated[Path | str, PlainValidator(_parse_path_or_url, json_schema_input_type=str)]


def to_location(path: Path | str) -> str:
    return Url.parse(path).location if isinstance(path, str) else location_of(path)


class RemoteOptions(Options):
    #: For a URL: the user, or the S3 access key. By default from the URL, or the environment.
    user: NonEmptyStr | None = None
    #: For a URL: the password, S3 secret key or SSH key's passphrase, as `${NAME}`.
    password: LazyCredential | None = None
    #: For S3: the endpoint URL, if it is not AWS. By default, `AWS_ENDPOINT_URL`.
    endpoint: Annotated[str, AfterValidator(_parse_endpoint)] | None = None
    #: For S3. By default `AWS_REGION`, or the region that the server reports.
    region: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    #: For SFTP: the private key.
    key_file: LocalPath | None = None
    #: For SFTP: the server's key, or its fingerprint as `SHA256:...`.
    host_key: NonEmptyStr | None = None
    #: For SFTP with no `host_key`. By default, `~/.ssh/known_hosts`.
    known_hosts: LocalPath | None = None
    #: For a URL: how many seconds the server may be unreachable before the run stops.
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 30

    @model_validator(mode="before")
    @classmethod
    def _add_default_endpoint(cls, options: Any) -> Any:
        """Default `endpoint` from the environment.

        It is recorded with the job, so that a later `verify` does not fall back to AWS.
        """
        paths: Any = ensure_list(options.get("path"))
        default_endpoint = next(filter(None, map(os.environ.get, _AWS_ENDPOINT_VARIABLES)), None)
        expanded_paths = (os.path.expandvars(path) for path in paths if isinstance(path, str))
        if (
            default_endpoint
            and not options.get("endpoint")
            and any(text[:5].lower() == "s3://" for text in expanded_paths)
        ):
            return {**options, "endpoint": default_endpoint}
        return options

    @model_validator(mode="after")
    def _validate_options_for_scheme(self) -> RemoteOptions:
        paths: Any = ensure_list(self.__dict__["path"])
        root_urls = {Url.parse(path).root if isinstance(path, str) else None for path in paths}
        if len(root_urls) > 1:
            raise ValueError("path: directories must all be local, or all in one share or bucket")
        root_url = root_urls.pop()
        unsupported_options = set().union(*_OPTIONS_BY_SCHEME.values()) - (
            _OPTIONS_BY_SCHEME[root_url.scheme] if root_url else set()
        )
        if provided_options := sorted(
            name for name in unsupported_options if getattr(self, name) is not None
        ):
            location_kind = f"{root_url.scheme}://" if root_url else "a local directory"
            raise ValueError(
                f"{location_kind} does not support {' or '.join(provided_options)}; "
                "remove the option"
            )
        return self

    def _build_remote_storage(
        self, path: str, *, with_acls: bool = False, keep_private: bool = True
    ) -> RemoteStorage:
        from reshelve.storage.remote import RemoteStorage
        from reshelve.storage.remote.client import ConnectionOptions

        url = Url.parse(path)

        def resolve_setting(name: str, *candidates: object) -> str | None:
            """Return the first usable value of `candidates`, or else `RESHELVE_<SCHEME>_<NAME>`."""
            # The history stores a literal password only as its mask.
            secrets = [
                candidate if isinstance(candidate, Secret) else Secret(str(candidate))
                for candidate in candidates
                if candidate
            ]
            values = [value for secret in secrets if (value := secret.reveal()) != SECRET_MASK]
            variable = f"RESHELVE_{url.scheme}_{name}".upper()
            return next(iter(values), None) or os.environ.get(variable) or None

        is_s3 = url.scheme == "s3"
        region = self.region or os.environ.get("AWS_REGION") if is_s3 else None
        connection_options = ConnectionOptions(
            url._replace(user=None, password=None),
            resolve_setting("user", self.user, url.user),
            resolve_setting("password", self.password, url.password),
            self.endpoint and str(self.endpoint),
            region,
            resolve_setting("key_file", self.key_file),
            resolve_setting("host_key", self.host_key),
            resolve_setting("known_hosts", self.known_hosts),
            timeout=self.timeout,
            keep_private=keep_private,
        )
        return RemoteStorage(connection_options, with_acls=with_acls)

    def _check_remote(self, path: str, *, must_exist: bool) -> None:
        """Raise `Refused` unless `path` is a directory or, without `must_exist`, can be one."""
        storage, url = self._build_remote_storage(path), Url.parse(path)
        storage.check_connection()
        try:
            while not storage.is_directory(url.location):
                if storage.stamp(url.location[:-1]):
                    raise Refused(f"{url.location[:-1]} is not a directory; choose a directory")
                if must_exist or url == url.root:
                    message = f"the directory {url.location} does not exist; check the path"
                    raise Refused(Failure(ErrorCode.DIRECTORY_NOT_FOUND, message, url.location))
                url = url._replace(segments=url.segments[:-1])
        except (OSError, Stopped) as error:
            raise Refused(f"cannot open {url.location}: {format_error(error)}") from None
