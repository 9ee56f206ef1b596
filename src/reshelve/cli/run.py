"""Commands that run a job."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reshelve.cli.arguments import (
    AllowVanished,
    AsJson,
    DryRun,
    ExitStatus,
    Full,
    HistoryDirectory,
    Prune,
    RetryFailed,
    WorkerCount,
)
from reshelve.cli.verbosity import is_progress_shown, print_summary
from reshelve.errors import Stopped

if TYPE_CHECKING:
    from reshelve.api.job import Job
    from reshelve.query.run import Run

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="The source directory.")]


def scan(
    source: Source,
    pii: Annotated[
        bool, typer.Option("--pii", help="Read every document, and tag personal data too.")
    ] = False,
    allow_vanished: AllowVanished = False,
    workers: WorkerCount = None,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Take an inventory, and tag duplicate, trivial and obsolete files."""
    from reshelve.cli.summary import format_scan_summary
    from reshelve.presets import scan_job

    job = scan_job(source, pii=pii)
    runs = _iter_single_run(job, allow_vanished=allow_vanished, workers=workers, history=history)
    _print_results_and_exit(
        runs, as_json, format_summary=lambda result: format_scan_summary(result, history)
    )


def migrate(
    source: Source,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The output directory.")],
    dry_run: DryRun = False,
    full: Full = False,
    retry_failed: RetryFailed = False,
    prune: Prune = False,
    allow_vanished: AllowVanished = False,
    workers: WorkerCount = None,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Copy everything to a directory that Alfresco can import."""
    from reshelve.presets import build_migration_job

    modes = {"dry_run": dry_run, "full": full, "retry_failed": retry_failed, "prune": prune}
    job = build_migration_job(source, output)
    runs = _iter_single_run(
        job, **modes, allow_vanished=allow_vanished, workers=workers, history=history
    )
    _print_results_and_exit(runs, as_json)


def run(
    files: Annotated[
        list[Path], typer.Argument(metavar="JOB.toml...", help="Job files, to run in order.")
    ],
    dry_run: DryRun = False,
    full: Full = False,
    retry_failed: RetryFailed = False,
    prune: Prune = False,
    allow_vanished: AllowVanished = False,
    workers: WorkerCount = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The address of a Dask scheduler.")
    ] = None,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Run a job. Running it again resumes it, and writes only changes."""
    from reshelve.api.job import Job

    modes = {"dry_run": dry_run, "full": full, "retry_failed": retry_failed, "prune": prune}
    options = {"allow_vanished": allow_vanished, "workers": workers, "history": history}
    runs = Job.run_chain(files, progress=is_progress_shown(), cluster=cluster, **modes, **options)
    _print_results_and_exit(runs, as_json, is_chain=len(files) > 1)


def _iter_single_run(job: Job, **options: Any) -> Iterator[Run]:
    yield job.run(progress=is_progress_shown(), **options)


def _print_results_and_exit(
    runs: Iterator[Run],
    as_json: bool,
    is_chain: bool = False,
    format_summary: Callable[[Run], str] | None = None,
) -> None:
    """Print the summary of each of `runs`, then exit with their combined status.

    `Stopped` ends a chain of jobs; failed documents do not.
    """
    from reshelve.cli.summary import format_run_summary

    results: list[Run] = []

    def print_result(result: Run) -> None:
        if not as_json:
            separator = "\n" if results else ""
            print_summary(
                separator + (format_summary or format_run_summary)(result), is_ok=result.ok
            )
        results.append(result)

    try:
        for result in runs:
            print_result(result)
    except Stopped as error:
        if error.run is not None:
            print_result(error.run)
        raise
    finally:
        if as_json and results:
            summaries = [result.summary() for result in results]
            print(json.dumps(summaries if is_chain else summaries[0], indent=2))
    raise typer.Exit(ExitStatus.OK if all(result.ok for result in results) else ExitStatus.PROBLEMS)
