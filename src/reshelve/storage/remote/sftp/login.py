"""An SSH connection to a server whose key is known, which paramiko makes."""

import base64
import hashlib
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import suppress

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from reshelve.errors import Refused, format_error
from reshelve.storage.remote.client import ConnectionLostError, ConnectionOptions

_WINDOW = 1 << 24
_KEY_FILES = ("id_ed25519", "id_ecdsa", "id_rsa")
_QUICK_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")

# Its thread would print the trace of each dropped connection.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


def log_in(login: ConnectionOptions) -> paramiko.Channel:
    url, transport = login.url, None
    known, revoked = ([], []) if login.host_key else _known_keys(login)
    try:
        connection = socket.create_connection((url.host.strip("[]"), url.port), login.read_timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = paramiko.Transport(connection, default_window_size=_WINDOW)
        transport.banner_timeout = transport.auth_timeout = login.read_timeout
        options = transport.get_security_options()
        options.ciphers = sorted(options.ciphers, key=lambda name: name not in _QUICK_CIPHERS)
        # A server with several keys shows the first kind that is asked for.
        kinds = {key.get_name() for key in known} | set((login.host_key or "").split())
        options.key_types = sorted(options.key_types, key=lambda name: _kind(name) not in kinds)
        transport.start_client(timeout=login.read_timeout)
        _check_host(transport.get_remote_server_key(), known, revoked, login)
        _authenticate(transport, login)
        channel = transport.open_session(timeout=login.read_timeout)
        channel.settimeout(login.read_timeout)
        channel.invoke_subsystem("sftp")
    except BaseException as error:
        if transport is not None:
            transport.close()
        if isinstance(error, OSError):
            raise ConnectionLostError(format_error(error)) from None
        if isinstance(error, paramiko.SSHException | EOFError):
            raise ConnectionLostError(str(error) or "the server closed the connection") from None
        raise
    return channel


def _kind(algorithm: str) -> str:
    return "ssh-rsa" if algorithm.startswith("rsa-sha2") else algorithm


def _known_keys(login: ConnectionOptions) -> tuple[list[paramiko.PKey], list[paramiko.PKey]]:
    """This host's keys, and all that are revoked. paramiko's own reader stops at a marked line."""
    url = login.url
    name = url.host.strip("[]") if url.port == 22 else f"[{url.host.strip('[]')}]:{url.port}"
    known: list[paramiko.PKey] = []
    revoked: list[paramiko.PKey] = []
    path = os.path.expanduser(login.known_hosts or "~/.ssh/known_hosts")
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
        for words in map(str.split, lines):
            is_revoked = words[:1] == ["@revoked"]
            with suppress(InvalidHostKey, paramiko.SSHException, ValueError, IndexError):
                if is_revoked or (words and any(_names(h, name) for h in words[0].split(","))):
                    entry = HostKeyEntry.from_line(" ".join(words[is_revoked:]))
                    if entry is not None and entry.key is not None:
                        (revoked if is_revoked else known).append(entry.key)
    return known, revoked


def _names(written: str, host: str) -> bool:
    if written.startswith("|1|"):
        return len(written) == 60 and paramiko.HostKeys.hash_host(host, written) == written
    return written.lower() == host


def _check_host(
    key: paramiko.PKey,
    known: list[paramiko.PKey],
    revoked: list[paramiko.PKey],
    login: ConnectionOptions,
) -> None:
    digest = base64.b64encode(hashlib.sha256(key.asbytes()).digest()).decode()
    fingerprint, place = "SHA256:" + digest.rstrip("="), login.url.root.location
    pinned = (login.host_key or "").split()
    if fingerprint in pinned or key.get_base64() in pinned or (key in known and key not in revoked):
        return
    if pinned or known:
        raise Refused(
            f"{place} shows the key {fingerprint}, which is not the one expected, so it may be "
            "another machine; ask its administrator"
        )
    raise Refused(
        f"{place} shows the key {fingerprint}, which is not in known_hosts; if its administrator "
        "confirms it, give it as host_key or in RESHELVE_SFTP_HOST_KEY"
    )


def _authenticate(transport: paramiko.Transport, login: ConnectionOptions) -> None:
    place, user = login.url.root.location, login.user
    if not user:
        raise Refused(f"{place} needs a user; put one in the URL, or set RESHELVE_SFTP_USER")
    by_password = login.password and not login.key_file
    for turn, key in enumerate([None] if by_password else _keys(login)):
        try:
            if key is None:
                transport.auth_password(user, login.password or "")
            else:
                transport.auth_publickey(user, key)
        except paramiko.AuthenticationException as error:
            # paramiko raises this too when the connection breaks or stalls meanwhile.
            if "timeout" in str(error) or not (turn or transport.is_active()):
                raise ConnectionLostError("the connection broke during the login") from None
        if transport.is_authenticated():
            return
        if not transport.is_active():
            break
    if by_password:
        raise Refused(f"{place} refused the login: the user or the password is wrong")
    raise Refused(
        f"{place} refused the login: it takes no key of this user's; "
        "give key_file or password, or set RESHELVE_SFTP_KEY_FILE or RESHELVE_SFTP_PASSWORD"
    )


def _keys(login: ConnectionOptions) -> Iterator[paramiko.PKey]:
    """The key that is named, or else the agent's and then those in ~/.ssh."""
    unusable = (OSError, ValueError, TypeError, UnsupportedAlgorithm, paramiko.SSHException)
    if login.key_file:
        try:
            passphrase = login.password.encode() if login.password else None
            key = paramiko.PKey.from_path(os.path.expanduser(login.key_file), passphrase)
        except unusable:
            raise Refused(
                f"cannot use the key {login.key_file}; check the path, "
                "and give its passphrase as password"
            ) from None
        yield key
        return
    agent = paramiko.Agent()
    try:
        yield from agent.get_keys()
    finally:
        agent.close()
    for name in _KEY_FILES:
        with suppress(*unusable):
            yield paramiko.PKey.from_path(os.path.expanduser(f"~/.ssh/{name}"))
