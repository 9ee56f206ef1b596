"""Finds the orphaned outputs that must not be pruned."""

from collections.abc import Iterator

import polars as pl

from reshelve.engine.state.run_state import RunContext
from reshelve.engine.transform.apply_stage import apply_stage
from reshelve.engine.transform.pipeline import add_missing_columns
from reshelve.errors import Refused
from reshelve.expressions import ExpressionOption
from reshelve.expressions.scope import Scope
from reshelve.history import run_records, snapshots
from reshelve.runtime.context import Context
from reshelve.schema import COMPARISON_COLUMNS, IS_DIRECTORY, IS_SUBFILE, PROTECTED, get_parent_path
from reshelve.stage import Stage
from reshelve.table import Table

_TARGET_KEY = ["left_in_output"]
_IS_REMOVED_OR_MOVED = pl.col("change").is_in(["removed", "moved"]) & ~IS_DIRECTORY


def add_retention_reasons(candidates: Table, documents: Table, context: RunContext) -> Table:
    """Add `_keep_reason` to `candidates`: the reason to retain the file, or null to delete it."""
    candidates = candidates.with_columns(_keep_reason=pl.lit(None, pl.String))
    for reason, retained_entries in _iter_retention_reasons(candidates, documents, context):
        message = pl.when("_is_matched").then(pl.lit(f"kept, because {reason}"))
        candidates = candidates.with_membership_flag(
            "_is_matched", retained_entries, _TARGET_KEY
        ).with_columns(pl.coalesce("_keep_reason", message))
    return candidates


def _semi_join(rows: Table, others: Table, on: list[str]) -> Table:
    return rows.with_membership_flag("_is_member", others, on).filter(pl.col("_is_member"))


def _iter_retention_reasons(
    candidates: Table, documents: Table, context: RunContext
) -> Iterator[tuple[str, Table]]:
    """Yield each reason to retain files, with a table of the targets to which it applies."""
    yield "the file was not written by this job", candidates.filter(pl.col("_adopted"))
    if other_deliveries := context.find_other_job_deliveries():
        yield (
            "another job also delivered the file",
            other_deliveries.select({"left_in_output": "target"}),
        )
    root = context.output.location()
    for job in context.store.list_jobs():
        other_run = (
            job.head
            and job.key != context.state.key
            and run_records.load_record(context.store, job.head)
        )
        if other_run and other_run.output and "skipped" in other_run.outcomes:
            copies = snapshots.load_rows(
                context.store, other_run, ["delivered_as"], context.scratch
            )
            copies_in_output = copies.filter(pl.col("delivered_as").str.starts_with(root))
            targets = copies_in_output.with_columns(
                left_in_output=pl.col("delivered_as").str.strip_prefix(root)
            )
            yield f'the job "{job.name}" skipped a duplicate of the document', targets

    # A failed document may be this one after a move, or the duplicate that was to replace it.
    failed_documents = documents.filter(
        pl.col("outcome") == "failed", ["id", "kind", "size", "content_hash"]
    )
    unhashed_documents = failed_documents.filter(pl.col("content_hash").is_null())
    for matches in (
        _semi_join(candidates, failed_documents, ["content_hash"]),
        _semi_join(candidates, unhashed_documents, ["size"]),
    ):
        retainable_entries = matches.filter(pl.col("change") != "held_back")
        yield "a possibly identical document failed", retainable_entries
    ledger_ids = context.ledger.load_entries(context.scratch, ["id"])
    if (
        failed_documents.filter(pl.col("size").is_null() & ~IS_SUBFILE)
        .anti_join(ledger_ids, ["id"])
        .height
    ):
        yield (
            "the document may have moved to a new, unreadable directory",
            candidates.filter(_IS_REMOVED_OR_MOVED),
        )

    delivered_paths = documents.filter(pl.col("target").is_not_null()).select(
        {"moved_to": "source_path"}
    )
    last_copies = candidates.filter(_IS_REMOVED_OR_MOVED).anti_join(delivered_paths, ["moved_to"])
    if last_copies.height:
        yield from _iter_legal_holds(
            last_copies.select([*COMPARISON_COLUMNS, *_TARGET_KEY]), context
        )


def _iter_legal_holds(removed: Table, context: RunContext) -> Iterator[tuple[str, Table]]:
    """Yield the protected rows of `removed`. A `when` that needs lost fields counts as true."""
    path = "/" + pl.col("source_path")
    removed = removed.with_columns(path=get_parent_path(path), name=path.str.extract("[^/]*$", 0))
    # These columns have the values that the hold evaluated, unless the source or an earlier stage
    # changed them. Size and date do not: the ledger stores those of the copy.
    has_original_paths = context.state.connectors["source"]["type"] == "filesystem"
    known_columns, removed = {"id", "source_path", "path", "name"}, add_missing_columns(removed)
    stage_context = Context(now=context.now, last_run=context.last_run)

    def filter_protected(rows: Table, hold_stage: Stage) -> Table:
        result = apply_stage(rows, hold_stage, "", stage_context)
        return result.filter(pl.col(PROTECTED) | (pl.col("outcome") == "failed"))

    for stage in context.job.stages:
        has_original_paths &= stage.precedes_skips
        if not stage.precedes_skips:
            continue
        unevaluated_entries = removed
        if stage.when is None or (
            has_original_paths and _reads_only(known_columns, stage.when, removed.schema)
        ):
            yield "the document is protected", filter_protected(removed, stage)
            # A sub-file is protected if its container matched the condition.
            unevaluated_entries = removed.filter(IS_SUBFILE)
        if stage.when is not None:
            reason = (
                "the document may be protected: "
                "the hold's when option cannot be evaluated for a removed document"
            )
            yield (
                reason,
                filter_protected(unevaluated_entries, stage.model_copy(update={"when": None})),
            )


def _reads_only(columns: set[str], when: ExpressionOption, schema: pl.Schema) -> bool:
    """Return whether `when` reads no column outside `columns`."""
    scope = Scope(schema, Context())
    try:
        return scope.get_input_columns({"": when.compile_condition(scope, "when")}) <= columns
    except Refused:
        return False
