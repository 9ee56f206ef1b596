"""Validation of any BFS tree before import."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from reshelve import plugins
from reshelve.connector import Output
from reshelve.console.progress import Progress
from reshelve.execution.pool import WorkerPool
from reshelve.runtime.context import Context
from reshelve.table.spill import SpillStore

PathLike = str | os.PathLike[str]


@dataclass
class Inspection:
    #: `path`, `effect` (stop, drop or misread), `problem` and `fix`.
    problems: pl.DataFrame
    #: Informational findings, and checks that could not be performed.
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.problems.is_empty()


def check(
    folder: PathLike,
    *,
    profile: str = "alfresco",
    model: PathLike | Sequence[PathLike] = (),
    destination: str = "",
    workers: int | None = None,
    progress: bool = False,
) -> Inspection:
    """Return the problems that an importer would have with the BFS directory or zip `folder`."""
    options = {"path": folder, "profile": profile, "model": model, "destination": destination}
    output: Output = plugins.build_plugin("output", {"type": "bfs", **options})
    with (
        tempfile.TemporaryDirectory(prefix="reshelve-") as spill_directory,
        closing(WorkerPool(workers)) as pool,
    ):
        context = Context(
            scratch=SpillStore(Path(spill_directory)), workers=pool, progress=Progress(progress)
        )
        return Inspection(output.inspect(context), context.warnings)
