"""Retries and adaptive threading for slow or unreliable storage."""

import errno
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

logger = logging.getLogger(__name__)

LOCAL_CONCURRENCY, REMOTE_CONCURRENCY = 16, 32
RETRY_DELAYS_SECONDS = (0.05, 0.4, 2.0)

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
# Sharing and lock violations, and dropped network connections.
_TRANSIENT_WINERRORS = {32, 33, 54, 59, 64, 121}


def is_out_of_space(error: BaseException) -> bool:
    """Return whether `error` means a full or read-only disk, which affects all later documents."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def call_with_retry[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call `function`, and retry after each of `RETRY_DELAYS_SECONDS` on a transient `OSError`."""
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            winerror = getattr(error, "winerror", None)
            if error.errno not in _TRANSIENT_ERRNOS and winerror not in _TRANSIENT_WINERRORS:
                raise
            logger.warning(
                "retrying in %g s after %s", delay, errno.errorcode.get(error.errno or 0, winerror)
            )
        time.sleep(delay)
    return function(*args, **kwargs)


def map_with_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool = False
) -> list[Result]:
    """Return `function` of each of `items`, in order. Use threads if `remote` or if I/O-bound.

    Threads slow down a fast disk, but speed up a high-latency share many times.
    """
    results: list[Result] = []
    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    while (done_count := len(results)) < len(items):
        elapsed_seconds = time.perf_counter() - start_time
        is_io_bound = elapsed_seconds > 0.02 and elapsed_seconds > 6 * (
            time.thread_time() - start_cpu_time
        )
        if is_io_bound or (remote and len(items) > 1):
            with ThreadPoolExecutor(
                REMOTE_CONCURRENCY if remote else LOCAL_CONCURRENCY
            ) as executor:
                results += executor.map(function, items[done_count:])
        else:
            results += map(function, items[done_count : done_count + min(done_count + 1, 64)])
    return results
