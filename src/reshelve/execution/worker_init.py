"""Worker process initialization. A worker exits when the main process does."""

import gc
import os
import signal
import sys
import threading
import time

from reshelve.logs.worker_output import LogChannel


def initialize_worker(parent_pid: int, log_channel: LogChannel) -> None:
    """Set up logging, signals and garbage collection, and monitor the process `parent_pid`."""
    log_channel.attach(parent_pid)
    # Ctrl-C signals the whole process group, but only the main process handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # There is already one worker per core.
    os.environ.update(POLARS_MAX_THREADS="1", OPENBLAS_NUM_THREADS="1")
    # Tasks allocate many small tuples and few cycles, so frequent garbage collection is wasteful.
    gc.freeze()
    gc.set_threshold(100_000)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    if sys.platform == "win32":
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent_pid)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    else:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
    os._exit(1)
