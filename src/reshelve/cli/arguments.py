"""Exit statuses and options shared by several commands."""

from enum import IntEnum
from pathlib import Path
from typing import Annotated

import typer


class ExitStatus(IntEnum):
    OK = 0
    PROBLEMS = 1
    REFUSED = 2
    STOPPED = 3


HistoryDirectory = Annotated[
    Path | None,
    typer.Option(
        "--history",
        metavar="DIRECTORY",
        help="The history directory. Default: RESHELVE_HISTORY, or your user data directory.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]
WorkerCount = Annotated[
    int | None,
    typer.Option("--workers", min=1, metavar="N", help="Worker processes. Default: one per core."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Make and record the plan; write nothing.")]
Full = Annotated[bool, typer.Option("--full", help="Read and write every document again.")]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Retry only the items that failed in the last run.")
]
Prune = Annotated[
    bool, typer.Option("--prune", help="Delete this job's files that are no longer planned.")
]
AllowVanished = Annotated[
    bool, typer.Option("--allow-vanished", help="Continue even if most source files are missing.")
]
