"""Builds the plan: each document's target, and the writes that bring the output up to date."""

import hashlib
import zlib
from dataclasses import dataclass

import polars as pl

from reshelve.connector import Layout, Sidecars
from reshelve.engine.model import directories, version_series
from reshelve.engine.model.directories import PARENT
from reshelve.engine.plan.target_names import INHERITS_ENTRY, ITEM_INDEX, assign_targets
from reshelve.engine.plan.version_suffixes import add_version_suffixes
from reshelve.engine.state.output_state import HAS_SAME_STAT, OutputState
from reshelve.engine.state.run_state import RunContext
from reshelve.engine.transform.pipeline import PipelineResult
from reshelve.runtime.context import CONTENT_HASH, READ_COLUMNS, Context
from reshelve.runtime.write_directives import REPLACEABLE_HASH, WRITE_DIRECTIVE_SCHEMA
from reshelve.schema import (
    COPY_FILE,
    COPY_HASH,
    FILE,
    IS_DIRECTORY,
    IS_UNDECIDED,
    IS_VERSION,
    MODE,
    NO_CONTENT,
    OUTCOME_COLUMNS,
    PROTECTED,
    ROW,
    SERIES,
    SOURCE_SIZE,
    get_sidecar_path,
)
from reshelve.table import Table

#: The writer's operations. `REFRESH` alone means that only the ledger entry is out of date.
COPY, WRITE_SIDECAR, REFRESH = "_copy", "_write_sidecar", "_refresh"
NEEDS_WRITE = pl.col(COPY) | pl.col(WRITE_SIDECAR)
HAS_SAME_TARGET = pl.col("target").eq_missing(pl.col("_was_target"))


@dataclass
class Plan:
    #: Every row of the inventory. Those planned have a target, and are `unchanged` or `pending`.
    documents: Table
    #: The planned rows, and the implied directories, which have no inventory row.
    items: Table
    sidecars: Sidecars


def make_plan(
    pipeline_result: PipelineResult, output_state: OutputState, context: RunContext
) -> Plan:
    """Assign targets to the documents of `pipeline_result`, and compare with `output_state`."""
    sidecars, output, is_full_run = pipeline_result.sidecars, context.output, context.full
    assert sidecars is not None
    documents, implied_directories = directories.select_required_directories(
        directories.relocate_directories(directories.normalize_paths(pipeline_result.documents))
    )
    documents = version_series.propagate_series_outcomes(
        version_series.align_version_paths(documents)
    )
    items = (
        documents.filter(IS_UNDECIDED)
        .drop(*OUTCOME_COLUMNS, "delivered_as")
        .append(implied_directories)
    )
    _warn_large_directories(items.filter(~IS_VERSION, ["path"]), output.layout, context)
    items = assign_targets(
        add_version_suffixes(items, output, output_state), output, output_state, context
    )
    if COPY_FILE in items.schema:
        copy_columns = {FILE: COPY_FILE, "content_hash": COPY_HASH}
        items = items.with_columns(
            **{name: pl.coalesce(copy, name) for name, copy in copy_columns.items()}
        )
    records_only = output.layout.records_only
    if records_only or NO_CONTENT in items.schema:
        when_content_kept = pl.when(
            pl.lit(False) if records_only else _keeps_content(sidecars, context)
        )
        content_columns = (
            when_content_kept.then(name).alias(name) for name in ("size", FILE, "content_hash")
        )
        items = items.with_columns(pl.col("size").alias(SOURCE_SIZE), *content_columns)
    items = _add_metadata_fingerprints(
        items.with_nulls(WRITE_DIRECTIVE_SCHEMA), sidecars, pipeline_result.time_dependent_columns
    ).with_columns(
        pl.when(output.layout.has_sidecar).then("_print"),
        pl.when(IS_DIRECTORY).then(pl.col(MODE) | 0o700).otherwise(MODE).alias(MODE),
    )
    if output.consumed:
        items = _plan_consumed_writes(
            output_state.join_ledger_details(items, prefixed=True), sidecars, context, is_full_run
        )
    else:
        items = _plan_in_place_writes(items, is_full_run)
    items = _preserve_failed_directories(items, documents)
    items = planned_items = items.with_columns(
        pl.col(WRITE_SIDECAR) & output.layout.has_sidecar,
        pl.col(COPY) | pl.col(REPLACEABLE_HASH).is_not_null(),
    )
    if records_only:
        record_path = get_sidecar_path(output.layout.sidecar_suffix)
        planned_items = items.with_columns(
            target=pl.when(IS_DIRECTORY).then("target").otherwise(record_path)
        )
    outcome = pl.when(NEEDS_WRITE).then(pl.lit("pending")).otherwise(pl.lit("unchanged"))
    planned_items = planned_items.with_columns(outcome=outcome).select([ROW, "target", "outcome"])
    return Plan(documents.update_from(planned_items, [ROW]), items, sidecars)


