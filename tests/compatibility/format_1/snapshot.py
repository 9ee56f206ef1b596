"""Extract the format 1 archive, and convert what its history returns to JSON values.

`generate.py` records `expected.json` with these functions and the tests read with the same ones,
so they use only the command line and the documented Python API.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path

#: The history stores absolute paths, so the archive is valid only in this directory.
ROOT = Path("/tmp/reshelve-format-1")
HISTORY_DIRECTORY = ROOT / "history"
LOCK_PATH = ROOT.with_suffix(".lock")
ARCHIVE_PATH = Path(__file__).with_name("history.tar.xz")
EXPECTED_PATH = Path(__file__).with_name("expected.json")


@contextmanager
def lock_root():
    """Hold an exclusive lock on `ROOT`, across processes, checkouts and users."""
    while True:
        try:
            descriptor = os.open(LOCK_PATH, os.O_RDONLY)
        except FileNotFoundError:
            # Linux refuses O_CREAT on another user's file in /tmp, so try it only second.
            with suppress(FileExistsError):
                os.close(os.open(LOCK_PATH, os.O_CREAT | os.O_EXCL, 0o644))
            continue
        with open(descriptor, "rb"):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink == 0:
                continue  # The previous holder deleted this lock file.
            try:
                yield
            finally:
                with suppress(PermissionError):
                    LOCK_PATH.unlink()
            return


@contextmanager
def create_root():
    """Provide an empty, locked `ROOT` and umask 022, and delete `ROOT` afterwards."""
    with lock_root():
        with suppress(FileNotFoundError):
            shutil.rmtree(ROOT)
        ROOT.mkdir(0o700)
        previous_umask = os.umask(0o022)
        try:
            yield
        finally:
            os.umask(previous_umask)
            shutil.rmtree(ROOT)


@contextmanager
def extract_archive():
    """Extract the archive to `ROOT`, with its modes and modification times."""

    def filter_member(member, destination):
        return tarfile.data_filter(member, destination).replace(mode=member.mode, deep=False)

    with create_root():
        with tarfile.open(ARCHIVE_PATH) as archive:
            archive.extractall(ROOT, filter=filter_member)
            # tarfile does not set the times of symbolic links.
            for link in filter(tarfile.TarInfo.issym, archive):
                os.utime(ROOT / link.name, (link.mtime, link.mtime), follow_symlinks=False)
        yield


def run_cli(*arguments, exit_status=0, prefix=()):
    """Run a reshelve command on the history, check its `exit_status`, and return its stdout."""
    result = subprocess.run(
        [*prefix, sys.executable, "-m", "reshelve", *map(str, arguments)],
        env={**os.environ, "RESHELVE_HISTORY": str(HISTORY_DIRECTORY)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == exit_status, (arguments, result.stdout, result.stderr)
    return result.stdout


def convert_to_json(value):
    """Return `value` as JSON types, with times in ISO 8601."""
    return json.loads(json.dumps(value, default=methodcaller("isoformat")))


def serialize_frame(frame):
    """Return the `columns` and `rows` of a Polars frame. Maps become JSON objects."""

    def convert_cell(cell):
        is_map = isinstance(cell, list) and cell and isinstance(cell[0], dict) and "key" in cell[0]
        return {entry["key"]: entry["value"] for entry in cell} if is_map else cell

    rows = [[convert_cell(cell) for cell in row] for row in frame.rows()]
    return {"columns": frame.columns, "rows": convert_to_json(rows)}


def serialize_verification(verification):
    return {
        "ok": verification.ok,
        "counts": verification.counts,
        "problems": serialize_frame(verification.problems.select("status", "part", "path")),
    }


def read_workbook(path):
    """Return the rows of a review workbook below its header, with the header as column names."""
    import polars as pl

    cells = pl.read_excel(path, has_header=False, infer_schema_length=0)
    header_index = next(index for index, row in enumerate(cells.rows()) if "Review id" in row)
    rows = cells.slice(header_index + 1)
    rows.columns = cells.row(header_index)
    return rows


def read_files(directory):
    """Return the bytes of each regular file below `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
