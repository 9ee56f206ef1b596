"""Interfaces through which stages access higher layers."""

from collections.abc import Sequence
from typing import Protocol

import polars as pl

from reshelve.table import Table


class ResultCache(Protocol):
    """Per-document results, persisted across runs under `Reader.key`."""

    def load(self, reader: str) -> Table | None: ...

    def add(self, reader: str, results: pl.DataFrame) -> None: ...


class MappingSpec(Protocol):
    """The options of a `reshelve.Mapping` that affect stages."""

    @property
    def target(self) -> str: ...

    @property
    def source(self) -> str | None: ...

    @property
    def expression(self) -> object | None: ...

    @property
    def kind(self) -> str: ...

    @property
    def format(self) -> str | None: ...

    @property
    def type(self) -> str | None: ...

    @property
    def is_date(self) -> bool: ...


class LedgerView(Protocol):
    """Read-only access to one job's deliveries."""

    @property
    def job_name(self) -> str: ...

    @property
    def last_run_id(self) -> str | None:
        """The job's last run that was complete and not dry."""

    def find_first_run_id(self) -> str | None:
        """Return the id of the job's first run that was not dry."""

    def read_entries(self, columns: Sequence[str]) -> Table:
        """Return `columns` of each file and directory that the job has in its output."""
