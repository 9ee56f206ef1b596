"""Applies a stage: selects its input rows, and merges its result into the table."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import polars as pl

from reshelve.engine.model import directories, version_series
from reshelve.engine.transform.added_rows import append_subfile_rows
from reshelve.errors import ErrorCode, Refused
from reshelve.expressions.scope import Scope
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS, Context
from reshelve.schema import (
    CONTENT_READ,
    EMPTY,
    FILE,
    IS_UNDECIDED,
    MOVED,
    PENDING_CALL_STAGE,
    PROTECTED,
    PUBLIC,
    ROW,
    is_document,
    set_failure,
    set_outcome,
)
from reshelve.stage import FINDING, ColumnStage, DocumentStage, ExpandingStage, Stage, WholeSetStage
from reshelve.table import Table
from reshelve.table.fields import RUN_COLUMNS, cast_to_text, get_field_columns
from reshelve.table.text_columns import TEXT

_ACTIVE, _WHEN, _HAS_RESULT = "_active", "_when", "_has_stage_result"
#: The prefix of each column of a stage's result while it is joined to the table.
_RESULT_PREFIX = "_new"


def get_stage_type(stage: Stage) -> str:
    """Return the class name of `stage` in snake case."""
    return re.sub(r"(?<=.)(?=[A-Z])", "_", type(stage).__name__).lower()


def get_stage_labels(stages: Sequence[Stage]) -> list[str]:
    """Return the label of each of `stages` in the history. Repeated labels are numbered."""
    counts: Counter[str] = Counter()
    labels = []
    for stage in stages:
        label = stage.name or get_stage_type(stage)
        counts[label] += 1
        labels.append(label if counts[label] == 1 else f"{label} {counts[label]}")
    return labels


def get_stage_action(stage: Stage) -> str:
    return str(getattr(stage, "action", "audit"))


def apply_stage(
    documents: Table, stage: Stage, label: str, context: Context, *, keep_flagged: bool = False
) -> Table:
    """Return `documents` with the output columns of `stage`.

    Rows with a non-null `ERROR` get the outcome "failed". `FINDING` is left for `apply_action`.
    With `keep_flagged`, documents whose `stage.flag` is already true keep their fields.
    """
    is_active, table = IS_UNDECIDED & is_document(documents.schema), documents
    if stage.is_blocking_filter and get_stage_action(stage) != "audit":
        is_active |= IS_UNDECIDED & pl.col(EMPTY).fill_null(False)
    if (when := stage.when) is not None:
        table = evaluate_columns(
            table,
            is_active,
            lambda scope: {_WHEN: when.compile_condition(scope, "when")},
            label,
            context,
        )
        table, is_active = _apply_errors(table, label), is_active & pl.col(_WHEN).fill_null(False)
    result_columns: dict[str, str] = {}
    added_rows, initial_read_count = None, context.read_count
    if not isinstance(stage, ColumnStage):
        if isinstance(stage, ExpandingStage):
            result, added_rows = stage.expand(table.filter(is_active), context)
        else:
            result = _invoke_stage(table, is_active, stage, label, context)
        result_columns = {name: _RESULT_PREFIX + name for name in result.schema if name != ROW}
        result = result.select(
            {ROW: ROW} | {column_name: name for name, column_name in result_columns.items()}
        )
        table = table.join(result.with_columns(pl.lit(True).alias(_HAS_RESULT)), [ROW])

    def build_columns(scope: Scope) -> dict[str, pl.Expr]:
        if isinstance(stage, ColumnStage):
            values = dict(stage.columns(scope))
        else:
            values = {name: pl.col(new_name) for name, new_name in result_columns.items()}
            if stage.allows_partial_result:
                when_has_result = pl.when(pl.col(_HAS_RESULT))
                values |= {
                    column_name: when_has_result.then(value).otherwise(column_name)
                    for column_name, value in values.items()
                    if column_name in table.schema
                }
            if "content_hash" in values:
                values["content_hash"] = pl.coalesce(values["content_hash"], "content_hash")
        if PENDING_CALL_STAGE in values:
            previous_stage = (
                [pl.col(PENDING_CALL_STAGE)] if PENDING_CALL_STAGE in table.schema else []
            )
            values[PENDING_CALL_STAGE] = pl.coalesce(
                *previous_stage, pl.when(values[PENDING_CALL_STAGE]).then(pl.lit(label))
            )
        if reserved_columns := sorted(RUN_COLUMNS & values.keys()):
            raise Refused(f'the column "{reserved_columns[0]}" is reserved; choose another name')
        if keep_flagged and stage.flag is not None:
            when_flagged = pl.when(pl.col(stage.flag))
            existing_fields = [
                column_name
                for column_name in values
                if column_name in get_field_columns(documents.schema).values()
            ]
            values |= {
                name: when_flagged.then(name).otherwise(values[name]) for name in existing_fields
            }
        return values

    table = evaluate_columns(
        table, is_active, build_columns, label, context, move_directories=when is None
    )
    context.time_dependent_columns.update(stage.time_dependent_fields)
    if PROTECTED in result_columns:
        table = _protect_series(table)
    table = table.drop(_WHEN, _HAS_RESULT, *result_columns.values())
    if context.read_count > initial_read_count and FILE not in result_columns:
        table = table.with_nulls({CONTENT_READ: pl.Boolean()})
    if added_rows is not None:
        table = append_subfile_rows(table.with_nulls(added_rows.schema), added_rows, context)
    return _apply_errors(table, label)


def evaluate_columns(
    table: Table,
    active: pl.Expr,
    build_columns: Callable[[Scope], Mapping[str, pl.Expr]],
    label: str,
    context: Context,
    *,
    move_directories: bool = False,
) -> Table:
    """Set the columns from `build_columns` in the `active` rows, and `ERROR` where they fail."""
    scope = Scope(table.schema, context, pl.col(_ACTIVE))
    values = build_columns(scope)
    input_columns = scope.get_input_columns(values) - {_ACTIVE}
    if "content_hash" in input_columns and "content_hash" not in values:
        table = _add_content_hashes(table, active, label, context)
    if (
        scope.is_time_dependent or input_columns
    ) and input_columns <= context.time_dependent_columns:
        # An existing column may keep other values in inactive rows.
        context.time_dependent_columns.update(values.keys() - table.schema.keys())
    else:
        context.time_dependent_columns.difference_update(values)
    input_table = table.with_columns(active.alias(_ACTIVE))
    reconcile_types = cache(partial(_reconcile_types, input_table))

    def assign_columns(batch: Table) -> Table:
        masked_columns = {}
        for name in values:
            new_value, old_value = (
                pl.col(f"_set{name}"),
                pl.col(name) if name in input_table.schema else None,
            )
            if old_value is not None and input_table.schema[name] != batch.schema[f"_set{name}"]:
                new_value, old_value = reconcile_types(
                    name, f"_set{name}", batch.schema[f"_set{name}"]
                )
            # A result column is already null in the rows that the stage did not receive.
            is_result_column = old_value is None and values[name].meta.eq(
                pl.col(_RESULT_PREFIX + name)
            )
            masked_columns[name] = (
                new_value
                if is_result_column
                else pl.when(_ACTIVE).then(new_value).otherwise(old_value)
            )
        if ERROR in masked_columns and ERROR in batch.schema:
            masked_columns[ERROR] = pl.coalesce(ERROR, masked_columns[ERROR])
        return batch.with_columns(**masked_columns).drop(
            _ACTIVE, *(f"_set{name}" for name in values)
        )

    table = scope.apply(
        input_table,
        {f"_set{column_name}": value for column_name, value in values.items()},
        then=assign_columns,
    )
    if "path" in values:
        table = table.with_columns(pl.lit(True).alias(MOVED))
        if move_directories and input_columns <= {"path"}:
            table = directories.apply_path_rule_to_directories(
                table, scope, values["path"], _ACTIVE
            )
    return table


def _reconcile_types(
    table: Table, old_column: str, new_column: str, new_dtype: pl.DataType
) -> tuple[pl.Expr, pl.Expr]:
    """Return expressions for `new_column` and `old_column`, whose types differ.

    `new_dtype` is used, unless undecided documents keep old values: then both are cast to text.
    """
    old_dtype = table.schema[old_column]
    if TEXT in (old_dtype, new_dtype) and new_dtype != pl.Null:
        raise Refused(
            f'"{old_column}" cannot contain both extracted text and other values; use another field'
        )
    if (
        old_column in PUBLIC
        or new_dtype == pl.Null
        or (old_dtype.is_numeric() and new_dtype.is_numeric())
    ):
        return pl.col(new_column), pl.col(old_column)
    texts = [
        cast_to_text(pl.col(new_column), new_dtype),
        cast_to_text(pl.col(old_column), old_dtype),
    ]
    if table.count(~pl.col(_ACTIVE) & IS_UNDECIDED & pl.col(old_column).is_not_null()) == 0:
        return pl.col(new_column), pl.lit(None)
    if isinstance(old_dtype, pl.List) != isinstance(new_dtype, pl.List):
        texts = [pl.when(text.is_not_null()).then(pl.concat_list(text)) for text in texts]
    return texts[0], texts[1]


def _apply_errors(table: Table, label: str) -> Table:
    """Fail the rows that have an `ERROR` in the stage `label`, and drop that column."""
    if ERROR in table.schema and table.count(pl.col(ERROR).is_not_null()):
        table = table.with_columns(*set_failure(label, pl.col(ERROR)))
    return table.drop(ERROR)


def _protect_series(table: Table) -> Table:
    """Protect every version of a series that has a protected version."""
    protected_series = table.filter(
        pl.col(PROTECTED) & pl.col("series_id").is_not_null(), ["series_id"]
    )
    if not protected_series.height:
        return table
    when_protected = pl.when("_is_matched").then(True)
    flagged_table = table.with_membership_flag("_is_matched", protected_series, ["series_id"])
    flags = [name for name in (PROTECTED, "isProtected") if name in table.schema]
    return flagged_table.with_columns(
        *(when_protected.otherwise(name).alias(name) for name in flags)
    ).drop("_is_matched")


def _invoke_stage(
    table: Table, active: pl.Expr, stage: Stage, label: str, context: Context
) -> Table:
    if isinstance(stage, WholeSetStage):
        return stage.decide(table.filter(active, [ROW, *stage.needs(table.schema)]), context)
    if isinstance(stage, DocumentStage):
        reader = stage.reader(table.schema)
        return context.read_documents(
            table.filter(active, [*READ_COLUMNS, *reader.inputs]), reader, label
        )
    raise TypeError(f"{label} is not a ColumnStage, a WholeSetStage or a DocumentStage")


def _add_content_hashes(table: Table, active: pl.Expr, label: str, context: Context) -> Table:
    """Compute the missing `content_hash` of each `active` document."""
    unhashed_documents = table.filter(active & pl.col("content_hash").is_null(), READ_COLUMNS)
    return _apply_errors(
        table.update_from(context.read_documents(unhashed_documents, CONTENT_HASH, "hash"), [ROW]),
        label,
    )


def apply_action(table: Table, stage: Stage, label: str, exempt: pl.Expr | None = None) -> Table:
    """Apply the action of `stage` to the rows with a `FINDING`. `exempt` rows are not skipped."""
    if FINDING not in table.schema:
        return table
    action, finding = get_stage_action(stage), pl.col(FINDING)
    is_protected = pl.col(PROTECTED).fill_null(False)
    if action in ("fail", "fail_job"):
        table = table.with_columns(*set_outcome("failed", label, finding, stage.finding_code))
    elif action == "skip":
        if stage.is_blocking_filter:
            protected_reason = pl.when(is_protected).then(
                finding + "; the document is protected and requires manual review"
            )
            table = table.with_columns(
                *set_outcome("failed", label, protected_reason, ErrorCode.PROTECTED)
            )
        is_exempt = is_protected if exempt is None else is_protected | exempt
        table = table.with_columns(pl.when(~is_exempt).then(finding).alias(FINDING))
        table = version_series.filter_series_findings(table, stage)
        table = table.with_columns(*set_outcome("skipped", label, finding, stage.finding_code))
    return table.drop(FINDING)
