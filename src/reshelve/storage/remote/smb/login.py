"""Logging in to a share, which smbprotocol does. It then hands over the socket and the keys."""

import socket
import threading
import uuid
from typing import NamedTuple

from smbprotocol.connection import Ciphers, Connection, Dialects, SMB2Echo
from smbprotocol.exceptions import SMBAuthenticationError, SMBException, SMBResponseException
from smbprotocol.session import Session
from smbprotocol.tree import TreeConnect

from reshelve.errors import Refused, format_error
from reshelve.storage.remote.client import ConnectionLostError, ConnectionOptions
from reshelve.storage.remote.smb.crypto import CMAC, HMAC, Encryption, Signing
from reshelve.storage.remote.smb.statuses import BAD_SHARE, DENIED, LOGIN_FAULTS

_HINT = "give user and password, or set RESHELVE_SMB_USER and RESHELVE_SMB_PASSWORD"
_ONE_CREDIT, _LARGEST = 1 << 16, 1 << 20


class Granted(NamedTuple):
    socket: socket.socket
    session: int
    tree: int
    seal: Signing | Encryption
    #: The next message's number, and how many may follow unanswered.
    number: int
    credits: int
    #: Whether a large message takes several credits.
    charges: bool
    #: The most to read or write in one request.
    block: int


def log_in(login: ConnectionOptions) -> Granted:
    url = login.url
    connection = Connection(uuid.uuid4(), url.host.strip("[]"), url.port, require_signing=True)
    # The library would wait for ever on a server that falls silent.
    watchdog = threading.Timer(login.read_timeout, _hang_up, [connection])
    watchdog.daemon = True
    watchdog.start()
    try:
        return _granted(connection, login)
    except Exception as error:
        _hang_up(connection)
        raise _explained(error, login) from None
    finally:
        watchdog.cancel()


def _hang_up(connection: Connection) -> None:
    if connection.transport is not None:
        connection.transport.close()


def _granted(connection: Connection, login: ConnectionOptions) -> Granted:
    connection.connect(timeout=login.read_timeout)
    transport, receive = connection.transport, connection.transport.recv
    leaving, left = threading.Event(), threading.Event()

    def until_leaving(timeout: float) -> bytes | None:
        """The library's listener ends when it is given nothing."""
        message: bytes | None = receive(timeout)
        if not leaving.is_set():
            return message
        left.set()
        return None

    transport.recv = until_leaving
    user = login.user and login.user.replace(";", "\\")
    encrypts = bool(connection.supports_encryption)
    session = Session(connection, user, login.password, require_encryption=encrypts)
    session.connect()
    tree = TreeConnect(session, rf"\\{connection.server_name}\{login.url.segments[0]}")
    tree.connect()
    leaving.set()
    connection.send(SMB2Echo(), sid=session.session_id, credit_request=1)
    if not left.wait(login.read_timeout) or not transport.connected:
        raise ConnectionLostError("the server does not answer")
    window = connection.sequence_window
    # The answer to the echo has made good the credit that it took.
    credits = window["high"] - window["low"] + 1
    block = min(connection.max_read_size, connection.max_write_size, connection.max_transact_size)
    affordable = max(credits // 4, 1) * _ONE_CREDIT if connection.supports_multi_credit else 0
    return Granted(
        transport._sock,
        session.session_id,
        tree.tree_connect_id,
        _seal(connection, session),
        window["low"],
        credits,
        connection.supports_multi_credit,
        min(block, affordable or _ONE_CREDIT, _LARGEST),
    )


def _seal(connection: Connection, session: Session) -> Signing | Encryption:
    if session.encrypt_data:
        is_gcm = connection.cipher_id in (Ciphers.AES_128_GCM, Ciphers.AES_256_GCM)
        keys = session.encryption_key, session.decryption_key
        return Encryption(session.session_id, *keys, is_gcm)
    algorithm = connection.signing_algorithm_id
    if algorithm is None:
        algorithm = CMAC if connection.dialect >= Dialects.SMB_3_0_0 else HMAC
    return Signing(session.signing_key, algorithm)


def _explained(error: Exception, login: ConnectionOptions) -> Exception:
    place = login.url.root.location
    if isinstance(error, SMBResponseException):
        if why := LOGIN_FAULTS.get(error.status):
            return Refused(f"{place} refused the login: {why}; {_HINT}")
        if error.status == BAD_SHARE:
            return Refused(f"there is no share {place}; check its name")
        if error.status == DENIED:
            return Refused(f"{place} does not let this user in; ask for access to the share")
        return ConnectionLostError(f"status {error.status:#x}")
    if isinstance(error, SMBAuthenticationError):
        return Refused(f"cannot log in to {place}; {_HINT}")
    if isinstance(error, SMBException) and "guest" in str(error):
        return Refused(f"{place} refused the login: it takes this user for a guest; {_HINT}")
    if isinstance(error, ConnectionLostError):
        return error
    cause = error.__cause__ or error
    return ConnectionLostError(
        format_error(cause) if isinstance(cause, OSError) else "no answer in SMB 2 or 3"
    )
