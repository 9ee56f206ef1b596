"""Decoders for the base64 and uuencode content transfer encodings."""

import binascii
from collections.abc import Iterator

_NOT_BASE64 = bytes(
    byte for byte in range(256) if not bytes([byte]).isalnum() and byte not in b"+/="
)


def decode_base64_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    remainder = b""
    for chunk in chunks:
        # Some programs pad every line.
        *padded_segments, remainder = (remainder + chunk.translate(None, _NOT_BASE64)).split(b"=")
        aligned_length = len(remainder) - len(remainder) % 4
        yield b"".join(map(_decode_unpadded, [*padded_segments, remainder[:aligned_length]]))
        remainder = remainder[aligned_length:]
    yield _decode_unpadded(remainder)


def _decode_unpadded(text: bytes) -> bytes:
    return binascii.a2b_base64((text[:-1] if len(text) % 4 == 1 else text) + b"==")


def decode_uuencoded(text: bytes) -> bytes:
    lines = text.partition(b"begin ")[2].partition(b"\nend")[0].splitlines()[1:]
    # Some encoders write more characters than the line's length prefix specifies.
    trimmed_lines = (line[: (((line[0] - 32) & 63) * 4 + 5) // 3] for line in lines if line)
    return b"".join(map(binascii.a2b_uu, trimmed_lines))
