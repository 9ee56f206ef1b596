"""Checks of a run's preconditions."""

from collections.abc import Sequence

import polars as pl

from reshelve import plugins
from reshelve.engine.crawl.delta import Delta
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.run_state import RunContext, serialize_connectors
from reshelve.engine.validation import validate_on_empty_table
from reshelve.errors import ErrorCode, Refused, Stopped
from reshelve.schema import IS_DIRECTORY

_MIN_VANISHED_FILES = 5


def check_preconditions(contexts: Sequence[RunContext]) -> None:
    """Raise `Refused` unless each of `contexts` can continue its job's earlier runs."""
    for context in contexts:
        _check_output(context)
        if context.settings.retry_failed:
            _check_retry(context)


def _check_retry(context: RunContext) -> None:
    """Raise `Refused` unless the previous run finished and had the same source options."""
    if context.previous_run is None or context.state.unfinished:
        raise Refused("--retry-failed needs a run that finished; run the job without it first")
    if context.state.connectors["source"] != serialize_connectors(context.job)["source"]:
        raise Refused("the source's options have changed; run the job without --retry-failed")


def _check_output(context: RunContext) -> None:
    """Raise `Refused` if the output's options are incompatible with those of earlier runs."""
    if context.state.connectors.get("output", {}).get("consumed") and not context.output.consumed:
        raise Refused(
            "output: earlier runs of this job were consumed; "
            "set consumed = true again, or choose a new output directory"
        )
    previous_options = context.state.connectors.get("output", {})
    has_entries = previous_options.get("type") and context.ledger.list_paths()
    if has_entries and not context.output.layout.is_compatible_with(
        plugins.build_plugin("output", previous_options).layout
    ):
        raise Refused(
            "output: earlier runs of this job used other name, sidecar or batch options; "
            "restore those options, or choose a new output directory"
        )


def check_fields(context: RunContext, inventory: Inventory) -> None:
    """Complete the validation of a job whose source fields were unknown before the crawl."""
    job = context.job
    if job.source.fields() is None:
        fields = inventory.crawled.schema
        if errors := validate_on_empty_table(
            fields, job.stages, job.mappings, job.output, context.source_properties
        ):
            raise Refused(*errors)


def check_source_not_vanished(context: RunContext, inventory: Inventory, delta: Delta) -> None:
    """Raise `Stopped` if the source is empty or lost most files, as an unmounted share would."""
    if context.settings.allow_vanished:
        return
    hint = "check that it is mounted, or run with --allow-vanished if the removal is intended"
    crawled_rows = inventory.crawled
    if (
        not crawled_rows.count(~IS_DIRECTORY | (pl.col("outcome") == "failed"))
        and not inventory.excluded.height
    ):
        # One side of a two-way sync may start empty.
        requires_files = context.job.output and not context.syncs
        if delta.previous_count or (requires_files and not crawled_rows.height):
            raise Stopped(f"the source is empty; {hint}", ErrorCode.SOURCE_VANISHED)
        context.warn("the source contains no files")
    for root in context.state.source if delta.absent.height else ():
        is_under_root = pl.col("id").str.starts_with(root)
        if not crawled_rows.count(is_under_root & ~IS_DIRECTORY) and delta.count_vanished(
            is_under_root
        ):
            raise Stopped(
                f"the source directory {root} is empty; {hint}", ErrorCode.SOURCE_VANISHED
            )
    vanished_count = delta.count_vanished(pl.lit(True))
    if vanished_count >= _MIN_VANISHED_FILES and vanished_count > delta.previous_count / 2:
        raise Stopped(
            f"{vanished_count:,} of the source's {delta.previous_count:,} files have "
            f"vanished; {hint}",
            ErrorCode.SOURCE_VANISHED,
        )
