"""Deletes from the output the files that this job wrote and no longer plans."""

from collections.abc import Callable
from functools import partial

import polars as pl

from reshelve.engine.state.run_state import RunContext
from reshelve.engine.write.prune_guards import add_retention_reasons
from reshelve.errors import DocumentError, format_error
from reshelve.schema import IS_DIRECTORY, IS_METADATA_ONLY, get_sidecar_path
from reshelve.storage import Storage
from reshelve.storage.retry import call_with_retry, map_with_threads
from reshelve.table import Table
from reshelve.tasks.read_content import compute_sha256

_ENTRY_COLUMNS = (
    "left_in_output",
    "_sidecar",
    "kind",
    "content_hash",
    "_sidecar_hash",
    "_has_content",
    "_has_sidecar",
)
_Entry = tuple[str, str, str, str | None, str | None, bool, bool]


def prune_output(
    changes: Table, documents: Table, context: RunContext, record_changes: Callable[[Table], None]
) -> Table:
    """Delete orphaned outputs; return `changes` with `pruned`, and `detail` for kept files."""
    is_exempt = pl.col("change").is_in(["unknown", "out_of_scope"])
    is_prunable = pl.col("left_in_output").is_not_null() & ~is_exempt
    if not changes.count(is_prunable):
        return changes
    candidates = add_retention_reasons(changes.filter(is_prunable), documents, context)
    storage = context.output.storage()
    to_delete = candidates.with_columns(
        _sidecar=get_sidecar_path(context.output.layout.sidecar_suffix, pl.col("left_in_output")),
        _has_content=pl.col("_has_content") & ~IS_METADATA_ONLY,
    ).filter(pl.col("_keep_reason").is_null(), _ENTRY_COLUMNS)
    delete_entry = partial(_delete_entry, storage, context)
    results = [
        candidates.filter(
            pl.col("_keep_reason").is_not_null(), ["left_in_output", "_keep_reason"]
        ).collect()
    ]
    if not context.dry_run:
        # Record the intent first, so that a killed run leaves no unrecorded deletion.
        intent_records = to_delete.select(["left_in_output"]).with_columns(
            detail=pl.lit("about to be pruned")
        )
        record_changes(changes.update_from(intent_records, ["left_in_output"]))
    with context.progress.track_step("prune", to_delete.height) as step:
        batches = (
            batch
            for entry_frame in to_delete.filter(~IS_DIRECTORY).iter_frames()
            for batch in entry_frame.iter_slices(5000)
        )
        for batch in batches:
            results.append(_build_results(batch, map_with_threads(delete_entry, batch.rows())))
            step.advance(batch.height)
        # Sequentially and deepest first, so that each directory is empty when it is deleted.
        directories = (
            to_delete.filter(IS_DIRECTORY).collect().sort("left_in_output", descending=True)
        )
        results.append(
            _build_results(directories, [delete_entry(entry) for entry in directories.rows()])
        )
        step.advance(directories.height)
    outcomes = pl.concat(results).select(
        "left_in_output", detail="_keep_reason", pruned=pl.col("_keep_reason").is_null()
    )
    if (kept_entries := outcomes.filter(~pl.col("pruned")).sort("left_in_output")).height:
        path, reason = kept_entries["left_in_output", "detail"].row(0)
        context.warn(f"not pruned: {kept_entries.height:,}, such as {path}: {reason}")
    if context.dry_run:
        outcomes = outcomes.with_columns(
            pl.col("detail").fill_null("would be pruned"), pruned=False
        )
    else:
        storage.flush(context.output.location())
        deleted_entries = outcomes.filter("pruned").select(
            target="left_in_output", _present=pl.lit(None, pl.Boolean)
        )
        context.ledger.update_presence(Table.of([deleted_entries], context.scratch))
    return changes.update_from(outcomes, ["left_in_output"])


def _build_results(entries: pl.DataFrame, reasons: list[str | None]) -> pl.DataFrame:
    return entries.select("left_in_output", _keep_reason=pl.Series(reasons, dtype=pl.String))


def _delete_entry(storage: Storage, context: RunContext, entry: _Entry) -> str | None:
    """Delete the files of `entry`. Return None, or the reason that they were kept."""
    target, sidecar, kind, content_hash, sidecar_hash, has_content, has_sidecar = entry
    root = context.output.location()
    suffix = "/" if kind == "folder" else ""
    to_delete = {root + target + suffix: content_hash} if has_content else {}
    if has_sidecar:
        to_delete[root + sidecar] = sidecar_hash
    try:
        for path, expected_hash in to_delete.items():
            if (
                not path.endswith("/")
                and call_with_retry(compute_sha256, storage, path) != expected_hash
            ):
                return "kept, because the file was modified after this job wrote it"
        if not context.dry_run:
            for path in to_delete:
                call_with_retry(storage.remove, path)
    except (OSError, DocumentError) as error:
        return f"kept: {format_error(error)}"
    return None
