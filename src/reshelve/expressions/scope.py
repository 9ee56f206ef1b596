"""The builder with which a column stage declares its output columns and failures.

The computation is recorded as steps, each of which produces a column. Binding a result with
`let` avoids recomputing it at each use.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.runtime.context import ERROR, Context
from reshelve.schema import (
    FAILURE,
    build_failure,
)
from reshelve.table import Table, fields
from reshelve.table.table import TableTransform, get_referenced_columns, identity
from reshelve.table.text_columns import TEXT

_MAX_QUOTED_CHARACTERS = 60
_MAX_EXAMPLES = 5
_DOCUMENT_COLUMNS = ("name", "path", "created", "modified", "mime_type", "object_type")
_STREAMING_THRESHOLD_ROWS = 50_000


class Scope:
    """Collects the steps, failure conditions and warnings of a stage, and evaluates them."""

    def __init__(self, schema: pl.Schema, context: Context, where: pl.Expr | None = None) -> None:
        self.schema, self.context = schema, context
        #: Whether a step depends on the time of the run.
        self.is_time_dependent = False
        #: False for steps that are slower in many small chunks, such as a lookup in a large table.
        self.allows_streaming = True
        #: True if a step reads extracted text, in which case no message may quote a value.
        self.masks_values = False
        self._row_filter = pl.lit(True) if where is None else where
        self._steps: dict[str, pl.Expr] = {}
        self._failures: list[tuple[pl.Expr, pl.Expr]] = []
        self._warnings: list[tuple[pl.Expr, str]] = []

    def field(self, name: str) -> str:
        """Return the column for the user-written field `name`, or raise `Refused` if it is
        unknown.
        """
        column = fields.resolve_field(name, self.schema)
        self.masks_values |= self.schema.get(column) == TEXT
        return column

    def resolve_target(self, name: str) -> str:
        """Return the column to write for `name`. Built-in columns take precedence over fields."""
        return (
            fields.unwrap_field_name(name)
            if fields.unwrap_field_name(name) in _DOCUMENT_COLUMNS
            else self.field(name)
        )

    def let(self, value: pl.Expr) -> pl.Expr:
        """Record `value` as a step, and return a reference to its column."""
        if value.meta.is_column():
            return value
        name = f"_step{len(self._steps)}"
        self._steps[name] = value
        return pl.col(name)

    def fail(
        self, condition: pl.Expr, *reason: str | pl.Expr, code: str = ErrorCode.INVALID_VALUE
    ) -> None:
        """Fail the documents that satisfy `condition`. Expressions in `reason` are quoted."""
        message_parts = (
            pl.lit(part) if isinstance(part, str) else '"' + self._format_for_message(part) + '"'
            for part in reason
        )
        failure = build_failure(code, pl.concat_str(message_parts, ignore_nulls=True))
        self._failures.append((self._row_filter & condition, failure))

    def _format_for_message(self, value: pl.Expr) -> pl.Expr:
        """Return `value` truncated, or an ellipsis if values must not appear in messages."""
        display_value = (
            pl.when(value.is_not_null()).then(pl.lit("…")) if self.masks_values else value
        )
        return display_value.str.head(_MAX_QUOTED_CHARACTERS)

    def fail_with(self, failure: pl.Expr) -> None:
        """Fail the documents for which the `FAILURE` value `failure` is not null."""
        self._failures.append((self._row_filter & failure.is_not_null(), failure))

    def add_warning(self, value: pl.Expr, warning: str) -> None:
        """Emit `warning` with the count and some examples of the rows where `value` is not null."""
        self._warnings.append(
            (pl.when(self._row_filter).then(self._format_for_message(value)), warning)
        )

    @contextmanager
    def restrict_rows(self, condition: pl.Expr) -> Iterator[None]:
        """Restrict the failures and warnings added in the block to rows that satisfy
        `condition`.
        """
        outer_filter = self._row_filter
        self._row_filter = self.let(outer_filter & condition)
        try:
            yield
        finally:
            self._row_filter = outer_filter

    def get_input_columns(self, values: Mapping[str, pl.Expr]) -> set[str]:
        """Return the input columns that `values` and the recorded steps depend on."""
        failure_exprs = (part for failure in self._failures for part in failure)
        warning_exprs = (value for value, _ in self._warnings)
        referenced_columns = get_referenced_columns(
            *self._steps.values(), *failure_exprs, *warning_exprs, *values.values()
        )
        return set(referenced_columns) - self._steps.keys()

    def apply(
        self,
        table: Table,
        values: Mapping[str, pl.Expr],
        *,
        quiet: bool = False,
        then: TableTransform = identity,
    ) -> Table:
        """Return `table` with the columns `values`, and with `ERROR` if a document can fail.

        `then` is applied to each batch before it is stored. `quiet` suppresses warnings.
        """
        # A renamed column is shared, not copied.
        aliases = {
            name: value.meta.output_name()
            for name, value in values.items()
            if value.meta.is_column() and value.meta.output_name() in table.schema
        }
        computed_columns = {name: value for name, value in values.items() if name not in aliases}
        warning_values: list[list[pl.Series]] = [[] for _ in self._warnings]
        warning_columns = {
            f"_note{index}": value for index, (value, _) in enumerate(self._warnings)
        }
        any_failure = pl.any_horizontal(False, *(condition for condition, _ in self._failures))

        def evaluate_frame(frame: pl.DataFrame) -> pl.DataFrame:
            result = self._evaluate(
                frame, {**computed_columns, **warning_columns, "_has_failure": any_failure}
            )
            for batches, name in zip(warning_values, warning_columns, strict=True):
                batches.append(result[name].drop_nulls())
            # Failure reasons are expensive to format and rarely needed, so they are computed only
            # for the failed rows.
            failed_rows = result["_has_failure"].arg_true()
            columns = [result[name] for name in computed_columns]
            if len(failed_rows):
                first_failure = pl.coalesce(
                    pl.when(condition).then(failure) for condition, failure in self._failures
                )
                indices = failed_rows.clear(frame.height).scatter(
                    failed_rows, failed_rows.arg_sort()
                )
                columns.append(
                    self._evaluate(frame[failed_rows], {ERROR: first_failure})[ERROR].gather(
                        indices
                    )
                )
            elif self._failures:
                columns.append(pl.Series(ERROR, [], FAILURE).clear(frame.height))
            return pl.DataFrame(columns)

        def process_batch(batch: Table) -> Table:
            result = batch
            if computed_columns or self._failures or self._warnings:
                result = batch.update(
                    evaluate_frame,
                    self.get_input_columns(computed_columns) or list(batch.schema)[:1],
                )
            return then(result.hstack(batch.select(aliases)) if aliases else result)

        table = table.map_batches(process_batch)
        for batches, (_, warning) in zip(warning_values, self._warnings, strict=True):
            all_values = pl.concat(batches)
            if len(all_values) and not quiet:
                examples = all_values.unique().bottom_k(_MAX_EXAMPLES).sort()
                example_list = ", ".join(f'"{example}"' for example in examples)
                self.context.warn(
                    f"{warning}: {len(all_values):,}, such as {example_list}", warning
                )
        return table

    def _evaluate(self, frame: pl.DataFrame, values: Mapping[str, pl.Expr]) -> pl.DataFrame:
        """Evaluate the recorded steps on `frame`, and return only the columns `values`."""
        plan = frame.lazy()
        for name, step in self._steps.items():
            plan = plan.with_columns(step.alias(name))
        # Streaming distributes the rows over all cores, which is not worth its overhead for a small
        # frame.
        use_streaming = self.allows_streaming and frame.height > _STREAMING_THRESHOLD_ROWS
        return (
            plan.with_columns(value.alias(name) for name, value in values.items())
            .select(pl.selectors.by_name(*values))
            .collect(engine="streaming" if use_streaming else "in-memory")
        )
