"""Listing records from the operating system.

Python's `os.stat` has no creation time on Linux, so `statx` is called directly there.
"""

import ctypes
import os
import stat
import sys
import threading
from collections.abc import Sequence
from itertools import compress, count, repeat

from reshelve.storage import HAS_CREATED, HAS_OWNER, RECORD

_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_NO_FOLLOW, _ALL_FIELDS = 0x100, 0xFFF
_STATX_SIZE = 256
_RECORDS_PER_BUFFER = 1024
_JUNCTION_REPARSE_TAG = 0xA0000003
_NANOSECONDS_PER_SECOND = 10**9
_EMPTY_RECORD = bytes(RECORD.size)


class _RecordBuffer(threading.local):
    """The output buffer of `statx`. Each call overwrites the unused tail of the previous result."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(RECORD.size * _RECORDS_PER_BUFFER + _STATX_SIZE)
        self.pointers = [
            ctypes.byref(self.buffer, i * RECORD.size) for i in range(_RECORDS_PER_BUFFER)
        ]


_record_buffer = _RecordBuffer()


def get_ctime(info: os.stat_result) -> int:
    """Return the ctime in nanoseconds, or 0 on Windows, where `st_ctime` is the creation time."""
    return 0 if sys.platform == "win32" else info.st_ctime_ns


def stat_entries(directory: bytes, names: Sequence[bytes]) -> tuple[bytes, dict[int, OSError]]:
    """Return a `RECORD` for each of `names`, zeroed on error, and the errors by index."""
    records = bytearray()
    fallback_indexes: Sequence[int]
    if _statx is None:
        records += _EMPTY_RECORD * len(names)
        fallback_indexes = range(len(names))
    else:
        return_codes: list[int] = []
        descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
        try:
            for start in range(0, len(names), _RECORDS_PER_BUFFER):
                batch = names[start : start + _RECORDS_PER_BUFFER]
                flags, fields = repeat(_NO_FOLLOW), repeat(_ALL_FIELDS)
                return_codes += map(
                    _statx, repeat(descriptor), batch, flags, fields, _record_buffer.pointers
                )
                records += memoryview(_record_buffer.buffer)[: len(batch) * RECORD.size]
        finally:
            os.close(descriptor)
        fallback_indexes = list(compress(count(), return_codes)) if any(return_codes) else ()
    errors = {}
    for index in fallback_indexes:
        try:
            record = _pack_record(os.lstat(directory + names[index]))
        except OSError as error:
            record, errors[index] = _EMPTY_RECORD, error
        records[index * RECORD.size : (index + 1) * RECORD.size] = record
    return bytes(records), errors


def _pack_record(info: os.stat_result) -> bytes:
    creation_time = getattr(
        info, "st_birthtime", info.st_ctime if sys.platform == "win32" else None
    )
    is_junction = getattr(info, "st_reparse_tag", 0) == _JUNCTION_REPARSE_TAG
    return RECORD.pack(
        (0 if sys.platform == "win32" else HAS_OWNER)
        | (0 if creation_time is None else HAS_CREATED),
        info.st_uid,
        info.st_gid,
        stat.S_IFLNK if is_junction else info.st_mode,
        info.st_ino % 2**64,
        info.st_size,
        *divmod(round((creation_time or 0) * _NANOSECONDS_PER_SECOND), _NANOSECONDS_PER_SECOND),
        *divmod(get_ctime(info), _NANOSECONDS_PER_SECOND),
        *divmod(info.st_mtime_ns, _NANOSECONDS_PER_SECOND),
    )


MODE_OFFSET = 28
_FILE_TYPE_TABLE = bytes(byte & 0xF0 for byte in range(256))


def find_indexes_by_type(file_type: int, records: bytes) -> list[int]:
    """Return the indexes of the `records` of `file_type`, such as `stat.S_IFDIR`."""
    types = records[MODE_OFFSET + 1 :: RECORD.size].translate(_FILE_TYPE_TABLE)
    indexes, index = [], -1
    while (index := types.find(file_type >> 8, index + 1)) >= 0:
        indexes.append(index)
    return indexes
