"""Read-only commands that query the history."""

import json
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import AsJson, ExitStatus, HistoryDirectory, WorkerCount
from reshelve.cli.streams import stdout_guard
from reshelve.cli.verbosity import (
    is_progress_shown,
    verbosity,
)
from reshelve.console.formatting import NumericText, escape_control_characters, format_table
from reshelve.errors import Refused

_MAX_SHOWN_PROBLEMS = 50


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"
    XLSX = "xlsx"


def query(
    name_or_sql: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME_OR_SQL]", help="Or a .sql file. Omit it to list the named reports."
        ),
    ] = None,
    parameters: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Its parameters.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(
            "--run", metavar="RUN", help="A run's id or a job's name. Default: the newest."
        ),
    ] = None,
    unmasked: Annotated[
        bool, typer.Option("--unmasked", help="Show personal data in a report's paths.")
    ] = False,
    output_format: Annotated[
        Format | None, typer.Option("--format", help="Default: the extension of --out, or table.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file.")] = None,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Run a named report, or any SQL on the history's views."""
    import reshelve_queries

    if name_or_sql is None:
        rows = []
        for name, named_query in reshelve_queries.load_queries().items():
            rows.append((name, named_query.description))
            for key, (sql_type, default, description) in named_query.parameters.items():
                default_note = f" Default: {default}." if default != "NULL" else ""
                rows.append(("", f"  {key}={sql_type}  {description}{default_note}"))
        print(format_table(rows))
        return

    from reshelve.api.history import History
    from reshelve.query import export
    from reshelve.query.session import load_query_sql

    inferred_format = next(
        (candidate for candidate in Format if out and out.suffix.lower() == f".{candidate}"),
        Format.TABLE,
    )
    output_format = output_format or (Format.JSON if as_json else inferred_format)
    if out is None and output_format in (Format.PARQUET, Format.XLSX):
        raise Refused(f"{output_format} is a binary format; specify a file with --out")
    if invalid_arguments := [argument for argument in parameters or () if "=" not in argument]:
        raise Refused(f'"{invalid_arguments[0]}" is not KEY=VALUE; enclose SQL in quotes')
    values = dict(argument.split("=", 1) for argument in parameters or ())
    is_sql = len(name_or_sql.split()) > 1 and not name_or_sql.lower().endswith(".sql")
    sql = name_or_sql if is_sql else load_query_sql(name_or_sql.strip())
    apply_masking = not is_sql and not unmasked
    with History(history).open_relation(
        sql, values, run=run, apply_masking=apply_masking
    ) as result:
        if result is not None:
            stdout_guard.raises_error = True
            with export.open_atomic_file(out) if out else nullcontext(sys.stdout.buffer) as file:
                export.write_result(result, output_format, file)
                file.flush()


def runs(history: HistoryDirectory = None, as_json: AsJson = False) -> None:
    """List past runs, oldest first."""
    columns = """run_id, job, status || CASE WHEN dry_run THEN ' (dry)' ELSE '' END AS status,
        items, written, unchanged, planned, scanned, skipped, failed, pending"""
    query(f"SELECT {'*' if as_json else columns} FROM runs", history=history, as_json=as_json)


def explain(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A source or target path, full or relative.")
    ],
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Show one document's outcome and reason in each run."""
    from reshelve.api.history import History
    from reshelve.cli.explain import format_explanation

    rows = History(history).explain(path)
    if as_json:
        print(json.dumps(rows.to_dicts(), indent=2, default=lambda time: time.isoformat()))
    elif rows.height:
        print(format_explanation(rows))
    if not rows.height:
        hint = "check its spelling, and whether the source's options exclude it"
        print(escape_control_characters(f'no run has recorded "{path}"; {hint}'), file=sys.stderr)
        raise typer.Exit(ExitStatus.PROBLEMS)


def verify(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id or a job's name. Default: the newest."),
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Re-read the source as well.")] = False,
    manifest: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the hashes for `sha256sum -c`.")
    ] = None,
    workers: WorkerCount = None,
    history: HistoryDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Re-read the output against the history."""
    from reshelve.api.history import History

    verification = History(history).verify(
        run, source=source, manifest=manifest, workers=workers, progress=is_progress_shown()
    )
    record, problems = verification.run.record, verification.problems
    undelivered = {outcome: verification.run.count(outcome) for outcome in ("failed", "pending")}
    if as_json:
        summary = {
            "run_id": record.run_id,
            "job": record.job,
            "output": record.output,
            "ok": verification.ok,
        }
        print(
            json.dumps(
                {
                    **summary,
                    **undelivered,
                    "counts": verification.counts,
                    "problems": problems.to_dicts(),
                },
                indent=2,
            )
        )
    elif not (verbosity.quiet and verification.ok):
        statuses = sorted(
            {status for counts in verification.counts.values() for status in counts},
            key="intact".__ne__,
        )
        rows = [
            (part, *(NumericText(f"{part_counts.get(status, 0):,}") for status in statuses))
            for part, part_counts in verification.counts.items()
        ]
        print(
            escape_control_characters(
                f'{record.output} as of run {record.run_id} of "{record.job}"'
            )
        )
        print("\n" + format_table([("", *statuses), *rows]) + "\n")
        print(
            format_table(problems.head(_MAX_SHOWN_PROBLEMS).rows())
            or "The output matches the history."
        )
        if problems.height > _MAX_SHOWN_PROBLEMS:
            print(f"and {problems.height - _MAX_SHOWN_PROBLEMS:,} more; --json lists them all")
        if record.status != "complete" or any(undelivered.values()):
            counts = " and ".join(f"{count:,} {outcome}" for outcome, count in undelivered.items())
            print(f"That run is {record.status}, with {counts}. Those are not delivered.")
    raise typer.Exit(ExitStatus.OK if verification.ok else ExitStatus.PROBLEMS)
