"""A content-addressed directory that stores each distinct text as a UTF-8 file.

A term list may be split into parts, so that terms common to many lists are stored once. Its name is
then the path of its own part, followed by `+` and the hash of each shared part.
"""

import codecs
import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from reshelve.errors import DocumentError, ErrorCode

_INVALID_CHARACTERS = re.compile("[\0\ud800-\udfff\uffff]")
_CHUNK_BYTES = 1 << 20
TEXT_MISSING_MESSAGE = "stored text is missing from the history; run the job with --full"


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, with spaces for characters that tables and sidecars cannot store."""
    if "\0" not in text and "\uffff" not in text:
        with suppress(UnicodeEncodeError):
            return text.encode()
    return _INVALID_CHARACTERS.sub(" ", text).encode()


def _get_text_path(digest: str, directory: str) -> str:
    return os.path.join(directory, digest[:2], digest + ".txt")


def join_part_names(own_path: str, shared_paths: Iterable[str]) -> str:
    """Return the name of the term list that consists of `own_path` and `shared_paths`."""
    return "+".join(
        [
            own_path,
            *sorted(
                {os.path.basename(shared_path).removesuffix(".txt") for shared_path in shared_paths}
            ),
        ]
    )


def split_part_names(name: str) -> tuple[str, list[str]]:
    """Return the own path and the shared paths in `name`. The inverse of `join_part_names`."""
    digests = os.path.basename(name).split("+")[1:]
    shared_paths = [
        _get_text_path(digest, os.path.dirname(os.path.dirname(name))) for digest in digests
    ]
    return name.rsplit("+", len(digests))[0], shared_paths


class TextWriter:
    def __init__(self, directory: str | None, spill_directory: str | None) -> None:
        self._directory, self._digest, self.size = directory, hashlib.sha256(), 0
        descriptor, self._temporary_path = tempfile.mkstemp(dir=spill_directory)
        self._file = open(descriptor, "wb")  # noqa: SIM115

    def write(self, text: str) -> None:
        data = encode_text(text)
        self._digest.update(data)
        self.size += self._file.write(data)

    def commit(self) -> str:
        """Move the text into the store, and return its path."""
        if not self._directory:
            raise ValueError("cannot store text: the context has no text_folder")
        self._file.close()
        path = _get_text_path(self._digest.hexdigest(), self._directory)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.replace(self._temporary_path, path)
        return path

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(FileNotFoundError):
            os.unlink(self._temporary_path)


def store_text(text: str, directory: str | None, spill_directory: str | None) -> tuple[str, int]:
    """Store `text` in `directory`, and return its path and size in bytes."""
    with closing(TextWriter(directory, spill_directory)) as writer:
        writer.write(text)
        return writer.commit(), writer.size


def merge_term_lists(files: Iterable[str]) -> str:
    """Return the disjoint term lists in `files` as one list, as `term_lists.dump` writes it."""
    terms = sorted(chain(*map(_load_terms, files)), key=itemgetter("code", "target_text"))
    return json.dumps({"terms": terms}, ensure_ascii=False)


@lru_cache(4)
def _load_terms(file: str) -> Any:
    return json.loads(Path(file).read_text("utf-8"))["terms"]


def open_text(path: str, size: int) -> IO[bytes]:
    """Open the stored text at `path`. Raise `DocumentError` unless it has `size` bytes."""
    own_path, shared_paths = split_part_names(path)
    # A corrupt part raises ValueError, as invalid JSON or UTF-8.
    with suppress(FileNotFoundError, ValueError):
        if shared_paths:
            if len(data := merge_term_lists([own_path, *shared_paths]).encode()) == size:
                return io.BytesIO(data)
        elif os.path.getsize(path) == size:
            return open(path, "rb")
    raise DocumentError(TEXT_MISSING_MESSAGE, ErrorCode.STORED_TEXT_LOST)


def load_text(path: str, size: int, limit: int | None = None) -> str:
    with open_text(path, size) as file:
        return file.read(size if limit is None else min(size, limit)).decode(errors="ignore")


def iter_text_chunks(path: str, size: int) -> Iterator[str]:
    """Yield the text at `path` in chunks that end at a line break, unless the line is very long."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open_text(path, size) as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
            yield decoder.decode(chunk)
