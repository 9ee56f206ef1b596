"""Time and memory limits for parsing one document."""

import faulthandler
import hashlib
import os
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reshelve.errors import DocumentError, ErrorCode

#: Parsers are not thread-safe, and the limits apply to the whole process.
PARSER_LOCK = threading.RLock()
_KEY_BYTES = 32


@dataclass(frozen=True)
class ResourceLimits:
    """The timeout and the memory limit, in bytes, for parsing one document."""

    #: The base timeout. Each megabyte of the document adds one second.
    timeout_seconds: float
    memory_bytes: int
    #: The run's spill directory. None during validation, which parses nothing.
    spill_directory: str | None

    @property
    def directory(self) -> str:
        if self.spill_directory is None:
            raise ValueError("cannot parse documents: the context has no spill directory")
        return self.spill_directory

    @cached_property
    def _timeout_log(self) -> _TimeoutLog:
        """The timeout log. Each task has its own copy of this object, and so reloads the log."""
        return _TimeoutLog(os.path.join(self.directory, "notes"))

    @contextmanager
    def enforce(self, location: str, size: int) -> Iterator[None]:
        """Enforce the limits while parsing the document at `location`, of `size` bytes.

        A timeout kills the process and is logged, so that the retry raises `DocumentError`.
        """
        # The key includes the timeout, so a stage with a longer timeout gets its own attempt.
        key = hashlib.sha256(f"{self.timeout_seconds} {location}".encode()).digest()
        timeout_seconds = self.timeout_seconds + size / 1e6
        with PARSER_LOCK:
            if key in self._timeout_log.timed_out_keys:
                raise DocumentError(
                    f"parsing took over {timeout_seconds:.0f} s; increase the timeout option",
                    ErrorCode.TIMEOUT,
                )
            try:
                with (
                    _limit_time(timeout_seconds, self._timeout_log.record_start(key)),
                    _limit_memory(self.memory_bytes),
                ):
                    yield
            except MemoryError:
                raise DocumentError(
                    f"parsing exceeded the memory limit (memory = {self.memory_bytes} bytes); "
                    "increase the memory option",
                    ErrorCode.MEMORY_LIMIT,
                ) from None


class _TimeoutLog:
    """One file per task, with the current document's key and, after a timeout, a traceback."""

    def __init__(self, directory: str) -> None:
        os.makedirs(directory, exist_ok=True)
        self.timed_out_keys = set()
        for log_file in Path(directory).iterdir():
            with suppress(OSError):
                if len(content := log_file.read_bytes()) > _KEY_BYTES:
                    self.timed_out_keys.add(content[:_KEY_BYTES])
        self._descriptor, path = tempfile.mkstemp(dir=directory)
        weakref.finalize(self, _close_and_unlink, self._descriptor, path)

    def record_start(self, key: bytes) -> int:
        """Write `key` at the start of the log file, and return the file's descriptor."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, key)
        return self._descriptor


def _close_and_unlink(descriptor: int, path: str) -> None:
    os.close(descriptor)
    with suppress(OSError):
        os.unlink(path)


def _is_alarm_fatal() -> bool:
    """Return whether SIGALRM kills the process. A parent or a library may ignore or handle it."""
    return (
        sys.platform != "win32"
        and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        and signal.SIGALRM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    )


@contextmanager
def _limit_time(timeout_seconds: float, log_descriptor: int) -> Iterator[None]:
    """After `timeout_seconds`, write a traceback to `log_descriptor` and kill the process.

    Neither timer needs a lock that native code could be holding.
    """
    if sys.platform == "win32" or not _is_alarm_fatal():
        faulthandler.dump_traceback_later(timeout_seconds, file=log_descriptor, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
    else:
        # `dump_traceback_later` starts a thread, which costs as much as parsing a small document.
        faulthandler.register(signal.SIGALRM, log_descriptor, chain=True)
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.unregister(signal.SIGALRM)


@contextmanager
def _limit_memory(limit_bytes: int) -> Iterator[None]:
    """On Linux, let the data segment grow by at most `limit_bytes`."""
    if sys.platform != "linux":
        yield
        return
    import resource

    # Memory of libraries and models that are already loaded does not count against the limit.
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        limit_bytes += int(statm.read(200).split()[5]) * resource.getpagesize()
    # Not RLIMIT_AS: Tika reserves many gigabytes of address space and uses little of it.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit_bytes if soft < 0 else min(limit_bytes, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
