"""The `review` command, which writes review workbooks."""

from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import HistoryDirectory
from reshelve.cli.verbosity import print_summary
from reshelve.console.formatting import escape_control_characters


def review(
    out: Annotated[
        Path, typer.Option(metavar="FILE.xlsx", help="The workbook to create. It must not exist.")
    ],
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id or a job's name. Default: the newest."),
    ] = None,
    folders: Annotated[
        int | None,
        typer.Option(min=1, metavar="DEPTH", help="List folders, this many levels deep."),
    ] = None,
    flagged: Annotated[bool, typer.Option("--flagged", help="List only what has a flag.")] = False,
    split: Annotated[
        bool, typer.Option("--split", help="Write a workbook for each top folder.")
    ] = False,
    unmasked: Annotated[
        bool, typer.Option("--unmasked", help="Show personal data in names.")
    ] = False,
    history: HistoryDirectory = None,
) -> None:
    """Write a workbook in which people choose what to keep, skip, rename or move."""
    from reshelve import reviews

    row_counts = reviews.review(
        out, run, folders=folders, flagged=flagged, split=split, unmasked=unmasked, history=history
    )
    for path, row_count in row_counts.items():
        print_summary(
            escape_control_characters(f"{path}: {row_count:,} row{'' if row_count == 1 else 's'}")
        )
