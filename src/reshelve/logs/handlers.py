"""The log of the command line: its destination, level and format."""

import logging
import os
import sys
import warnings
from datetime import datetime
from io import TextIOWrapper
from logging.handlers import WatchedFileHandler
from pathlib import Path

from reshelve.console.formatting import escape_control_characters
from reshelve.errors import Refused, format_error
from reshelve.logs.sanitizer import get_safe_message, log_warning


class LogFormatter(logging.Formatter):
    """Starts each record with the time, and indents its further lines so none can forge one."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        prefix = f"{time.isoformat(timespec='milliseconds')} {record.levelname} [{record.process}]"
        lines = f"{prefix} {record.name}: {get_safe_message(record)}".expandtabs(2).split("\n")
        return "\n  ".join(map(escape_control_characters, lines))


class LogFileHandler(WatchedFileHandler):
    """Appends to a file that only its owner can read. A failure to write does not stop the run."""

    _has_failed = False

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", opener=_open_private)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        if not self._has_failed and (error := sys.exception()):
            self._has_failed = True
            message = f"cannot write to the log {self.baseFilename}: {format_error(error)}"
            print(escape_control_characters(message), file=sys.stderr)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def configure_logging(log_file: Path | None, *, verbose: bool) -> None:
    """Send the log to `log_file`; without one, to standard error if `verbose`, or else nowhere."""
    handler: logging.Handler = logging.NullHandler()
    if log_file is not None:
        try:
            handler = LogFileHandler(log_file)
        except OSError as error:
            message = (
                f"cannot open --log-file {log_file}: {format_error(error)}; choose another file"
            )
            raise Refused(message) from None
    elif verbose:
        handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    if log_file is not None or verbose:
        logging.getLogger("reshelve").setLevel(logging.DEBUG if verbose else logging.INFO)
    warnings.showwarning = log_warning  # type: ignore[assignment]
