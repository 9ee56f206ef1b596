"""A fallback for scripts that hang in native code or crash their process."""

import faulthandler
import mmap
import time
from pathlib import Path

from reshelve.errors import ErrorCode, Stopped

_INDEX_BYTES = 8
#: Arming the timer starts a thread, which costs more than a script run, so it is rate-limited.
_REARM_INTERVAL_SECONDS = 0.25


class Watchdog:
    """Exits the process when a document times out. `report_path` records the document's index."""

    def __init__(self, report_path: str, timeout_seconds: float) -> None:
        # Longer than the engine's own timeout, which should fire first since it reports the line.
        self._timeout_seconds, self._rearm_at = (
            2 * timeout_seconds + 4 * _REARM_INTERVAL_SECONDS,
            0.0,
        )
        self._file = open(report_path, "w+b", buffering=0)  # noqa: SIM115
        self._file.write(bytes(_INDEX_BYTES))
        self._index_map = mmap.mmap(self._file.fileno(), _INDEX_BYTES)

    def start_document(self, index: int) -> None:
        """Record `index` as the current document, and rearm the timer if that is due."""
        self._index_map[:] = index.to_bytes(_INDEX_BYTES)
        if (now := time.monotonic()) >= self._rearm_at:
            faulthandler.dump_traceback_later(self._timeout_seconds, file=self._file, exit=True)
            self._rearm_at = now + _REARM_INTERVAL_SECONDS

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._index_map.close()
        self._file.close()


def read_crash_report(report_path: str) -> tuple[int, bool]:
    """Return the document index in a crashed worker's report, and whether it timed out."""
    if not Path(report_path).exists():
        raise Stopped(
            "worker processes crash before running the script; check the machine's memory",
            ErrorCode.WORKER_CRASHED,
        )
    report = Path(report_path).read_bytes()
    return int.from_bytes(report[:_INDEX_BYTES]), len(report) > _INDEX_BYTES
