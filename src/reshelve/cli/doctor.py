"""The command that checks the installation."""

import json
from dataclasses import asdict

import typer

from reshelve.cli.arguments import AsJson, ExitStatus, HistoryDirectory
from reshelve.cli.verbosity import print_summary
from reshelve.console.formatting import format_table


def doctor(history: HistoryDirectory = None, as_json: AsJson = False) -> None:
    """List what is installed, with the command that installs each part."""
    from reshelve.api.installation import list_components

    components = list_components(history)
    is_ok = all(component.is_available for component in components if component.is_required)
    if as_json:
        print(json.dumps({"ok": is_ok, "components": list(map(asdict, components))}, indent=2))
    else:
        rows = []
        for component in components:
            status = "ok" if component.is_available else "missing"
            rows.append((component.name, status, component.detail))
            if component.install_command:
                rows.append(("", "", f"install: {component.install_command}"))
        print_summary(format_table(rows), is_ok=is_ok)
    raise typer.Exit(ExitStatus.OK if is_ok else ExitStatus.PROBLEMS)
