"""Storage on local disks and mounts."""

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from reshelve.errors import DocumentError, ErrorCode, format_error
from reshelve.storage import FileStat, Listing, acls
from reshelve.storage.spelling import decode_path, encode_path
from reshelve.storage.statx import find_indexes_by_type, get_ctime, stat_entries


def _combine_open_flags(*names: str) -> int:
    return sum(getattr(os, name, 0) for name in names)


# A file may have been replaced by a link or a FIFO since the crawl, so neither follow nor block.
_READ_FLAGS = _combine_open_flags("O_RDONLY", "O_BINARY", "O_NOFOLLOW", "O_NONBLOCK")
_CREATE_FLAGS = _combine_open_flags("O_WRONLY", "O_BINARY", "O_CREAT", "O_EXCL")
_KEEP_ACCESS_TIME = _combine_open_flags("O_NOATIME")
_CHUNK_BYTES = 1 << 18
_NAMES_PER_CALL = 20_000
_TIME_MODULUS = 2**64

if sys.platform == "win32":

    def to_native_path(location: str) -> bytes:
        """Return the extended-length path, which allows long paths and names such as CON."""
        path = "UNC" + location[1:] if location.startswith("//") else location
        return encode_path("\\\\?\\" + path.replace("/", "\\"))

else:
    to_native_path = encode_path


class LocalStorage:
    def __init__(self, *, with_acls: bool = True) -> None:
        self._with_acls = with_acls
        self._atime_flag = _KEEP_ACCESS_TIME

    def list(self, folder: str, only: Sequence[bytes] | None = None) -> Listing:
        path = to_native_path(folder)
        all_names = os.listdir(path) if only is None else only
        names, remaining_names = all_names[:_NAMES_PER_CALL], all_names[_NAMES_PER_CALL:]
        records, errors = stat_entries(path, names)
        link_targets = {}
        for index in find_indexes_by_type(stat.S_IFLNK, records):
            with suppress(OSError):
                link_targets[index] = decode_path(os.readlink(path + names[index]))
        subdirectory_indexes = find_indexes_by_type(stat.S_IFDIR, records)
        acls_by_index = acls.read_acls(path, names, subdirectory_indexes) if self._with_acls else {}
        reasons = {index: format_error(error) for index, error in errors.items()}
        return Listing(names, records, link_targets, reasons, remaining_names, acls_by_index)

    def names(self, folder: str) -> tuple[Sequence[bytes], Sequence[bytes]]:
        directories, others = [], []
        with os.scandir(to_native_path(folder)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.name)
                else:
                    others.append(entry.name)
        return directories, others

    def stamp(self, location: str) -> FileStat | None:
        try:
            info = os.lstat(to_native_path(location))
        except FileNotFoundError, NotADirectoryError:
            return None
        return FileStat(info.st_size, info.st_mtime_ns, get_ctime(info))

    def read(
        self, location: str, expect: Sequence[int] | None = None, limit: int | None = None
    ) -> Iterator[bytes]:
        descriptor = self._open(to_native_path(location))
        try:
            if expect is None:
                info = os.fstat(descriptor)
                if not stat.S_ISREG(info.st_mode):
                    raise DocumentError("not a regular file", ErrorCode.READ_FAILED)
            size = info.st_size if expect is None else expect[0]
            remaining_bytes = size if limit is None or limit > size else limit
            while remaining_bytes and (
                chunk := os.read(
                    descriptor, remaining_bytes if remaining_bytes < _CHUNK_BYTES else _CHUNK_BYTES
                )
            ):
                remaining_bytes -= len(chunk)
                yield chunk
            if expect is None:
                return
            # One stat after the last byte detects changes since the crawl and during the read.
            _, mtime, ctime = expect
            info = os.fstat(descriptor)
            if (
                remaining_bytes
                or info.st_size != size
                or (info.st_mtime_ns - mtime) % _TIME_MODULUS
                or (get_ctime(info) - ctime) % _TIME_MODULUS
            ):
                raise DocumentError(
                    "the file changed after it was examined; run the job again",
                    ErrorCode.SOURCE_CHANGED,
                )
        finally:
            os.close(descriptor)

    def _open(self, path: bytes) -> int:
        try:
            return os.open(path, _READ_FLAGS | self._atime_flag)
        except PermissionError as error:
            # Only the file's owner may use O_NOATIME.
            if error.errno != errno.EPERM:
                raise
            self._atime_flag = 0
            return os.open(path, _READ_FLAGS)

    def write(
        self, location: str, chunks: Iterable[bytes], mode: int, mtime: int | None = None
    ) -> None:
        path = to_native_path(location)
        descriptor = os.open(path, _CREATE_FLAGS, mode)
        try:
            try:
                for chunk in chunks:
                    while (written_bytes := os.write(descriptor, chunk)) < len(chunk):
                        chunk = chunk[written_bytes:]
                if mtime is not None:
                    os.utime(path if sys.platform == "win32" else descriptor, ns=(mtime, mtime))
                if sys.platform == "win32":
                    os.fsync(descriptor)  # Windows cannot flush a whole volume for ordinary users.
            finally:
                os.close(descriptor)
        except BaseException:
            with suppress(OSError):
                os.unlink(path)
            raise

    def restamp(self, location: str, mode: int, mtime: int | None = None) -> None:
        path = to_native_path(location.rstrip("/"))
        info = os.lstat(path)
        if stat.S_ISLNK(info.st_mode):
            raise DocumentError(
                "the target in the output has been replaced by a link", ErrorCode.TARGET_CONFLICT
            )
        if info.st_mode & 0o777 & ~mode:
            # Mounts with fixed permissions reject chmod, just as they ignored the mode at creation.
            with suppress(PermissionError):
                os.chmod(path, info.st_mode & (mode | 0o7000))
        if mtime is not None and mtime != info.st_mtime_ns:
            os.utime(path, ns=(mtime, mtime))

    def make_folder(self, folder: str, mode: int) -> None:
        path = to_native_path(folder.rstrip("/"))
        try:
            os.mkdir(path, mode)
        except FileExistsError:
            if not find_indexes_by_type(stat.S_IFDIR, _stat_record(path)):
                raise DocumentError(
                    "the output has a file or link where a directory is required; "
                    "move or delete it",
                    ErrorCode.TARGET_CONFLICT,
                ) from None

    def publish(self, staged: str, location: str, replace: FileStat | None = None) -> None:
        if self.stamp(location) not in (None, replace):
            raise DocumentError(
                "another file appeared at the target during the run", ErrorCode.TARGET_CONFLICT
            )
        os.replace(to_native_path(staged), to_native_path(location))

    def publish_folder(self, staged: str, folder: str) -> bool:
        try:
            os.rename(to_native_path(staged.rstrip("/")), to_native_path(folder.rstrip("/")))
        except OSError:
            return False
        return True

    def remove(self, location: str) -> None:
        with suppress(FileNotFoundError):
            (os.rmdir if location.endswith("/") else os.unlink)(
                to_native_path(location.rstrip("/"))
            )

    def discard(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(os.fsdecode(to_native_path(folder.rstrip("/"))))

    def flush(self, folder: str) -> None:
        if sys.platform == "linux":
            descriptor = os.open(to_native_path(folder), os.O_RDONLY)
            try:
                if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            finally:
                os.close(descriptor)
        elif sys.platform != "win32":
            os.sync()


def _stat_record(path: bytes) -> bytes:
    directory, name = os.path.split(path)
    return stat_entries(os.path.join(directory, b""), [name])[0]
