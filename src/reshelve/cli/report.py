"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import HistoryDirectory
from reshelve.cli.verbosity import print_summary
from reshelve.console.formatting import escape_control_characters


def report(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id or a job's name. Default: the newest."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Default: report.html.")
    ] = None,
    history: HistoryDirectory = None,
) -> None:
    """Write one self-contained page about a scan or a migration."""
    from reshelve.api.history import History

    path = History(history).report(run, out=out)
    print_summary(escape_control_characters(f"Wrote {path}; open it in a browser."))
