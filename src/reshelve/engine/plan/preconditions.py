"""Selects the plan's write operations, and rejects those that cannot succeed."""

import polars as pl

from reshelve.connector import TITLE
from reshelve.engine.model.directories import PARENT, resolve_parent_targets
from reshelve.engine.model.version_series import IN_SERIES, has_series
from reshelve.engine.plan.planner import (
    COPY,
    HAS_SAME_TARGET,
    NEEDS_WRITE,
    REFRESH,
    WRITE_SIDECAR,
    Plan,
)
from reshelve.engine.plan.target_names import TARGET_EXISTS
from reshelve.engine.plan.version_suffixes import NO_FREE_SUFFIX
from reshelve.engine.state.output_state import OutputState
from reshelve.engine.state.run_state import RunContext
from reshelve.errors import ErrorCode, Failure
from reshelve.history.ledger import OLD_CONTENT_HASH, OLD_SIDECAR_HASH
from reshelve.paths import unique_names
from reshelve.runtime.write_directives import DELAY_SECONDS, REPLACEABLE_HASH, STAGING_PATH_PATTERN
from reshelve.schema import (
    IS_DIRECTORY,
    MODE,
    ROW,
    SERIES,
    build_full_path,
)
from reshelve.table import Table


def select_write_operations(plan: Plan, output_state: OutputState, context: RunContext) -> Table:
    """Return the items of `plan` for the writer; in a dry run, only those that may fail."""
    operations = _reject_blocked_directories(
        plan.items.filter(NEEDS_WRITE | pl.col(REFRESH)), output_state, context
    )
    operations = operations.with_columns(
        pl.when(NEEDS_WRITE & (not context.dry_run)).then(DELAY_SECONDS)
    )
    operations = _reject_long_paths(operations, plan, context)
    if NO_FREE_SUFFIX in operations.schema:
        reason = (
            "no free version suffix between the delivered versions; "
            "move or delete their files, then rerun"
        )
        operations = _reject_operations(
            operations,
            pl.col(NO_FREE_SUFFIX).fill_null(False),
            Failure(ErrorCode.TARGET_CONFLICT, reason),
            context,
        )
    if context.syncs:
        reason = "the path is a staging path of the reverse job"
        operations = _reject_operations(
            operations,
            pl.col("target").str.contains(STAGING_PATH_PATTERN),
            Failure(ErrorCode.SYNC_SKIPPED, reason),
            context,
            "skipped",
        )
        # Under a different name it would be synced back as a new file, in an infinite loop.
        expected_target = pl.coalesce("source_path", build_full_path().str.slice(1))
        reason = (
            "the target path would differ from the source path; "
            "rename the item, or the item whose name differs only in case"
        )
        operations = _reject_operations(
            operations,
            pl.col("target") != expected_target,
            Failure(ErrorCode.TARGET_CONFLICT, reason),
            context,
        )
    if context.dry_run:
        may_fail = pl.col(COPY) & ~IS_DIRECTORY & (pl.col(MODE) & 0o004 == 0)
        if SERIES in operations.schema:
            may_fail |= IN_SERIES
        operations = operations.filter(NEEDS_WRITE & (pl.col(TARGET_EXISTS) | may_fail))
    operations = output_state.join_ledger_details(operations, prefixed=True)
    is_owned = HAS_SAME_TARGET
    if operations.height and (other_deliveries := context.find_other_job_deliveries()):
        # This job must not replace a file that another job has also delivered.
        operations = operations.join(
            other_deliveries.select({"target": "target", "_claimed": "id"}), ["target"]
        )
        is_owned &= pl.col("_claimed").is_null() | pl.col("_claimed").eq_missing(pl.col("id"))
        # Jobs may share a directory, which keeps its first sidecar.
        operations = operations.with_columns(
            pl.col(WRITE_SIDECAR)
            & ~(IS_DIRECTORY & ~is_owned & pl.col("_claimed").is_not_null() & pl.col(TARGET_EXISTS))
        )
    return operations.with_columns(
        pl.coalesce(REPLACEABLE_HASH, pl.when(is_owned).then("_was_content_hash")).alias(
            OLD_CONTENT_HASH
        ),
        pl.when(is_owned).then("_was_sidecar_hash").alias(OLD_SIDECAR_HASH),
    )


def _reject_blocked_directories(
    operations: Table, output_state: OutputState, context: RunContext
) -> Table:
    """Fail the `operations` that require a directory where the output has a file or a link."""
    storage, root = context.output.storage(), context.output.location()
    existing_targets = operations.filter(
        IS_DIRECTORY & pl.col(TARGET_EXISTS), ["target"]
    ).collect()["target"]
    conflicts = [
        target
        for target in existing_targets
        if f"{target}/" not in output_state.listing.directories and storage.stamp(root + target)
    ]
    if not conflicts:
        return operations
    is_blocked = ("\0" + pl.col("target") + "/").str.contains_any(
        [f"\0{target}/" for target in conflicts]
    )
    reason = "the output has a file or link where a directory is required; move or delete it"
    return _reject_operations(
        operations, is_blocked, Failure(ErrorCode.TARGET_CONFLICT, reason), context
    )


def _reject_long_paths(operations: Table, plan: Plan, context: RunContext) -> Table:
    """Fail the `operations` whose path of titles exceeds `Layout.paths`."""
    limit = context.output.layout.paths
    if limit is None or not operations.height:
        return operations
    parent_titles = resolve_parent_targets(plan.items, name_column=TITLE).rename(
        {PARENT: "_parent_title_path"}
    )
    operations = operations.join(parent_titles, ["path"]).with_columns(
        _long=unique_names.get_utf16_length(pl.col("_parent_title_path") + pl.col(TITLE))
        > limit.length
    )
    if has_series(operations):
        too_long_series = operations.filter(pl.col("_long") & IN_SERIES, [SERIES])
        operations = operations.with_membership_flag(
            "_is_matched", too_long_series, [SERIES]
        ).with_columns(pl.col("_long") | pl.col("_is_matched"))
    failure = Failure(ErrorCode.PATH_TOO_LONG, f"{limit.reason}; {limit.remedy}")
    return _reject_operations(operations, pl.col("_long"), failure, context)


def _reject_operations(
    operations: Table,
    condition: pl.Expr,
    failure: Failure,
    context: RunContext,
    outcome: str = "failed",
) -> Table:
    """Report `failure` for the `operations` that match `condition`, and return the others."""
    if not operations.count(condition):
        return operations
    for frame in operations.filter(
        condition & pl.col(ROW).is_not_null(), [ROW, "id"]
    ).iter_frames():
        if outcome == "failed":
            context.count_errors(frame.height, check=False)
        context.report_outcomes(
            frame.with_columns(
                outcome=pl.lit(outcome),
                stage=pl.lit("write"),
                reason=pl.lit(failure.message),
                reason_code=pl.lit(failure.code.value),
                content_hash=pl.lit(None, pl.String),
            )
        )
    return operations.filter(~condition)
