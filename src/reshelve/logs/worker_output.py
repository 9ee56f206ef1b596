"""Forwarding the log records and the native output of worker processes to the run's log.

Both travel through one pipe, which replaces each worker's standard output and standard error. The
parent process reads it, so the last output of a worker that crashes is not lost.
"""

import json
import logging
import os
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from reshelve.logs.sanitizer import ELLIPSIS, get_safe_message, log_warning, sanitize_output_line

_library_logger = logging.getLogger("reshelve.libraries")
_MAX_LINE_BYTES = 65_536
#: A write of at most 4,096 bytes (PIPE_BUF on Linux) is not interleaved with another worker's.
_MAX_MESSAGE_LENGTH = 3_000
_DRAIN_TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class LogChannel:
    """The write end of the pipe, in a form that can be passed to a worker as it starts."""

    #: A `multiprocessing.connection.Connection`; on Windows, a handle of the parent process.
    pipe: Any
    #: Starts each line that is a log record. It is random, so that no document can hold it.
    marker: str
    level: int

    def attach(self, parent_pid: int) -> None:
        """In a worker, redirect all output and logging to the pipe."""
        if sys.platform == "win32":
            import _winapi
            import msvcrt
            from multiprocessing.reduction import duplicate

            parent = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, parent_pid)
            descriptor = msvcrt.open_osfhandle(duplicate(self.pipe, source_process=parent), 0)
        else:
            descriptor = self.pipe.fileno()
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        logging.basicConfig(handlers=[_PipeHandler(self.marker)], level=logging.WARNING, force=True)
        logging.getLogger("reshelve").setLevel(self.level)
        warnings.showwarning = log_warning  # type: ignore[assignment]


class _PipeHandler(logging.Handler):
    def __init__(self, marker: str) -> None:
        super().__init__()
        self._marker = marker

    def emit(self, record: logging.LogRecord) -> None:
        message = get_safe_message(record)[-_MAX_MESSAGE_LENGTH:]
        payload = json.dumps([record.name, record.levelno, record.process, message])
        os.write(2, f"\n{self._marker}{payload}\n".encode())


class WorkerOutputReader:
    """Logs what workers write to `channel`, on a thread, until it is closed."""

    def __init__(self) -> None:
        read_descriptor, write_descriptor = os.pipe()
        if sys.platform == "win32":
            import msvcrt

            self._writer = open(write_descriptor, "wb")  # noqa: SIM115
            pipe = msvcrt.get_osfhandle(write_descriptor)
        else:
            from multiprocessing.connection import Connection

            pipe = self._writer = Connection(write_descriptor, readable=False)
        level = logging.getLogger("reshelve").getEffectiveLevel()
        self.channel = LogChannel(pipe, os.urandom(8).hex(), level)
        self._thread = threading.Thread(target=self._read, args=(read_descriptor,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Log the remaining output. Call it after the workers have exited."""
        self._writer.close()
        self._thread.join(_DRAIN_TIMEOUT_SECONDS)

    def _read(self, descriptor: int) -> None:
        previous_text = ""
        with open(descriptor, "rb") as pipe:
            while data := pipe.readline(_MAX_LINE_BYTES):
                line = data.decode(errors="replace").rstrip()
                if not line or self._log_record(line):
                    continue
                text = sanitize_output_line(line)
                if not text == previous_text == ELLIPSIS:
                    _library_logger.info("%s", text)
                previous_text = text

    def _log_record(self, line: str) -> bool:
        """Log `line` if it is a record from `_PipeHandler`, and return whether it was."""
        if not line.startswith(self.channel.marker):
            return False
        try:
            name, level, pid, message = json.loads(line.removeprefix(self.channel.marker))
        except ValueError:
            return False
        if name.partition(".")[0] != "reshelve":
            name = f"{_library_logger.name}.{name}"
        record = logging.LogRecord(name, level, "", 0, message, None, None)
        record.process = pid
        if (logger := logging.getLogger(name)).isEnabledFor(level):
            logger.handle(record)
        return True
