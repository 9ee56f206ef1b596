"""Computes a short MinHash signature of each text, in worker processes.

The fraction of equal bytes in two signatures estimates the Jaccard similarity of the two texts'
sets of three-word shingles.
"""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshelve.content import ExtractionOptions
from reshelve.errors import DocumentError, ErrorCode
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.storage import Storage, text_store
from reshelve.tasks.extract_text import get_file_size, open_seekable_copy

#: Changing this invalidates cached signatures.
VERSION = 1
SIGNATURE_LENGTH = 256
#: A text with fewer distinct shingles is too short to compare.
MIN_SHINGLE_COUNT = 20

# In scripts without spaces between words, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
# Hyphens are removed, since PDF line-break hyphens are indistinguishable from original ones.
_HYPHEN = re.compile(r"[-\u00ad\u2010]\n?")
_BLOCK_CHARACTERS, _SHINGLE_BATCH_SIZE = 1 << 18, 512
_SEEDS = np.frombuffer(hashlib.shake_128(b"reshelve").digest(8 * SIGNATURE_LENGTH), "<u4").reshape(
    2, SIGNATURE_LENGTH
)
_FACTORS, _OFFSETS = _SEEDS[0] | 1, _SEEDS[1]
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

#: Whether the text was read completely, its signature, and the signature's 64-bit digest.
SignatureResult = tuple[bool, bytes | None, int | None]


class MinHasher:
    """Computes a signature incrementally. The result does not depend on chunk boundaries."""

    def __init__(self) -> None:
        self._min_hashes = np.full(SIGNATURE_LENGTH, 2**32 - 1, np.uint32)
        self._buffer, self._trailing_word_hashes = "", np.empty(0, np.uint64)
        self._sample_shingles: set[int] = set()

    def write(self, text: str) -> None:
        text, start = self._buffer + text, 0
        while len(text) - start > _BLOCK_CHARACTERS:
            end = text.rfind(" ", start, start + _BLOCK_CHARACTERS) + 1 or start + _BLOCK_CHARACTERS
            self._hash_block(text[start:end])
            start = end
        self._buffer = text[start:]

    def _hash_block(self, text: str) -> None:
        """Update the minimum hashes with the shingles of `text`."""
        words = _WORD.findall(_HYPHEN.sub("", unicodedata.normalize("NFKC", text).casefold()))
        word_hashes = np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint64, len(words))
        word_hashes = np.concatenate([self._trailing_word_hashes, word_hashes])
        self._trailing_word_hashes = word_hashes[-2:]
        mixed_hashes = (
            (word_hashes[:-2] * _HASH_MULTIPLIER + word_hashes[1:-1]) * _HASH_MULTIPLIER
            + word_hashes[2:]
        ) * _HASH_MULTIPLIER
        shingles = (mixed_hashes >> np.uint64(32)).astype(np.uint32)
        if len(self._sample_shingles) < MIN_SHINGLE_COUNT:
            self._sample_shingles.update(shingles.tolist())
        for start in range(0, len(shingles), _SHINGLE_BATCH_SIZE):
            permuted_hashes = shingles[start : start + _SHINGLE_BATCH_SIZE, None] * _FACTORS
            permuted_hashes += _OFFSETS
            np.minimum(self._min_hashes, permuted_hashes.min(axis=0), out=self._min_hashes)

    def finish(self) -> SignatureResult:
        """Return the result; its signature and digest are None if the text is too short."""
        self._hash_block(self._buffer)
        if len(self._sample_shingles) < MIN_SHINGLE_COUNT:
            return True, None, None
        # The low byte of each minimum hash is nearly as discriminating as all four bytes.
        signature = self._min_hashes.astype(np.uint8).tobytes()
        digest = hashlib.blake2b(signature, digest_size=8).digest()
        return True, signature, int.from_bytes(digest, signed=True)


def hash_stored_text(
    storage: Storage, location: str, expected_stat: Sequence[int] | None
) -> SignatureResult:
    """Return the signature of the text at `location` in the history's text store."""
    assert expected_stat is not None
    hasher = MinHasher()
    for chunk in text_store.iter_text_chunks(location, expected_stat[0]):
        hasher.write(chunk)
    return hasher.finish()


@dataclass(frozen=True)
class DocumentHasher:
    """Extracts a document's text and returns its signature, without storing the text."""

    settings: ExtractionOptions
    guard: ResourceLimits

    def __call__(
        self, storage: Storage, location: str, expected_stat: Sequence[int] | None
    ) -> SignatureResult:
        from reshelve.content.extraction import extract_document

        hasher = MinHasher()
        with (
            open_seekable_copy(
                storage, location, expected_stat, self.guard.spill_directory
            ) as file,
            self.guard.enforce(location, get_file_size(file)),
        ):
            result = extract_document(file, hasher.write, self.settings)
        if result.status == "failed":
            raise DocumentError(f"cannot extract text: {result.reason}", ErrorCode.TEXT_UNREADABLE)
        return hasher.finish() if result.status in ("complete", "empty") else (False, None, None)