def _keeps_content(sidecars: Sidecars, context: RunContext) -> pl.Expr:
    is_content_dropped = pl.col(NO_CONTENT) & pl.col(PROTECTED).ne_missing(True)
    is_content_dropped &= False if sidecars.has_text is None else sidecars.has_text
    if not context.settings.prune and not context.output.consumed:
        # Content that is already in the output is removed only with --prune.
        is_content_dropped &= pl.col("_was_size").is_null() | ~pl.col("_was_has_content")
    return is_content_dropped.ne_missing(True)


def _preserve_failed_directories(items: Table, documents: Table) -> Table:
    """Keep the existing sidecar of each failed directory that its documents still require."""
    failed_directories = documents.filter(
        IS_DIRECTORY & (pl.col("outcome") == "failed"), ["path", "name"]
    )
    if not failed_directories.height:
        return items
    is_preserved = (
        pl.col("_is_matched") & IS_DIRECTORY & pl.col("_was_has_sidecar").fill_null(False)
    )
    flagged_items = items.with_membership_flag("_is_matched", failed_directories, ["path", "name"])
    return flagged_items.with_columns(
        *(pl.col(column_name) & ~is_preserved for column_name in (COPY, WRITE_SIDECAR, REFRESH))
    ).drop("_is_matched")


def _add_metadata_fingerprints(
    items: Table, sidecars: Sidecars, time_dependent_columns: set[str]
) -> Table:
    """Add `_print`, a hash of `sidecars.inputs` that ignores time-dependent values."""
    seed = zlib.crc32(sidecars.signature.encode())
    stable_inputs = [
        pl.col(name).is_null() if name in time_dependent_columns else name
        for name in sidecars.inputs
    ]
    return items.update(
        lambda f: f.select(stable_inputs).hash_rows(seed).to_frame("_print"), sidecars.inputs
    )


def _is_changed(column: str) -> pl.Expr:
    """Return whether `column` differs from its value in the ledger."""
    return pl.col(column).ne_missing(pl.col(f"_was_{column.lstrip('_')}"))


def _plan_in_place_writes(items: Table, full: bool) -> Table:
    """Set `COPY`, `WRITE_SIDECAR` and `REFRESH` for an output that retains its files."""
    must_rewrite = pl.lit(full) | ~HAS_SAME_TARGET | _is_changed(MODE)
    is_hash_changed = (pl.col("content_hash") != pl.col("_was_content_hash")).fill_null(False)
    is_stale = ~IS_DIRECTORY & (~HAS_SAME_STAT | is_hash_changed | _is_changed("modified"))
    return items.with_columns(
        (must_rewrite | ~pl.col("_was_has_content") | is_stale).alias(COPY),
        (must_rewrite | ~pl.col("_was_has_sidecar") | _is_changed("_print")).alias(WRITE_SIDECAR),
        pl.col(INHERITS_ENTRY).alias(REFRESH),
    )


