"""Computing values from each document's content."""

import hashlib
import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshelve.errors import DocumentError, ErrorCode, Failure, Stopped, to_failure
from reshelve.logs.sanitizer import format_exception
from reshelve.storage import Storage, is_remote
from reshelve.storage.retry import call_with_retry, is_out_of_space, map_with_threads

logger = logging.getLogger(__name__)

#: Called with the storage, a location, the expected stat (or None) and any extra inputs. Returns
#: one value per output column.
ReadFunction = Callable[..., tuple[Any, ...]]

#: A document's values, or its failure.
Result = tuple[Any, ...] | Failure
PostprocessFunction = Callable[[list[Result]], list[Result]]

#: Errors in fetching one file, which do not apply to other files with the same content.
FETCH_ERROR_CODES = (ErrorCode.READ_FAILED.value, ErrorCode.SOURCE_CHANGED.value)


class ReadTask(NamedTuple):
    read: ReadFunction
    storage: Storage
    #: Location, size, mtime and ctime, then one column per extra input.
    columns: Sequence[Sequence[Any]]
    postprocess: PostprocessFunction | None = None


def read_documents(task: ReadTask) -> list[Result]:
    """Apply `task.read` to each row of `task.columns`, and return the values or failures."""
    read, storage = task.read, task.storage

    def read_row(row: tuple[Any, ...]) -> Result:
        try:
            return call_with_retry(
                read, storage, row[0], None if row[2] is None else row[1:4], *row[4:]
            )
        except OSError as error:
            if is_out_of_space(error):
                raise
            return to_failure(error, ErrorCode.READ_FAILED, "cannot read the file: ")
        except Stopped:
            raise
        except (Exception, SystemExit) as error:
            if not isinstance(error, DocumentError):
                logger.warning("unexpected error in one document\n%s", format_exception(error))
            return to_failure(error, ErrorCode.STAGE_ERROR)

    results = map_with_threads(
        read_row, list(zip(*task.columns, strict=True)), remote=is_remote(storage)
    )
    return task.postprocess(results) if task.postprocess else results


def compute_sha256(storage: Storage, location: str, expect: Sequence[int] | None = None) -> str:
    digest = hashlib.sha256()
    for chunk in storage.read(location, expect):
        digest.update(chunk)
    return digest.hexdigest()


def read_content_hash(storage: Storage, location: str, expect: Sequence[int] | None) -> tuple[str]:
    return (compute_sha256(storage, location, expect),)


@dataclass(frozen=True)
class DigestReader:
    """Computes the digests of `algorithms` in one pass over the content."""

    algorithms: tuple[str, ...]

    def __call__(
        self, storage: Storage, location: str, expect: Sequence[int] | None
    ) -> tuple[str, ...]:
        digests = {name: hashlib.new(name, usedforsecurity=False) for name in self.algorithms}
        for chunk in storage.read(location, expect):
            for digest in digests.values():
                digest.update(chunk)
        return tuple(digests[name].hexdigest() for name in self.algorithms)


def read_head_checksum(storage: Storage, location: str, expect: Sequence[int] | None) -> tuple[int]:
    """Return the CRC of the first 4 KiB, which distinguishes most files of equal size cheaply."""
    return (zlib.crc32(b"".join(storage.read(location, expect, 4096))),)


def read_file_stat(
    storage: Storage, location: str, expect: Sequence[int] | None
) -> tuple[Any, ...]:
    return tuple(storage.stamp(location) or (None, None, None))
