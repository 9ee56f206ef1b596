"""Commands for authoring job files."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import AsJson, WorkerCount
from reshelve.cli.verbosity import is_progress_shown, print_summary
from reshelve.console.formatting import NumericText, escape_control_characters, format_table
from reshelve.errors import Refused, format_error
from reshelve.storage.urls import is_url

_MAX_SAMPLE_LENGTH = 32


def init(
    file: Annotated[Path, typer.Argument(metavar="[JOB.toml]", help="The file to write.")] = Path(
        "job.toml"
    ),
    source: Annotated[
        str, typer.Option(metavar="DIRECTORY", help="The source directory.")
    ] = "share",
    output: Annotated[str, typer.Option(metavar="DIRECTORY", help="The output directory.")] = "out",
    mappings_file: Annotated[
        Path | None,
        typer.Option(
            "--from-3sixty", metavar="FILE", help="Mappings exported from 3Sixty, as JSON."
        ),
    ] = None,
) -> None:
    """Write a commented job file to start from."""
    from reshelve.jobfile.template import render_job_template

    source, output = (
        path
        if os.path.isabs(path) or is_url(path) or path.startswith("${")
        else os.path.relpath(path, file.parent)
        for path in (source, output)
    )
    text = render_job_template(file.stem, source, output, mappings_file)
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise Refused(f"cannot write {file}: {format_error(error)}; choose another path") from None
    print_summary(
        escape_control_characters(f"Wrote {file}. Edit it, then try: reshelve run {file} --dry-run")
    )


def fields(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A directory or its URL, a table of documents, or a job file."
        ),
    ],
    bfs: Annotated[bool, typer.Option("--bfs", help="The directory or zip has sidecars.")] = False,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Show the fields of a source or a job, how often each is filled, and sample values."""
    from reshelve.api.job import Job
    from reshelve.history.store import Store
    from reshelve.query.preview import describe_fields

    if source.lower().endswith(".toml") and not is_url(source) and not os.path.isdir(source):
        job = Job.load(source)
        job.output, job.beside, job.max_errors = None, [], None
    else:
        source_type = "bfs" if bfs else "table" if os.path.isfile(source) else "filesystem"
        job = Job({"type": source_type, "path": source})
    # Use a temporary history, so that this command records no run.
    with tempfile.TemporaryDirectory(prefix="reshelve-") as history_directory:
        run = job.run(
            dry_run=True, workers=workers, history=history_directory, progress=is_progress_shown()
        )
        descriptions = describe_fields(Store(history_directory), run.record)
    if as_json:
        print(json.dumps(descriptions, indent=2))
        return
    rows = [
        (
            field["field"],
            field["type"],
            NumericText(f"{100 * field['filled'] // max(field['documents'], 1)}%"),
            " | ".join(
                sample
                if len(sample) <= _MAX_SAMPLE_LENGTH
                else "…" + sample[1 - _MAX_SAMPLE_LENGTH :]
                for sample in field["samples"]
            ),
        )
        for field in descriptions
    ]
    print(format_table([("field", "type", "filled", "samples"), *rows]))


def reference(
    schema: Annotated[
        bool, typer.Option("--schema", help="As a JSON Schema, for editors.")
    ] = False,
) -> None:
    """List every option of a job file, plug-ins included."""
    from reshelve.jobfile.reference import build_job_schema, render_reference_page

    print(json.dumps(build_job_schema(), indent=1) if schema else render_reference_page().rstrip())