def _plan_consumed_writes(items: Table, sidecars: Sidecars, context: Context, full: bool) -> Table:
    """Set the write operations for a consumed output, by comparing with the ledger's hashes."""
    has_same_target = pl.col("target") == pl.col("_was_target")
    if not full:
        was_delivered = pl.col("_was_has_content").fill_null(False)
        needs_hash = (
            was_delivered & ~IS_DIRECTORY & pl.col("content_hash").is_null() & ~_is_changed("size")
        )
        hashes = context.read_documents(
            items.filter(needs_hash, READ_COLUMNS), CONTENT_HASH, "compare"
        )
        items = items.update_from(hashes.select([ROW, "content_hash"]), [ROW])
        items = items.update_from(
            _compute_sidecar_hashes(items, was_delivered & _is_changed("_print"), sidecars),
            [ITEM_INDEX],
        )
        has_same_sidecar = ~_is_changed("_print") | ~_is_changed("_sidecar_hash")
        is_unchanged = (
            was_delivered
            & ~_is_changed("content_hash")
            & has_same_sidecar
            & (pl.col("_was_sidecar_hash").is_not_null() | pl.col("_print").is_null())
        )
    items = items.with_columns(_changed=pl.lit(True) if full else ~is_unchanged)
    if version_series.has_series(items):
        # An importer would treat a partial series as the complete one.
        changed_series = items.filter(pl.col("_changed") & version_series.IN_SERIES, [SERIES])
        items = items.with_membership_flag("_is_matched", changed_series, [SERIES])
        items = items.with_columns(pl.col("_changed") | pl.col("_is_matched")).drop("_is_matched")
    # The ancestors of a changed item are written too, since their sidecars have their titles.
    ancestors: set[str] = set()
    for frame in items.filter(pl.col("_changed"), [PARENT]).iter_frames():
        for parent in frame[PARENT].unique():
            while parent and parent[:-1] not in ancestors:
                ancestors.add(parent[:-1])
                parent = parent[: parent.rfind("/", 0, -1) + 1]
    needs_write = pl.col("_changed") | (
        IS_DIRECTORY & pl.col("target").is_in(list(ancestors)) & ~has_same_target.fill_null(False)
    )
    return items.with_columns(
        needs_write.alias(COPY),
        needs_write.alias(WRITE_SIDECAR),
        (~needs_write & (~HAS_SAME_STAT | _is_changed("_print") | pl.col(INHERITS_ENTRY))).alias(
            REFRESH
        ),
        target=pl.when(needs_write).then("target").otherwise("_was_target"),
    )


def _compute_sidecar_hashes(items: Table, condition: pl.Expr, sidecars: Sidecars) -> Table:
    """Return `_sidecar_hash` for the `items` that match `condition`."""

    def hash_sidecars(frame: pl.DataFrame) -> pl.DataFrame:
        digests = [hashlib.sha256(sidecar).hexdigest() for sidecar in sidecars.render(frame)]
        return pl.Series("_sidecar_hash", digests, pl.String).to_frame()

    candidates = items.filter(condition, [ITEM_INDEX, *sidecars.inputs])
    return candidates.update(hash_sidecars, sidecars.inputs).select([ITEM_INDEX, "_sidecar_hash"])


def _warn_large_directories(items: Table, layout: Layout, context: Context) -> None:
    counts = pl.concat(frame.group_by("path").len() for frame in items.iter_frames(["path"]))
    large_directories = counts.group_by("path").sum().filter(pl.col("len") > layout.crowded)
    if large_directories.height:
        path, item_count = large_directories.sort("len", "path", descending=[True, False]).row(0)
        other_count = large_directories.height - 1
        others_text = (
            f" (other directories above the limit: {other_count:,})" if other_count else ""
        )
        context.warn(
            f"the directory {path} contains {item_count:,} items{others_text}; "
            f"the target's performance degrades above about {layout.crowded:,} items per directory"
        )
