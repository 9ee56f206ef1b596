"""One connection per server and process, with automatic reconnection."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

from reshelve.errors import ErrorCode, Refused, Stopped, format_install_hint
from reshelve.storage.remote.client import ConnectionLostError, ConnectionOptions, RemoteClient

logger = logging.getLogger(__name__)

#: After one thread has timed out, the others fail immediately for this long.
_FAILURE_CACHE_SECONDS = 5.0
_MAX_RETRY_DELAY_SECONDS = 2.0


class Session:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: RemoteClient | None = None
        self._cached_failure = 0.0, ""

    def open(self, options: ConnectionOptions) -> None:
        """Connect without retries, before any work. An earlier job's connection may be dead."""
        with self._lock:
            self._cached_failure = 0.0, ""
            try:
                if self._client is not None:
                    self._client.get_entry(b"")
                    return
            except ConnectionLostError, OSError:
                self._close_client()
            try:
                self._client = _connect_client(options)
            except ConnectionLostError as error:
                raise Refused(
                    f"cannot reach {options.url.root.location} ({error}); check the address"
                ) from None

    def get_client(
        self, options: ConnectionOptions, failed_client: RemoteClient | None
    ) -> RemoteClient:
        """Return a client other than `failed_client`. Raise `Stopped` if reconnecting times out."""
        if (client := self._client) is not None and client is not failed_client:
            return client
        with self._lock:
            if self._client is failed_client:
                if failed_client is not None:
                    logger.warning(
                        "lost the connection to %s; reconnecting", options.url.root.location
                    )
                self._close_client()
            if self._client is None:
                if time.monotonic() < self._cached_failure[0]:
                    raise Stopped(self._cached_failure[1], ErrorCode.SERVER_UNAVAILABLE)
                try:
                    self._client = _connect_with_retry(options)
                except (Refused, Stopped) as error:
                    self._cached_failure = time.monotonic() + _FAILURE_CACHE_SECONDS, str(error)
                    raise Stopped(str(error), ErrorCode.SERVER_UNAVAILABLE) from None
            return self._client

    def _close_client(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None


def _connect_with_retry(options: ConnectionOptions) -> RemoteClient:
    """Connect, retrying until `options.timeout`.

    A rejected login is not retried, since that could lock the account.
    """
    deadline, delay = time.monotonic() + options.timeout, 0.05
    while True:
        try:
            return _connect_client(options)
        except ConnectionLostError as error:
            if time.monotonic() > deadline:
                raise Stopped(
                    f"{options.url.root.location} has been unreachable for {options.timeout:g} s "
                    f"({error}); once it is available, run the job again to resume",
                    ErrorCode.SERVER_UNAVAILABLE,
                ) from None
        logger.info("no connection to %s; retrying in %g s", options.url.root.location, delay)
        time.sleep(delay)
        delay = min(2 * delay, _MAX_RETRY_DELAY_SECONDS)


def _connect_client(options: ConnectionOptions) -> RemoteClient:
    scheme = options.url.scheme
    try:
        connect: Callable[[ConnectionOptions], RemoteClient] = import_module(
            f"{__package__}.{scheme}"
        ).connect
        client = connect(options)
    except ModuleNotFoundError as error:
        raise Refused(f"{scheme}:// needs {error.name}; {format_install_hint(scheme)}") from None
    # A server with hung disks still accepts logins, so probe its root.
    with suppress(OSError):
        client.get_entry(b"")
    return client


_sessions: dict[ConnectionOptions, Session] = {}
_sessions_by_directory: dict[ConnectionOptions, Session] = {}


def get_session(options: ConnectionOptions) -> Session:
    if (session := _sessions_by_directory.get(options)) is None:
        root_options = replace(options, url=options.url.root)
        session = _sessions_by_directory[options] = _sessions.setdefault(root_options, Session())
    return session
