"""Storing a run's plan, changes and results, and the state that the next run needs."""

from dataclasses import replace

import polars as pl

from reshelve.engine.record import outcomes
from reshelve.engine.state import run_log
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.run_state import (
    RunContext,
    serialize_connectors,
)
from reshelve.history import atomic_files, cache, run_records
from reshelve.schema import (
    CHANGE,
    IS_DIRECTORY,
)
from reshelve.table import Table


def record_run(documents: Table, changes: Table, context: RunContext) -> None:
    """Store the final `documents` and `changes`, and update the job's state."""
    assert context.inventory is not None
    with context.time_step("record"):
        record_changes(context, changes)
        _record_excluded(context, context.inventory)
        run_log.log_outcomes(documents)
        outcomes.record_rows(context, documents, provisional=False)
        context.documents = None
        _update_job_state(context, context.inventory)


def record_plan(context: RunContext, planned: Table) -> None:
    """Record `planned` before any write, so that a killed run accounts for each row."""
    context.flush_state()
    context.state.unfinished, context.state.connectors = True, serialize_connectors(context.job)
    context.store.save_job(context.state)
    rows = outcomes.finalize_outcomes(planned, None, "pending")
    outcomes.record_rows(context, rows, provisional=True)
    run_records.save_record(context.store, context.record)


def record_changes(context: RunContext, changes: Table) -> None:
    changes = changes.filter(~IS_DIRECTORY, CHANGE)
    if changes.height:
        atomic_files.write_parts(
            context.store.get_run_directory(context.run_id), "changes", changes.iter_frames()
        )
    counts = pl.concat(
        change_frame.group_by("change").len() for change_frame in changes.iter_frames(["change"])
    )
    context.record.changes = dict(counts.group_by("change").sum().sort("change").rows())
    if pruned_count := changes.count(pl.col("pruned")):
        context.record.changes["pruned"] = pruned_count
    if changes.height:
        run_records.save_record(context.store, context.record)


def _record_excluded(context: RunContext, inventory: Inventory) -> None:
    """Store excluded items for the latest run only, since there may be millions."""
    if inventory.excluded.height:
        labels = {"run_id": pl.lit(context.run_id), "job": pl.lit(context.job.name)}
        context.get_table_file("left_out").save(inventory.excluded.with_columns(**labels))
    else:
        context.get_table_file("left_out").clear()


def _update_job_state(context: RunContext, inventory: Inventory) -> None:
    """Persist the state that the job's next run needs, and compact the ledger and caches."""
    state = context.state
    if context.dry_run:
        return
    context.flush_state()
    context.ledger.compact(context.scratch, only_if_fragmented=True)
    cache.compact_cache(
        context.store.get_cache_directory(state.source),
        context.scratch,
        only_if_fragmented=True,
    )
    cache.compact_cache(
        context.store.text_directory / "index", context.scratch, only_if_fragmented=True
    )
    if "failed" in context.record.outcomes:
        context.get_table_file("inventory").save(inventory.crawled)
    else:
        context.get_table_file("inventory").clear()
    output = context.job.output
    if output is not None and output.consumed and state.unfinished:
        state.handed_over += 1
    state.head, state.unfinished, state.connectors = (
        context.run_id,
        False,
        serialize_connectors(context.job),
    )


def record_empty_retry(context: RunContext) -> None:
    """Reuse the rows of the previous run, for a retry of a run that had no failures."""
    previous_run = context.previous_run
    assert previous_run is not None
    totals = dict(previous_run.outcomes)
    if written_totals := totals.pop("written", None):
        unchanged_totals = totals.get("unchanged", {})
        totals = {
            **totals,
            "unchanged": {
                key: total + unchanged_totals.get(key, 0) for key, total in written_totals.items()
            },
        }
    field_names = ("found", "left_out", "flags", "layers", "stored_rows", "fields", "clock")
    reused_fields = {name: getattr(previous_run, name) for name in field_names}
    context.record = replace(context.record, outcomes=totals, **reused_fields)
    context.warn("nothing failed in the last run, so there was nothing to retry")
