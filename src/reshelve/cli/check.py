"""The `check` command, which validates a BFS tree before import."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from reshelve.cli.arguments import AsJson, ExitStatus, WorkerCount
from reshelve.cli.verbosity import is_progress_shown, print_summary
from reshelve.console.formatting import escape_control_characters

_MAX_SHOWN_PROBLEMS = 200


def check(
    directory: Annotated[
        str, typer.Argument(metavar="BFS_FOLDER", help="A BFS tree, or a zip of one.")
    ],
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="alfresco, pmonks, 3sixty, sharepoint or windows.")
    ] = "alfresco",
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.xml", help="A content model. Repeat it for several."),
    ] = None,
    destination: Annotated[
        str,
        typer.Option(metavar="PATH", help="The import destination, for path length checks."),
    ] = "",
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """List what an importer would drop, misread or stop on."""
    from reshelve.verification import import_check

    inspection = import_check.check(
        directory,
        profile=profile,
        model=model or [],
        destination=destination,
        workers=workers,
        progress=is_progress_shown(),
    )
    problems = inspection.problems
    if as_json:
        print(
            json.dumps(
                {"ok": inspection.ok, "problems": problems.to_dicts(), "notes": inspection.notes},
                indent=2,
            )
        )
    else:
        lines, previous_path = [], None
        for path, effect, problem, fix in problems.head(_MAX_SHOWN_PROBLEMS).rows():
            if path != previous_path:
                lines.append(path)
            lines += [f"  {effect}: {problem}", f"    fix: {fix}"]
            previous_path = path
        if problems.height > _MAX_SHOWN_PROBLEMS:
            lines.append(
                f"and {problems.height - _MAX_SHOWN_PROBLEMS:,} more; --json lists them all"
            )
        counts = ", ".join(
            f"{count:,} {effect}" for effect, count in Counter(problems["effect"]).most_common()
        )
        if lines:
            lines.append("")
        lines += [f"Note: {note}" for note in inspection.notes]
        lines.append("No problems." if inspection.ok else f"Problems: {counts}.")
        print_summary("\n".join(map(escape_control_characters, lines)), is_ok=inspection.ok)
    raise typer.Exit(ExitStatus.OK if inspection.ok else ExitStatus.PROBLEMS)
