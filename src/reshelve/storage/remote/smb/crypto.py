"""Signing and encrypting messages: [MS-SMB2] 3.1.4.1 and 3.1.4.3."""

import hmac
import itertools
import os
import struct
from collections.abc import Iterator, Sequence

from cryptography.hazmat.primitives import cmac
from cryptography.hazmat.primitives.ciphers.aead import AESCCM, AESGCM
from cryptography.hazmat.primitives.ciphers.algorithms import AES

from reshelve.storage.remote.client import ConnectionLostError
from reshelve.storage.remote.smb.statuses import PENDING

HMAC, CMAC, GMAC = 0, 1, 2
_ENCRYPTED = b"\xfdSMB"
_FROM_SERVER = 0x1
_UNASKED = b"\xff" * 8
_INTERIM = PENDING.to_bytes(4, "little")
_UNSIGNED = bytes(16)


def _parts(message: bytes) -> Iterator[bytes]:
    at = 0
    while step := int.from_bytes(message[at + 20 : at + 24], "little"):
        yield message[at : at + step]
        at += step
    yield message[at:]


class Signing:
    flags = 0x8

    def __init__(self, key: bytes, algorithm: int) -> None:
        self._key, self._algorithm, self._gmac = key, algorithm, AESGCM(key)

    def _signature(self, part: bytes) -> bytes:
        if self._algorithm == GMAC:
            nonce = part[24:32] + (part[16] & _FROM_SERVER).to_bytes(4, "little")
            return self._gmac.encrypt(nonce, b"", part)
        if self._algorithm == HMAC:
            return hmac.digest(self._key, part, "sha256")[:16]
        digest = cmac.CMAC(AES(self._key))
        digest.update(part)
        return digest.finalize()

    def sealed(self, parts: Sequence[bytes]) -> bytes:
        return b"".join(part[:48] + self._signature(part) + part[64:] for part in parts)

    def opened(self, message: bytes) -> Iterator[bytes]:
        for part in _parts(message):
            # These two kinds are not signed, and nothing is taken from them but credits.
            if part[8:12] != _INTERIM and part[24:32] != _UNASKED:
                wanted = self._signature(part[:48] + _UNSIGNED + part[64:])
                if not hmac.compare_digest(wanted, part[48:64]):
                    raise ConnectionLostError("a reply has a wrong signature")
            yield part


class Encryption:
    flags = 0

    def __init__(self, session: int, ours: bytes, theirs: bytes, is_gcm: bool) -> None:
        cipher = AESGCM if is_gcm else AESCCM
        self._session, self._ours, self._theirs = session, cipher(ours), cipher(theirs)
        self._length = 12 if is_gcm else 11
        # The login has used a few random nonces under the same key.
        self._nonces = itertools.count(int.from_bytes(os.urandom(10)))

    def sealed(self, parts: Sequence[bytes]) -> bytes:
        plain, nonce = b"".join(parts), next(self._nonces).to_bytes(self._length)
        header = struct.pack("<16sIHHQ", nonce, len(plain), 0, 1, self._session)
        secret = memoryview(self._ours.encrypt(nonce, plain, header))
        return b"".join((_ENCRYPTED, secret[-16:], header, secret[:-16]))

    def opened(self, message: bytes) -> Iterator[bytes]:
        if not message.startswith(_ENCRYPTED):
            raise ConnectionLostError("a reply is not encrypted")
        nonce, header = message[20 : 20 + self._length], message[20:52]
        secret = b"".join((memoryview(message)[52:], message[4:20]))
        return _parts(self._theirs.decrypt(nonce, secret, header))
