"""Standard streams that can be closed, full or broken without stopping a run."""

import io
import os
import sys
from collections.abc import Buffer
from functools import cached_property
from typing import TextIO


class GuardedStream(io.RawIOBase):
    """Writes to a descriptor until a write fails, and discards everything from then on."""

    #: The error of the first write that failed.
    error: OSError | None = None
    #: Whether that write raises its error, for a command that does nothing but write.
    raises_error = False

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @cached_property
    def _raw(self) -> io.RawIOBase:
        return open(self._descriptor, "wb", buffering=0, closefd=False)

    def write(self, data: Buffer, /) -> int | None:
        if self.error is None:
            try:
                return self._raw.write(data)
            except OSError as error:
                self.error = error
                if self.raises_error:
                    raise
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return self._raw.isatty()


stdout_guard, _stderr_guard = GuardedStream(1), GuardedStream(2)


def guard_standard_streams() -> None:
    """Put a `GuardedStream` under `sys.stdout` and `sys.stderr`."""
    # Otherwise a file of the history would get a closed stream's descriptor, and its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _wrap_guard(stdout_guard, sys.stdout)
    sys.stderr = _wrap_guard(_stderr_guard, sys.stderr)


def _wrap_guard(guard: GuardedStream, stream: TextIO | None) -> TextIO:
    return io.TextIOWrapper(
        io.BufferedWriter(guard),
        encoding=stream.encoding if stream else "utf-8",
        errors="backslashreplace",
        line_buffering=guard is _stderr_guard or guard.isatty(),
    )
