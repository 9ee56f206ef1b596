"""Finalizes, counts and records the outcome of every row."""

import shutil
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from reshelve.engine.model.counts import COUNT_EXPRESSIONS, IS_FILE, count_items
from reshelve.engine.record.rot import add_rot_flag
from reshelve.engine.state.run_state import RunContext
from reshelve.engine.transform.duplicate_fallback import DELIVERED_COPY_ROW
from reshelve.errors import ErrorCode, Failure
from reshelve.history import atomic_files, run_records, snapshots
from reshelve.history.run_records import OUTCOMES
from reshelve.query.masking import mask_pii
from reshelve.schema import (
    IS_SUBFILE,
    PENDING_CALL_STAGE,
    ROW,
    SIZE_DELTA,
)
from reshelve.table import Table, text_columns
from reshelve.table.fields import get_field_columns

_OUTCOME = pl.col("outcome")


def finalize_outcomes(documents: Table, reported: Table | None, default_outcome: str) -> Table:
    """Merge the writer's `reported` outcomes. Undecided rows get `default_outcome`."""
    if reported is not None:
        documents = documents.update_from(reported.drop("id"), [ROW])
    is_undecided = _OUTCOME.is_null() | (_OUTCOME == "pending")
    documents = documents.with_columns(
        outcome=pl.when(is_undecided).then(pl.lit(default_outcome)).otherwise(_OUTCOME)
    )
    if documents.count(pl.col(DELIVERED_COPY_ROW).is_not_null()):
        duplicates = documents.filter(
            pl.col(DELIVERED_COPY_ROW).is_not_null(), [ROW, DELIVERED_COPY_ROW]
        )
        delivered_copies = documents.with_membership_flag(
            "_kept", duplicates.select({ROW: DELIVERED_COPY_ROW}), [ROW]
        )
        delivered_copies = delivered_copies.filter(pl.col("_kept"), [ROW, "target", "outcome"])
        delivered_copies = delivered_copies.select(
            {DELIVERED_COPY_ROW: ROW, "_target": "target", "_copy_outcome": "outcome"}
        )
        # A duplicate counts as skipped only once its copy has been delivered.
        is_copy_undelivered = pl.col("_copy_outcome").is_in(["pending", "failed"]).fill_null(False)
        documents = documents.join(
            duplicates.join(delivered_copies, [DELIVERED_COPY_ROW]).drop(DELIVERED_COPY_ROW), [ROW]
        ).with_columns(
            outcome=pl.when(is_copy_undelivered).then(pl.lit("pending")).otherwise(_OUTCOME),
            delivered_as=pl.coalesce(pl.when(~is_copy_undelivered).then("_target"), "delivered_as"),
        )
    if reported is not None or default_outcome == "pending":
        is_rejected = _OUTCOME.is_in(["skipped", "failed"])
        documents = documents.with_columns(
            pl.when(is_rejected).then("stage"),
            pl.when(is_rejected).then("reason"),
            pl.when(is_rejected).then("reason_code"),
            pl.when(~is_rejected).then("target"),
        )
    return (
        _mark_pending_calls(documents, default_outcome)
        if PENDING_CALL_STAGE in documents.schema
        else documents
    )


def _mark_pending_calls(documents: Table, default_outcome: str) -> Table:
    """Reset to `default_outcome` the rows that depend on a call that the dry run omitted."""
    when_pending = pl.when(pl.col(PENDING_CALL_STAGE).is_not_null())
    reason = pl.lit("the outcome depends on an external call, which a dry run omits")
    combined_reason = pl.concat_str(
        reason, "without the call, " + pl.col("reason"), separator="; ", ignore_nulls=True
    )
    return documents.with_columns(
        outcome=when_pending.then(pl.lit(default_outcome)).otherwise(_OUTCOME),
        stage=pl.coalesce(PENDING_CALL_STAGE, "stage"),
        reason=when_pending.then(combined_reason).otherwise("reason"),
        reason_code=when_pending.then(pl.lit(ErrorCode.CALL_NOT_MADE.value)).otherwise(
            "reason_code"
        ),
    )


def record_rows(
    context: RunContext,
    documents: Table,
    *,
    provisional: bool,
) -> None:
    """Store `documents` and their totals. They become visible when the record is saved."""
    documents = add_rot_flag(documents)
    batch_totals = (
        document_frame.group_by("outcome").agg(**COUNT_EXPRESSIONS)
        for document_frame in documents.iter_frames(["outcome", "kind", "size"])
    )
    totals = {
        row.pop("outcome"): row
        for row in pl.concat(batch_totals).group_by("outcome").sum().to_dicts()
    }
    flags = {
        field: count_items(documents.filter(pl.col(column), ["kind", "size"]))
        for field, column in get_field_columns(documents.schema).items()
        if documents.schema[column] == pl.Boolean and field.startswith(("is", "has"))
    }
    inventory_counts = context.record.found | {"subfiles": documents.count(IS_SUBFILE)}
    if SIZE_DELTA in documents.schema and context.inventory is not None:
        added_bytes = documents.compute_sum(pl.when(IS_FILE).then(SIZE_DELTA))
        inventory_counts["bytes"] = count_items(context.inventory.documents)["bytes"] + added_bytes
    record = replace(
        context.record,
        outcomes={outcome: totals[outcome] for outcome in OUTCOMES if outcome in totals},
        found=inventory_counts,
        flags=flags,
        provisional=provisional,
    )
    text_file_columns = (
        text_columns.get_text_file(pl.col(name)).alias(name)
        for name in text_columns.get_text_columns(documents.schema)
    )
    documents = documents.with_columns(*text_file_columns)
    context.record = snapshots.write_snapshot(
        context.store, record, documents, context.time_dependent_columns, context.previous_run
    )


def close_record(
    context: RunContext, status: run_records.RunStatus, failure: Failure | None = None
) -> None:
    """Save the run record with its final `status`, and delete its temporary files."""
    store, record = context.store, context.record
    record.status, record.finished = status, datetime.now(UTC).isoformat()
    if failure is not None:
        record.message, record.reason_code = (
            mask_pii(record, [failure.message])[0],
            failure.code.value,
        )
    record.warnings[:] = mask_pii(record, record.warnings)
    run_records.save_record(store, record)
    if not record.provisional:
        shutil.rmtree(store.get_layer_directory(f"{record.run_id}-plan"), ignore_errors=True)
        for path in atomic_files.list_parts(store.get_run_directory(record.run_id), "progress"):
            path.unlink()
