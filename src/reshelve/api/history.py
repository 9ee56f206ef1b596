"""`History`: the run history in the Python API."""

import os
from pathlib import Path

import polars as pl

from reshelve.query.explain import explain_document
from reshelve.query.session import Session
from reshelve.verification.result import Verification


class History(Session):
    """The results of all recorded runs. Queries and runs never block each other."""

    def explain(self, path: str | os.PathLike[str]) -> pl.DataFrame:
        """Return each run's outcome for the document at source or target `path`, oldest first."""
        return explain_document(self, os.fspath(path))

    def verify(
        self,
        run: str | None = None,
        *,
        source: bool = False,
        manifest: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        progress: bool = False,
    ) -> Verification:
        """Verify the output of the job of `run` against the history; with `source`, its source
        too.
        """
        from reshelve.verification.verifier import verify_run

        return verify_run(self.store, run, source, manifest, workers, progress)

    def report(self, run: str | None = None, *, out: str | os.PathLike[str] | None = None) -> Path:
        """Write the HTML report of `run` to `out` (default `report.html`), and return its path."""
        from reshelve.report.writer import save_report

        return save_report(self, run, out)
