"""A worker pool on a Dask cluster that shares the source, the output and the history."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

import reshelve
from reshelve.errors import ErrorCode, Refused, Stopped, format_error, format_install_hint
from reshelve.execution.cluster_check import CheckedTask, WorkerRequirements
from reshelve.execution.pool import WorkerPool
from reshelve.storage.local import to_native_path

_WORKER_TIMEOUT_SECONDS = 30
_COUNT_REFRESH_SECONDS = 1.0


class DaskPool(WorkerPool):
    """A Dask-backed pool. Dask retries a task whose worker dies, up to a limit."""

    def __init__(
        self, address_or_client: Any, scratch_directory: str, sources: Sequence[str]
    ) -> None:
        """`address_or_client` is a scheduler address, or a Dask client, which is not closed."""
        try:
            import distributed
        except ImportError:
            raise Refused(f"a cluster needs Dask; {format_install_hint('cluster')}") from None
        super().__init__()
        self._owns_client = isinstance(address_or_client, str)
        try:
            self._client = (
                distributed.Client(address_or_client, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
                if self._owns_client
                else address_or_client
            )
        except (OSError, ValueError) as error:
            raise Refused(
                f"cannot reach the cluster at {address_or_client}: {format_error(error)}"
            ) from None
        self._requirements = WorkerRequirements(
            reshelve.__version__, [scratch_directory, *_sample_source_paths(sources)]
        )
        self._count_updated_at, self._pending = 0.0, set[Future[Any]]()
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            problems = self._client.run(self._requirements.find_problem)
        except TimeoutError:
            problems = {
                "the cluster": f"no worker connected within {_WORKER_TIMEOUT_SECONDS} s; start one"
            }
        except ImportError:
            problems = {"a worker": "it cannot import reshelve; install reshelve on it"}
        if errors := [
            f"{worker}: {problem}" for worker, problem in sorted(problems.items()) if problem
        ]:
            self.shutdown()
            raise Refused(*errors)
        self._executor = self._client.get_executor(pure=False)
        self._refresh_worker_count()

    def _refresh_worker_count(self) -> None:
        """Update `count` at most every `_COUNT_REFRESH_SECONDS`, as workers join and leave."""
        if time.monotonic() - self._count_updated_at > _COUNT_REFRESH_SECONDS:
            self.count = max(sum(self._client.nthreads().values()), 1)
            self._count_updated_at = time.monotonic()

    def _start_pool(self, *, required: bool) -> bool:
        return True

    def _submit[Task, Result](
        self, function: Callable[[Task], Result], task: Task
    ) -> Future[Result]:
        try:
            self._refresh_worker_count()
            # Wrapped in an object because Dask would scan every value of a tuple or list for nested
            # tasks.
            future: Future[Result] = self._executor.submit(
                CheckedTask(self._requirements, function, task)
            )
        except Exception as error:
            raise _build_connection_error(error) from error
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _has_crashed(self, future: Future[Any]) -> bool:
        from distributed import KilledWorker

        try:
            return isinstance(future.exception(), KilledWorker)
        except CancelledError as error:
            raise _build_connection_error(error) from None

    def close(self) -> None:
        for future in list(self._pending):
            future.cancel()

    def shutdown(self) -> None:
        self.close()
        if self._owns_client:
            with suppress(OSError):
                self._client.close()


def _build_connection_error(error: BaseException) -> Stopped:
    return Stopped(
        f"lost the connection to the cluster ({type(error).__name__}); rerun the job to resume",
        ErrorCode.WORKERS_UNAVAILABLE,
    )


def _sample_source_paths(sources: Sequence[str]) -> list[str]:
    """Return one entry's path from each of `sources`, for workers to check.

    An unmounted share would otherwise look like an empty directory.
    """
    paths = []
    for source in sources:
        with suppress(OSError, StopIteration), os.scandir(to_native_path(source)) as entries:
            paths.append(os.fsdecode(next(entries).path))
    return paths
