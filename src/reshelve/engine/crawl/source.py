"""Crawling the source once for all of a job's outputs, and comparing it with the last run."""

from collections.abc import Sequence

import polars as pl

from reshelve.engine.crawl import checks
from reshelve.engine.crawl.delta import Delta
from reshelve.engine.model.counts import count_items
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.run_state import RunContext
from reshelve.errors import ErrorCode, Stopped
from reshelve.history import snapshots
from reshelve.schema import ROOT_CONTAINER_ID
from reshelve.table import Table
from reshelve.table.fields import get_field_columns


def is_empty_retry(contexts: Sequence[RunContext]) -> bool:
    """Return whether this is a retry of runs in which nothing failed."""
    return contexts[0].settings.retry_failed and not any(map(_has_failures, contexts))


def crawl_source(contexts: Sequence[RunContext]) -> Inventory:
    """Crawl with the first of `contexts`, and give all of them the same inventory."""
    first, source = contexts[0], contexts[0].job.source
    with first.time_step("crawl"):
        # An output that is new to the job has no saved state, so the most recent one is used.
        first.state_owners = sorted(contexts, key=_get_previous_start, reverse=True)
        is_partial = (
            first.settings.retry_failed and len(set(map(_get_previous_start, contexts))) == 1
        )
        if first.settings.retry_failed and not is_partial:
            first.warn(
                "the outputs' last runs had separate crawls, so the whole source was crawled"
            )
        crawled = _recrawl_failures(contexts) if is_partial else source.crawl(first)
        first.state_owners = ()
        inventory = Inventory.from_crawl(crawled, source, first)
        counts = count_items(inventory.documents)
    for context in contexts:
        context.inventory = inventory
        context.record.found, context.record.left_out = dict(counts), inventory.excluded.height
        context.source_fields = list(get_field_columns(inventory.crawled.schema).values())
        # What the source has told its context applies to every output.
        context.storage = first.storage
        context.source_properties.update(first.source_properties)
        context.unsaved_state.update(first.unsaved_state)
        context.warnings[:] = first.warnings
    return inventory


def compare_with_previous_run(inventory: Inventory, context: RunContext) -> Delta:
    """Return what has changed at the source. Raise if `inventory` is not fit to be processed."""
    with context.time_step("compare"):
        delta = Delta.from_inventories(context, context.previous_run, inventory)
        checks.check_source_not_vanished(context, inventory, delta)
    context.track_documents(inventory.documents)
    checks.check_fields(context, inventory)
    return delta


def _get_previous_start(context: RunContext) -> str:
    return context.previous_run.started if context.previous_run else ""


def _has_failures(context: RunContext) -> bool:
    return context.previous_run is not None and "failed" in context.previous_run.outcomes


def _recrawl_failures(contexts: Sequence[RunContext]) -> Table:
    """Return the last crawl, with new rows for the items that failed in any of `contexts`."""
    first, failed_contexts = contexts[0], list(filter(_has_failures, contexts))
    # The other documents keep their rows from the last crawl, since stages may compare with them.
    saved_inventory = failed_contexts[0].get_table_file("inventory").load(first.scratch)
    if saved_inventory is None:
        raise Stopped(
            "the last run's inventory is missing; run the job without --retry-failed",
            ErrorCode.INVALID_INPUT,
        )
    frames = (
        frame.filter(pl.col("outcome") == "failed").with_columns(ROOT_CONTAINER_ID)
        for context in failed_contexts
        if (run := context.previous_run)
        for frame in snapshots.iter_stored_frames(
            first.store, run, ["id", "source_path", "outcome"]
        )
    )
    failed = Table.of(frames, first.scratch).across(
        ["id"], lambda partition: partition.unique(maintain_order=True)
    )
    recrawled = first.job.source.crawl(first, failed)
    return saved_inventory.anti_join(failed, ["id"]).anti_join(recrawled, ["id"]).append(recrawled)
