"""Policies that determine when completed tasks are committed."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import polars as pl

from reshelve.engine.write.commit import CompletedTask
from reshelve.runtime.write_directives import DELAY_SECONDS

_MAX_UNCOMMITTED_ITEMS = 200_000
_MAX_INTERVAL_SECONDS = 60.0


class GroupCommitter:
    """Collects completed tasks, and commits them in groups on one background thread.

    The interval grows with the elapsed time, so an interruption loses only a fraction of the work.
    """

    def __init__(
        self, commit: Callable[[list[CompletedTask]], None], interval_seconds: float
    ) -> None:
        self._commit, self._interval_seconds = commit, interval_seconds
        self._executor = ThreadPoolExecutor(1)
        self._commit_future: Future[None] | None = None
        self._pending_tasks: list[CompletedTask] = []
        self._start_time = self._last_commit_time = time.monotonic()

    def add(self, task: CompletedTask) -> None:
        self._pending_tasks.append(task)
        now = time.monotonic()
        delay_seconds = min(
            max(self._interval_seconds, (now - self._start_time) * self._interval_seconds / 4),
            _MAX_INTERVAL_SECONDS,
        )
        is_idle = self._commit_future is None or self._commit_future.done()
        is_full = sum(task.items.height for task in self._pending_tasks) > _MAX_UNCOMMITTED_ITEMS
        if is_full or (is_idle and now - self._last_commit_time >= delay_seconds):
            self._start_commit()

    def _start_commit(self) -> None:
        self._wait_for_commit()
        tasks, self._pending_tasks, self._last_commit_time = (
            self._pending_tasks,
            [],
            time.monotonic(),
        )
        if tasks:
            self._commit_future = self._executor.submit(self._commit, tasks)

    def _wait_for_commit(self) -> None:
        if self._commit_future is not None:
            self._commit_future.result()

    def __enter__(self) -> GroupCommitter:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        # Completed tasks are committed even if the run is ending with an error.
        with self._executor, suppress(*([] if exception_type is None else [Exception])):
            self._start_commit()
            self._wait_for_commit()


class ThrottledCommitter(GroupCommitter):
    """Commits each task individually, `DELAY_SECONDS` after the previous delayed task."""

    def add(self, task: CompletedTask) -> None:
        delay_seconds = task.items.select(pl.sum(DELAY_SECONDS)).item()
        time.sleep(max(self._last_commit_time + delay_seconds - time.monotonic(), 0))
        self._commit([task])
        self._last_commit_time = time.monotonic() if delay_seconds else self._last_commit_time
