"""The two predefined jobs, which need no job file."""

from typing import Any

import polars as pl

from reshelve.api.job import Job, PathLike

_TRIVIAL_EXTENSIONS = ["tmp", "temp", "crdownload", "part", "swp", "lnk", "dmp"]
_TRIVIAL_NAMES = ["Thumbs.db", "ehthumbs.db", "desktop.ini", ".DS_Store", "._*", "~$*", ".~lock.*#"]


def scan_job(source: PathLike | list[PathLike], *, pii: bool = False) -> Job:
    """Return a job that tags duplicate, trivial and obsolete files, and with `pii` also PII."""
    trivial_options = {
        "below": 1,
        "extensions": _TRIVIAL_EXTENSIONS,
        "names": _TRIVIAL_NAMES,
        "match": "any",
    }
    stages: list[dict[str, Any]] = [
        {"type": "duplicates"},
        {"type": "trivial", **trivial_options},
        {"type": "obsolete", "before": "7 years"},
        *([{"type": "pii"}] if pii else []),
    ]
    return Job(source, stages=stages, name="scan")


def build_migration_job(source: PathLike, output: PathLike) -> Job:
    return Job(source, output, name="migrate")


def scan(path: PathLike | list[PathLike], *, pii: bool = False, **run_options: Any) -> pl.DataFrame:
    """Return the inventory of `path`, with duplicate, trivial and obsolete files tagged.

    With `pii`, every document is read and tagged for personal data. `run_options` go to `Job.run`.
    """
    return scan_job(path, pii=pii).run(**run_options).documents
