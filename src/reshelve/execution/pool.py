"""A process pool with crash recovery and a bounded number of tasks in flight."""

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from typing import Any

from reshelve.errors import ErrorCode, Stopped, format_error
from reshelve.execution.worker_init import initialize_worker
from reshelve.logs.worker_output import WorkerOutputReader

logger = logging.getLogger(__name__)

#: Returns the next task and a tag that stays in this process, or None if no task is ready.
type TaskSupplier[Task, Tag] = Callable[[], tuple[Task, Tag] | None]


class WorkerPool:
    """A process pool that starts lazily, so that small jobs avoid its startup cost."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or _get_default_worker_count()
        self._pool: Executor | None = None
        self._output_reader: WorkerOutputReader | None = None
        self._busy = False

    def run[Task, Tag, Result](
        self,
        function: Callable[[Task], Result],
        next_task: TaskSupplier[Task, Tag],
        *,
        in_process: bool = False,
        needs_process: bool = False,
        on_crash: Callable[[Tag], None] | None = None,
    ) -> Iterator[tuple[Tag, Result]]:
        """Yield the tag and result of each task from `next_task`, in completion order.

        `next_task` is polled after each result, so a result may produce further tasks. With
        `in_process`, no pool is started. The tag of a task that repeatedly crashes its worker is
        passed to `on_crash`; without `on_crash`, `Stopped` is raised. If the system cannot start a
        pool, tasks run in this process, unless `needs_process` requires isolation of crashes and
        timeouts.
        """
        # `next_task` is called first, so that no pool starts when there are no tasks.
        if (tagged_task := next_task()) is None:
            return
        if self._pool is None and (in_process or not self._start_pool(required=needs_process)):
            while tagged_task is not None:
                yield tagged_task[1], function(tagged_task[0])
                tagged_task = next_task()
            return
        pending: dict[Future[Result], tuple[Task, Tag]] = {}
        # After a crash, tasks run one at a time to identify which one, if any, caused it.
        retry_queue: deque[tuple[Task, Tag]] = deque()
        self._busy = True
        pending[self._submit(function, tagged_task[0])] = tagged_task
        while True:
            is_isolated = bool(retry_queue) and not pending
            if is_isolated:
                tagged_task = retry_queue.popleft()
                pending[self._submit(function, tagged_task[0])] = tagged_task
            while (
                not is_isolated
                and len(pending) < 2 * self.count + 1
                and (tagged_task := next_task()) is not None
            ):
                pending[self._submit(function, tagged_task[0])] = tagged_task
            if not pending:
                self._busy = False
                return
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                if not self._has_crashed(future):
                    yield pending.pop(future)[1], future.result()
                    continue
                logger.warning("a worker died; its tasks are retried: %s", _format_crash(future))
                self.close()
                if not is_isolated:
                    retry_queue.extend(pending.values())
                elif on_crash is not None:
                    on_crash(pending[future][1])
                else:
                    raise Stopped(
                        "worker processes crashed repeatedly; check available memory, then rerun",
                        ErrorCode.WORKER_CRASHED,
                    )
                pending.clear()
                break

    def _start_pool(self, *, required: bool) -> bool:
        """Return whether the pool has started. If it cannot and is `required`, raise `Stopped`."""
        # Unlike the standard pool, loky neither forks nor re-imports the caller's main script.
        from loky import ProcessPoolExecutor

        reader = WorkerOutputReader()
        try:
            self._pool = ProcessPoolExecutor(
                self.count, initializer=initialize_worker, initargs=(os.getpid(), reader.channel)
            )
        except OSError as error:
            reader.close()
            message = (
                f"cannot start worker processes: {format_error(error)}; "
                "they need a writable /dev/shm, so mount a tmpfs there"
            )
            if required:
                raise Stopped(message, ErrorCode.WORKERS_UNAVAILABLE) from None
            logger.warning("%s; continuing in one process", message)
            return False
        self._output_reader = reader
        logger.debug("started a pool of %d workers", self.count)
        return True

    def _submit[Task, Result](
        self, function: Callable[[Task], Result], task: Task
    ) -> Future[Result]:
        if self._pool is None:
            self._start_pool(required=True)
        assert self._pool is not None
        try:
            return self._pool.submit(function, task)
        except BrokenExecutor as error:
            failed_future: Future[Result] = Future()
            failed_future.set_exception(error)
            return failed_future

    def _has_crashed(self, future: Future[Any]) -> bool:
        return isinstance(future.exception(), BrokenExecutor)

    def shutdown(self) -> None:
        """Release all resources at the end of the run."""
        self.close()

    def close(self) -> None:
        """Terminate the workers. This is safe because partial output never has its final name."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.shutdown(wait=True, kill_workers=self._busy)  # type: ignore[call-arg]
        if self._output_reader is not None:
            reader, self._output_reader = self._output_reader, None
            reader.close()


def _format_crash(future: Future[Any]) -> str:
    """Return the type of the error, and the exit codes that loky reports, such as SIGKILL(-9)."""
    error = future.exception()
    return " ".join([type(error).__name__, *re.findall(r"\b[A-Z]+\(-?\d+\)", str(error))])


def _get_default_worker_count() -> int:
    return max(2, min(os.process_cpu_count() or 2, 16))
