"""Base classes for stages. Each kind has one abstract method.

A stage receives the undecided documents that match its `when`, and returns columns. The engine
interprets the columns named below; any other becomes a field of the documents.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.expressions import ExpressionOption
from reshelve.expressions.scope import Scope
from reshelve.options.base import NonEmptyStr, Options
from reshelve.runtime.context import Context, Reader
from reshelve.schema import (
    ROW,
)
from reshelve.table import Table

#: The reason that the stage's `action` applies to the document, or null.
FINDING = "_finding"
#: These make a skip provisional. Documents of one `GROUP` are interchangeable, lowest `RANK` first.
#: The engine delivers one of them, unless `PRIOR_DELIVERY` locates an existing copy.
GROUP, RANK, PRIOR_DELIVERY = "_group", "_rank", "_prior_delivery"
#: True for an earlier delivery whose document has since been removed from this job's source.
ORPHAN = "_orphan"

Action = Literal["audit", "skip", "fail", "fail_job"]


class Stage(Options, ABC):
    #: What the history calls this stage. By default, its type.
    name: NonEmptyStr | None = None
    #: The stage applies only to documents for which this is true.
    when: ExpressionOption | None = None

    #: The `reason_code` of a document that the stage's `FINDING` skips or fails.
    finding_code: ClassVar[str] = ErrorCode.RULE_MATCHED
    #: A Boolean field that, once any stage of a job sets it to true, keeps its value and that of
    #: its related fields.
    flag: ClassVar[str | None] = None
    #: Fields that depend on the current time. A change in only these causes no rewrite.
    time_dependent_fields: ClassVar[tuple[str, ...]] = ()
    #: Whether the stage blocks content from delivery. A protected document that it would skip fails
    #: instead. Unless it only audits, it also receives empty directories, since no document
    #: determines their outcome.
    is_blocking_filter: ClassVar[bool] = False
    #: Whether a series has a finding only if every version has. Otherwise the latest version
    #: decides or, for a blocking filter, any version.
    requires_every_version: ClassVar[bool] = False
    #: Whether documents that are missing from the stage's result keep their current values.
    allows_partial_result: ClassVar[bool] = False
    #: Whether another job writes to this job's source from its output.
    syncs: ClassVar[bool] = False
    #: Whether it is a validation error to put this stage after one that skips.
    precedes_skips: ClassVar[bool] = False

    def __call__(self, frame: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
        """Apply this stage to `frame`, so that `frame.pipe(stage)` works."""
        from reshelve.engine.transform.frame_adapter import apply_stage_to_frame

        return apply_stage_to_frame(frame.lazy().collect(), self)


class Rule(Stage):
    """Mixin for a stage that returns `FINDING`. Combine it with one of the kinds below."""

    #: What happens to a document with a finding.
    action: Action = "audit"


class ColumnStage(Stage):
    @abstractmethod
    def columns(self, scope: Scope) -> Mapping[str, pl.Expr]:
        """Return an expression for each column. No row's value may depend on another row."""


class WholeSetStage(Stage):
    def needs(self, schema: pl.Schema) -> list[str]:
        """Return the columns of `schema` to pass to `decide`."""
        return list(schema)

    @abstractmethod
    def decide(self, documents: Table, context: Context) -> Table:
        """Return `ROW` and the result columns, for any subset of `documents`."""


class ExpandingStage(Stage):
    """A stage that adds rows, which the subsequent stages then process."""

    @abstractmethod
    def expand(self, documents: Table, context: Context) -> tuple[Table, Table]:
        """Return a result like `WholeSetStage.decide`, and the new rows, each with an `id`."""


class DocumentStage(Stage):
    @abstractmethod
    def reader(self, schema: pl.Schema) -> Reader:
        """Return the `Reader` that workers run on each document."""


__all__ = [
    "FINDING",
    "GROUP",
    "ORPHAN",
    "PRIOR_DELIVERY",
    "RANK",
    "ROW",
    "Action",
    "ColumnStage",
    "Context",
    "DocumentStage",
    "ExpandingStage",
    "Reader",
    "Rule",
    "Scope",
    "Stage",
    "WholeSetStage",
]
