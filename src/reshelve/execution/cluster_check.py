"""Checks that a cluster worker has the same reshelve version and paths as the main process."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import reshelve
from reshelve.errors import ErrorCode, Stopped


class WorkerRequirements:
    """The reshelve version and the paths that every worker must have."""

    def __init__(self, version: str, paths: Sequence[str]) -> None:
        self._version, self._paths = version, tuple(paths)

    def find_problem(self) -> str | None:
        """Return the first requirement that this worker fails as a message, or None."""
        if self._version != reshelve.__version__:
            return f"it has reshelve {reshelve.__version__}; install version {self._version} on it"
        if self._paths not in _verified_paths:
            for path in self._paths:
                if not os.path.lexists(path):
                    return f"it cannot access {os.path.dirname(path)}; mount it at the same path"
            _verified_paths.add(self._paths)
        return None


_verified_paths: set[tuple[str, ...]] = set()


class CheckedTask:
    """A task that first checks its worker's requirements, since workers may join at any time."""

    def __init__(
        self, requirements: WorkerRequirements, function: Callable[[Any], Any], task: Any
    ) -> None:
        self._requirements, self._function, self._task = requirements, function, task
        self.__name__ = function.__name__

    def __call__(self) -> Any:
        if problem := self._requirements.find_problem():
            raise Stopped(
                f"a newly joined worker cannot run tasks: {problem}",
                ErrorCode.WORKERS_UNAVAILABLE,
            )
        return self._function(self._task)
