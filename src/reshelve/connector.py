"""Base classes for sources and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import polars as pl

from reshelve.errors import Refused
from reshelve.options.base import Options
from reshelve.paths.unique_names import NameRule as NameRule
from reshelve.runtime.context import Context
from reshelve.schema import IS_DIRECTORY
from reshelve.storage import Storage
from reshelve.table import Table

#: False for a crawled item that the source's options exclude.
IN_SCOPE = "_in_scope"
#: A document's name in the target repository, which may differ from its file name.
TITLE = "_title"

#: The prefix of the name of each batch's directory or zip archive.
BATCH_NAME_PREFIX = "batch-"


class Source(Options, ABC):
    @abstractmethod
    def locations(self) -> Sequence[str]:
        """Return the root locations. With the job's name and output, they identify the job."""

    @abstractmethod
    def storage(self) -> Storage: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `Refused` if the source cannot be crawled."""

    @abstractmethod
    def fields(self) -> pl.Schema | None:
        """Return the schema of the fields that `crawl` adds, for validation before a run.

        If it is unknown before the crawl, return None. The job is then validated again after it.
        """

    @abstractmethod
    def crawl(self, context: Context, only: Table | None = None) -> Table:
        """Return one row per item in any order; with `only`, those rows and their descendants.

        Omitted columns of `reshelve.schema` are null. An unreadable item has the outcome `failed`.
        """

    def for_comparing(self) -> Source:
        """Return this source configured for change detection only, without permissions."""
        return self

    def file_below(self, directory: str) -> str | None:
        """Return a document under `directory`, if documents are stored outside `locations`."""
        return None

    def file_of(self) -> pl.Expr:
        """Return the storage location of a document's content, from `id` and `source_path`."""
        return pl.col("id")

    def covers(self, context: Context) -> pl.Expr:
        """Return whether an item is in scope, from its `kind`, `source_path` and `modified`."""
        return pl.lit(True)


@dataclass(frozen=True)
class PathLimit:
    #: The maximum length of a path of titles, in UTF-16 code units, without a leading slash.
    length: int
    #: The two parts of the error message for a longer path: the cause and the fix.
    reason: str
    remedy: str


@dataclass(frozen=True)
class Layout:
    """An output's naming rules, limits and directory structure."""

    #: Siblings are unique under both rules, ignoring case.
    titles: NameRule
    file_names: NameRule
    sidecar_suffix: str
    #: A directory with more items than this causes a warning.
    crowded: int
    paths: PathLimit | None = None
    #: The maximum number of documents per batch, or 0 for a single tree.
    batch_size: int = 0
    #: Each batch is a zip archive, which the output's storage exposes as a directory.
    zipped: bool = False
    #: Only documents' sidecars are written: no content, and no directory sidecars.
    records_only: bool = False
    #: No sidecars are written.
    content_only: bool = False

    @property
    def has_sidecar(self) -> pl.Expr:
        """Whether an item has a sidecar."""
        return ~IS_DIRECTORY if self.records_only else pl.lit(not self.content_only)

    def is_compatible_with(self, previous: Layout) -> bool:
        """Return whether this layout can write to an output that has the layout `previous`."""
        current_key, previous_key = (
            (
                layout.titles,
                layout.file_names,
                layout.sidecar_suffix,
                layout.batch_size > 0,
                layout.zipped,
            )
            for layout in (self, previous)
        )
        return current_key == previous_key


@dataclass(frozen=True)
class SidecarBody:
    """Stored text, which workers substitute for the `BODY` placeholder in each sidecar."""

    column: str
    #: Called on complete lines where possible. It must be importable on workers.
    escape: Callable[[str], str]


@dataclass(frozen=True)
class Sidecars:
    #: The columns that `render` reads, including `TITLE`.
    inputs: Sequence[str]
    #: Must change whenever the same `inputs` would render different bytes.
    signature: str
    #: The reason that a document's sidecar cannot be written, or null.
    fault: pl.Expr
    render: Callable[[pl.DataFrame], pl.Series]
    warnings: Sequence[str] = ()
    body: SidecarBody | None = None
    #: Whether a document's sidecar has its extracted text.
    has_text: pl.Expr | None = None
    #: A warning about a value that is written unchanged but that the target may misparse, or null.
    ambiguity_warning: pl.Expr | None = None


class Output(Options, ABC):
    #: An importer removes the delivered files. Each run writes its changes to a new directory, and
    #: relies on the history for earlier deliveries.
    consumed: bool = False

    #: Whether the delivered bytes may differ from the source's.
    alters_content: ClassVar[bool] = False

    def prepare(self, table: Table, mapped: Mapping[str, str], context: Context) -> Table:
        """Transform the documents in `table` after the mappings and before target naming.

        It may fail documents, change names and fields, and set `COPY_FILE` and `COPY_HASH`.
        """
        return table

    def copies(self, context: Context) -> Storage:
        """Return the storage from which the writer reads each `FILE` or `COPY_FILE`."""
        return context.storage

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def version_suffix(self) -> pl.Expr:
        """Return `SUFFIX`, computed from `SERIES`, `kind`, `LABEL` and `NTH` of complete series."""

    @abstractmethod
    def owner_of(self, name: pl.Expr) -> pl.Expr:
        """Return the name of the item that the sidecar `name` describes, or else `name`."""

    @abstractmethod
    def location(self) -> str: ...

    @abstractmethod
    def storage(self) -> Storage: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `Refused` if the output cannot be written."""

    def inspect(self, context: Context) -> pl.DataFrame:
        """Predict how the target would import the output's current files; see `Inspection`."""
        raise Refused("the output type does not support the check command")

    @abstractmethod
    def sidecars(
        self, schema: pl.Schema, mapped: Mapping[str, str], carried: Collection[str]
    ) -> Sidecars:
        """Return the sidecar renderer for documents with the columns in `schema`.

        `mapped` has the column of each mapping target. `carried` names the source's properties.
        """
