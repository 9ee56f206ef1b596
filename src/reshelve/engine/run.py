"""Running a job: crawl, stages and mappings, plan, write, record."""

import itertools
from collections.abc import Sequence
from functools import partial

import polars as pl

from reshelve.engine.crawl.checks import check_preconditions
from reshelve.engine.crawl.delta import find_orphaned_outputs, warn_unsafe_copies
from reshelve.engine.crawl.source import compare_with_previous_run, crawl_source, is_empty_retry
from reshelve.engine.plan.planner import NEEDS_WRITE, Plan, make_plan
from reshelve.engine.plan.preconditions import select_write_operations
from reshelve.engine.record.lifecycle import open_record, release_tables_on_exit
from reshelve.engine.record.outcomes import finalize_outcomes
from reshelve.engine.record.recorder import (
    record_changes,
    record_empty_retry,
    record_plan,
    record_run,
)
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.output_state import OutputState, list_output
from reshelve.engine.state.resources import open_runs
from reshelve.engine.state.run_state import (
    JobSpec,
    RunContext,
    Settings,
)
from reshelve.engine.transform.duplicate_fallback import DELIVERED_COPY_ROW
from reshelve.engine.transform.pipeline import PipelineResult, StagePipeline
from reshelve.engine.write.prune import prune_output
from reshelve.engine.write.recovery import recover_output, warn_shared_output
from reshelve.engine.write.scheduler import write_plan
from reshelve.history.store import Store
from reshelve.query.run import Run
from reshelve.schema import (
    ROW,
)
from reshelve.table import Table

#: After this many rounds of failed duplicates, the number of copies tried doubles each round.
_SINGLE_COPY_ROUNDS = 8


@release_tables_on_exit
def run_job(specs: Sequence[JobSpec], store: Store, settings: Settings) -> Run:
    """Run a job for each of its outputs in `specs`, and return the last one's run.

    Raise `Refused` before any work, or `Stopped` if a run ends early.
    """
    with open_runs(specs, store, settings) as contexts:
        check_preconditions(contexts)
        inventory = None
        for context in contexts:
            with open_record(context):
                if is_empty_retry(contexts):
                    record_empty_retry(context)
                    continue
                # One crawl serves all outputs, and is recorded with the first.
                inventory = inventory or crawl_source(contexts)
                if context.job.output is None:
                    documents, changes = _scan_documents(inventory, context)
                else:
                    documents, changes = _deliver_documents(inventory, context)
                record_run(documents, changes, context)
        return Run(store, contexts[-1].record)


def _scan_documents(inventory: Inventory, context: RunContext) -> tuple[Table, Table]:
    """Return the documents after the stages, and the changes since the previous run."""
    delta = compare_with_previous_run(inventory, context)
    result = _apply_stages(inventory.documents, context)
    documents = finalize_outcomes(result.documents, None, "scanned")
    return documents, delta.build_changes(documents, None)


def _deliver_documents(inventory: Inventory, context: RunContext) -> tuple[Table, Table]:
    """Bring the output up to date; return the documents and the changes since the previous run."""
    recover_output(context)
    delta = compare_with_previous_run(inventory, context)
    warn_shared_output(context)
    reported = None
    for round_index in itertools.count():
        output_state, documents = _read_output_state(inventory, context)
        copy_count = 2 ** max(0, round_index - _SINGLE_COPY_ROUNDS)
        result = _apply_stages(documents, context, _select_failures(reported), copy_count)
        plan, operations = _build_plan(result, output_state, context, is_first=round_index == 0)
        with context.time_step("write"):
            write_plan(plan, operations, output_state.listing.directories, context)
        reported = context.load_reported_outcomes()
        if not _needs_duplicate_fallback(plan, reported):
            break
    documents = finalize_outcomes(
        plan.documents, reported, "planned" if context.dry_run else "pending"
    )
    orphans = find_orphaned_outputs(
        plan, documents, output_state, inventory, context.output.consumed
    )
    # In a synced directory, files outside the plan are the reverse job's source.
    changes = delta.build_changes(documents, None if context.syncs else orphans)
    if context.settings.prune:
        with context.time_step("prune"):
            changes = prune_output(changes, documents, context, partial(record_changes, context))
    warn_unsafe_copies(changes, context)
    return documents, changes


def _read_output_state(inventory: Inventory, context: RunContext) -> tuple[OutputState, Table]:
    """List the output; return its state, and the documents with their ledger entries."""
    output = context.output
    with context.time_step("survey"):
        listing = list_output(output, context, context.target_prefix, context.staging_directory)
        state = OutputState.from_listing(output, context.ledger, listing, context)
        context.output_state = state
        reuse_hashes = not context.full and not output.alters_content
        return state, state.join_previous_entries(inventory.documents, reuse_hashes=reuse_hashes)


def _apply_stages(
    documents: Table, context: RunContext, failed_writes: Table | None = None, copy_count: int = 1
) -> PipelineResult:
    job = context.job
    pipeline = StagePipeline(
        job.stages, job.mappings, job.output, context, context.time_step, context.track_documents
    )
    return pipeline.apply(documents, failed_writes, copy_count)


def _build_plan(
    result: PipelineResult, output_state: OutputState, context: RunContext, *, is_first: bool
) -> tuple[Plan, Table]:
    """Return the plan and its write operations. The first plan of a run is recorded."""
    with context.time_step("plan"):
        plan = make_plan(result, output_state, context)
        operations = select_write_operations(plan, output_state, context)
    context.documents = plan.documents
    if not context.dry_run:
        context.ledger.update_presence(output_state.find_ledger_corrections(plan.items))
        if is_first and operations.count(NEEDS_WRITE):
            record_plan(context, plan.documents)
    return plan, operations


def _select_failures(reported: Table | None) -> Table | None:
    is_failed = pl.col("outcome") == "failed"
    return reported and reported.filter(is_failed, [ROW, "reason", "reason_code"])


def _needs_duplicate_fallback(plan: Plan, reported: Table | None) -> bool:
    """Return whether a copy on which skipped duplicates depend has failed in the writer."""
    if (failures := _select_failures(reported)) is None:
        return False
    required_copies = plan.documents.select({ROW: DELIVERED_COPY_ROW})
    return failures.anti_join(required_copies, [ROW]).height < failures.height
