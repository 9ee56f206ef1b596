"""History maintenance commands."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import AsJson, HistoryDirectory
from reshelve.cli.verbosity import (
    add_verbosity_options,
    verbosity,
)
from reshelve.console.formatting import NumericText, escape_control_characters, format_table
from reshelve.console.progress import format_size
from reshelve.errors import Refused

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
@add_verbosity_options
def _run_history_command(
    context: typer.Context, history: HistoryDirectory = None, as_json: AsJson = False
) -> None:
    """Show the history's size, compact it, or purge old runs."""
    context.obj = history
    if context.invoked_subcommand is None:
        _print_history_sizes(history, as_json)


@app.command()
@add_verbosity_options
def size(context: typer.Context, history: HistoryDirectory = None, as_json: AsJson = False) -> None:
    """Show the history's location and size."""
    _print_history_sizes(history or context.obj, as_json)


@app.command()
@add_verbosity_options
def compact(
    context: typer.Context, history: HistoryDirectory = None, as_json: AsJson = False
) -> None:
    """Merge small files and delete superseded data. No run is deleted."""
    from reshelve.history import maintenance
    from reshelve.history.store import Store

    maintenance.compact_history(Store(history or context.obj))
    if as_json or not verbosity.quiet:
        _print_history_sizes(history or context.obj, as_json)


@app.command()
@add_verbosity_options
def purge(
    context: typer.Context,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help='Only runs older than a date, or an age such as "90 days".'
        ),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep each job's newest N runs.")
    ] = None,
    text: Annotated[bool, typer.Option("--text", help="Delete all extracted text.")] = False,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Delete old runs or stored text. Data needed for deltas and duplicate scopes is kept."""
    from reshelve.history import maintenance
    from reshelve.history.store import Store
    from reshelve.options import dates

    should_purge_runs = before is not None or keep is not None
    if not should_purge_runs and not text:
        raise Refused('nothing to purge; pass --before "90 days", --keep 10 or --text')
    try:
        cutoff = (
            None
            if before is None
            else dates.resolve_date(dates.parse_date_or_age(before), datetime.now(UTC))
        )
    except ValueError as error:
        raise Refused(f'--before "{before}": {error}') from None
    store = Store(history or context.obj)
    purged_run_ids = (
        maintenance.purge_runs(store, before=cutoff, keep=keep or 0) if should_purge_runs else []
    )
    if text:
        maintenance.delete_text(store)
    if as_json or not verbosity.quiet:
        _print_history_sizes(history or context.obj, as_json, purged=len(purged_run_ids))


def _print_history_sizes(directory: Path | None, as_json: bool, **extra_counts: int) -> None:
    from reshelve.history import maintenance, run_records
    from reshelve.history.store import FORMAT, Store

    store = Store(directory)
    sizes = maintenance.measure_sizes(store)
    counts = {
        "runs": len(run_records.list_run_ids(store)),
        "jobs": len(store.list_jobs()),
        **extra_counts,
    }
    if as_json:
        summary = {"folder": str(store.directory), "format": store.format or FORMAT, **counts}
        print(json.dumps({**summary, "bytes": sum(sizes.values()), "parts": sizes}, indent=2))
        return
    print(escape_control_characters(str(store.directory)))
    rows = [(name, NumericText(f"{count:,}")) for name, count in counts.items()]
    rows += [
        (label, NumericText(format_size(byte_count)))
        for label, byte_count in (*sizes.items(), ("in all", sum(sizes.values())))
    ]
    print(format_table(rows))
