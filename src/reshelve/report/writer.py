"""Writing the report to a file that only its owner can read."""

import os
from pathlib import Path

from reshelve.errors import Refused, format_error
from reshelve.query.export import open_atomic_file
from reshelve.query.session import Session
from reshelve.report.html import render_report

_DEFAULT_PATH = Path("report.html")
_GENERATOR_TAG = b'<meta name="generator" content="reshelve '


def save_report(
    session: Session, run: str | None, output_path: str | os.PathLike[str] | None
) -> Path:
    selected_run = session.run(run)
    path = _DEFAULT_PATH if output_path is None else Path(output_path).expanduser()
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise Refused(
                f"{path} is not a regular file; set --out to a path such as {_DEFAULT_PATH}"
            )
        if output_path is None and path.exists() and not _is_report(path):
            raise Refused(
                f"{path} already exists and is not a reshelve report; choose another --out"
            )
    except OSError as error:
        raise Refused(f"cannot write {path}: {format_error(error)}; choose another --out") from None
    with open_atomic_file(path, 0o600) as file:
        file.write(render_report(session, selected_run).encode())
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1000)
