"""Computes the changes at the source since the last run, and between the plan and the output."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from reshelve.engine.plan.planner import HAS_SAME_TARGET, Plan
from reshelve.engine.state.inventory import Inventory
from reshelve.engine.state.output_state import TARGET_WITHOUT_RUN_PREFIX, OutputState
from reshelve.engine.state.run_state import RunContext
from reshelve.engine.transform.apply_stage import get_stage_labels
from reshelve.history import atomic_files, snapshots
from reshelve.history.run_records import RunRecord
from reshelve.history.snapshots import IDENTITY_HASH
from reshelve.schema import (
    CHANGE,
    COMPARISON_COLUMNS,
    CTIME,
    INODE,
    IS_DIRECTORY,
    IS_SUBFILE,
    METADATA,
    MTIME,
    PARTLY_LISTED,
    ROOT_CONTAINER_ID,
)
from reshelve.table import Table

_FILE_NAME = pl.col("source_path").str.split("/").list.last().alias("_name")
_MOVE_DETECTION_KEYS = (("size", MTIME, INODE), ("size", MTIME, "_name"), ("size", "content_hash"))
_IS_CRAWLED = ~IS_DIRECTORY & ~IS_SUBFILE
_OUTCOME = ("outcome", "stage", "reason", "target")


@dataclass
class Delta:
    """The difference between two inventories, excluding directories."""

    #: Items of the last run that are now absent, with the cause in `change`.
    absent: Table
    #: Items that are new or whose stat values differ, with the previous values in `*_before`.
    added_or_changed: Table
    #: The number of items in the last run.
    previous_count: int
    #: The moves that the last run recorded.
    previous_moves: Table

    @classmethod
    def from_inventories(
        cls, context: RunContext, previous_run: RunRecord | None, inventory: Inventory
    ) -> Delta:
        """Compare `inventory` with that of `previous_run`."""
        store, scratch = context.store, context.scratch
        empty_table = Table.of([CHANGE.to_frame()], scratch).select(COMPARISON_COLUMNS)
        old_rows = new_rows = empty_table
        previous_moves = empty_table.with_nulls(CHANGE)
        previous_count = (
            previous_run.found["files"] + previous_run.found["other"] if previous_run else 0
        )
        if previous_run is None and context.state.unfinished:
            # No run has finished, so the ledger's entries serve as the previous inventory.
            has_stat = _IS_CRAWLED & pl.col(MTIME).is_not_null()
            delivered_entries = snapshots.add_identity_hash(
                context.ledger.load_entries(scratch, COMPARISON_COLUMNS).filter(has_stat)
            )
            old_rows = delivered_entries.anti_join(inventory.documents, [IDENTITY_HASH]).select(
                COMPARISON_COLUMNS
            )
            new_rows = inventory.documents.select([*COMPARISON_COLUMNS, IDENTITY_HASH]).anti_join(
                delivered_entries, [IDENTITY_HASH]
            )
            previous_count = delivered_entries.height
            if context.output.layout.records_only:
                # A record's entry has no size, so only the id can be compared.
                old_rows = delivered_entries.anti_join(inventory.documents, ["id"]).select(
                    COMPARISON_COLUMNS
                )
                new_rows = inventory.documents.select(COMPARISON_COLUMNS).anti_join(
                    delivered_entries, ["id"]
                )
        elif previous_run is not None:
            previous_keys = Table.of(
                snapshots.iter_stored_frames(store, previous_run, [IDENTITY_HASH]), scratch
            )
            new_rows = inventory.documents.select([*COMPARISON_COLUMNS, IDENTITY_HASH]).anti_join(
                previous_keys, [IDENTITY_HASH]
            )
            missing_keys = previous_keys.anti_join(inventory.documents, [IDENTITY_HASH])
            if missing_keys.height:
                previous_rows = Table.of(
                    snapshots.iter_stored_frames(
                        store, previous_run, [*COMPARISON_COLUMNS, IDENTITY_HASH]
                    ),
                    scratch,
                )
                old_rows = previous_rows.with_membership_flag(
                    "_is_matched", missing_keys, [IDENTITY_HASH]
                ).filter(pl.col("_is_matched"), COMPARISON_COLUMNS)
            # Items that the last run could not list keep their values from the run before it.
            for frame in atomic_files.read_frames(
                atomic_files.list_parts(store.get_run_directory(previous_run.run_id), "changes")
            ):
                old_rows = old_rows.append(
                    frame.filter(pl.col("change") == "unknown").select(COMPARISON_COLUMNS)
                )
                previous_moves = previous_moves.append(frame.filter(pl.col("change") == "moved"))
        old_rows, new_rows = (
            old_rows.filter(_IS_CRAWLED),
            new_rows.filter(~IS_DIRECTORY, COMPARISON_COLUMNS),
        )
        previous_rows = old_rows.select(
            {"id": "id", **{f"{name}_before": name for name in COMPARISON_COLUMNS[1:]}}
        )
        absent_rows = inventory.classify_absent(old_rows.anti_join(new_rows, ["id"]))
        return cls(
            absent_rows,
            new_rows.join(previous_rows, ["id"]),
            previous_count,
            previous_moves.select(["id", "change", "moved_to"]),
        )

    def count_vanished(self, condition: pl.Expr) -> int:
        """Return the number of removed items that match `condition` and were not moved."""
        removed_rows = self.absent.filter((pl.col("change") == "removed") & condition)
        return (
            removed_rows.height
            - _detect_moves(removed_rows, self._filter_added(self.added_or_changed)).height
        )

    @staticmethod
    def _filter_added(items: Table) -> Table:
        return items.filter(pl.col("kind_before").is_null())

    def build_changes(self, documents: Table, orphaned_outputs: Table | None) -> Table:
        """Return a row for each source change and for each of `orphaned_outputs`."""
        added_or_changed = self.added_or_changed
        if added_or_changed.height:
            added_or_changed = added_or_changed.join(
                documents.select(["id", "content_hash", "outcome"]), ["id"]
            )

        added_rows = self._filter_added(added_or_changed)
        moves = _detect_moves(self.absent.filter(pl.col("change") == "removed"), added_rows)
        if added_rows.height:
            # Exclude items that are back in scope and whose delivery is still current.
            added_rows = added_rows.filter(pl.col("outcome") != "unchanged")
        absent_rows = self.absent.join(moves.drop("_new_id"), ["id"]).with_columns(
            change=pl.when(pl.col("moved_to").is_null()).then("change").otherwise(pl.lit("moved"))
        )
        changes = (
            Table.of([CHANGE.to_frame()], documents.scratch)
            .append(absent_rows)
            .append(
                added_rows.anti_join(moves.select({"id": "_new_id"}), ["id"]).with_columns(
                    change=pl.lit("added")
                )
            )
            .append(added_or_changed.filter(_is_changed()).with_columns(change=pl.lit("changed")))
            .select(CHANGE)
        )
        if orphaned_outputs is None or not orphaned_outputs.height:
            return changes
        causes = absent_rows.select(["id", "change", "moved_to"])
        removed_ids = orphaned_outputs.filter(pl.col("change") == "removed", ["id"])
        earlier_moves = self.previous_moves.with_membership_flag(
            "_is_matched", removed_ids, ["id"]
        ).filter(pl.col("_is_matched"), causes.schema)
        orphaned_outputs = orphaned_outputs.update_from(earlier_moves.append(causes), ["id"])
        covered_ids = orphaned_outputs.with_membership_flag("_has_cause", causes, ["id"]).filter(
            pl.col("_has_cause"), ["id"]
        )
        return changes.anti_join(covered_ids, ["id"]).append(orphaned_outputs)


def _is_changed() -> pl.Expr:
    def is_different(name: str) -> pl.Expr:
        return pl.col(name).ne_missing(pl.col(f"{name}_before"))

    # Hashes take precedence if both are known: a change of owner or mode is not an edit.
    is_edited = pl.coalesce(
        pl.col("content_hash") != pl.col("content_hash_before"),
        is_different(CTIME) | is_different(INODE),
    )
    return pl.col("kind_before").is_not_null() & (
        is_different("size") | is_different(MTIME) | is_different(METADATA) | is_edited
    )


def _detect_moves(removed: Table, added: Table) -> Table:
    """Return the pairs of a `removed` and an `added` item that are the same file."""
    moves = removed.filter(pl.lit(False), ["id"]).with_columns(
        _new_id=pl.col("id"), moved_to=pl.col("id")
    )
    for keys in _MOVE_DETECTION_KEYS:
        if not removed.height or not added.height:
            break
        old_rows, new_rows = removed.with_columns(_FILE_NAME), added.with_columns(_FILE_NAME)
        pairs = old_rows.across(
            keys,
            lambda old_frame, new_frame, keys=keys: _pair_by_key(old_frame, new_frame, keys),
            new_rows,
        )
        moves = moves.append(pairs)
        removed = removed.anti_join(pairs, ["id"])
        added = added.anti_join(pairs.select({"id": "_new_id"}), ["id"])
    return moves


def _pair_by_key(old: pl.DataFrame, new: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Match the rows of `old` and `new` one-to-one by `keys`, in `id` order."""
    occurrence_index = pl.int_range(pl.len()).over(keys).alias("_occurrence_index")
    new_rows = new.sort("id").select(*keys, occurrence_index, _new_id="id", moved_to="source_path")
    pairs = (
        old.sort("id")
        .select(*keys, occurrence_index, "id")
        .join(new_rows, on=[*keys, "_occurrence_index"])
    )
    return pairs.select("id", "_new_id", "moved_to")


def find_orphaned_outputs(
    plan: Plan, documents: Table, output_state: OutputState, inventory: Inventory, consumed: bool
) -> Table:
    """Return the ledger entries in the output but not in `plan`, with the cause in `change`."""
    planned_entries = plan.items.filter(HAS_SAME_TARGET, ["_was_entry"]).select(
        {"_entry": "_was_entry"}
    )
    entries = output_state.entries.anti_join(planned_entries, ["_entry"])
    entries = entries.filter(pl.col("_has_content") | (pl.col("_has_sidecar") & (not consumed)))
    if entries.height:
        entries = entries.anti_join(plan.items, ["target"])
    if consumed and entries.height:
        # Earlier deliveries of items that are still planned at the same path are superseded.
        entries = entries.filter(~IS_DIRECTORY).with_columns(_target_key=TARGET_WITHOUT_RUN_PREFIX)
        entries = entries.anti_join(
            plan.items.with_columns(_target_key=TARGET_WITHOUT_RUN_PREFIX), ["_target_key"]
        )
        entries = entries.across(
            ["id"], lambda part: part.unique("id", keep="last", maintain_order=True)
        )
    current_outcomes = documents.select({"id": "id", **{f"_now_{name}": name for name in _OUTCOME}})
    entries = inventory.classify_absent(output_state.join_ledger_details(entries, prefixed=False))
    if not entries.height:
        return entries
    if entries.count(IS_SUBFILE):
        # An unreadable container may still contain its sub-files.
        is_unreadable = (pl.col("outcome") == "failed") | pl.col(PARTLY_LISTED)
        failed_documents = documents.with_nulls({PARTLY_LISTED: pl.Boolean()}).filter(
            is_unreadable, ["id"]
        )
        failed_documents = failed_documents.select({"_root_container_id": "id"})
        entries = entries.with_columns(
            _root_container_id=pl.when(IS_SUBFILE).then(ROOT_CONTAINER_ID)
        ).anti_join(failed_documents, ["_root_container_id"])
    outcome = pl.col("_now_outcome")
    # If redaction now fails, the earlier copy may contain sensitive content too.
    is_redaction_failure = (outcome == "failed") & (pl.col("_now_stage") == "redact")
    when_blocked = pl.when(is_redaction_failure).then(pl.lit("held_back"))
    when_skipped = when_blocked.when(outcome == "skipped").then(pl.lit("now_skipped"))
    change = when_skipped.when(outcome.is_not_null() | pl.col("id").is_null()).then(
        pl.lit("retargeted")
    )
    return (
        entries.join(current_outcomes, ["id"])
        # A failed document keeps its last successful delivery.
        .filter(outcome.ne_missing("failed") | is_redaction_failure)
        .with_columns(
            change=change.otherwise("change"),
            left_in_output=pl.col("target"),
            detail=pl.coalesce(
                pl.col("_now_stage") + ": " + pl.col("_now_reason"),
                "now at " + pl.col("_now_target"),
            ),
        )
    )


def warn_unsafe_copies(changes: Table, context: RunContext) -> None:
    """Warn if unpruned copies may contain content that a stage now blocks or redacts."""
    stages = context.job.stages
    blocking_labels = [
        label
        for stage, label in zip(stages, get_stage_labels(stages), strict=True)
        if stage.is_blocking_filter
    ]
    changes = changes.with_nulls({"_now_stage": pl.String()})
    is_unsafe = pl.col("_now_stage").is_in(blocking_labels) | context.output.alters_content
    is_in_output = (
        pl.col("left_in_output").is_not_null() & pl.col("pruned").ne_missing(True) & ~IS_DIRECTORY
    )
    if unsafe_count := changes.count(is_in_output & is_unsafe):
        context.warn(
            "earlier copies that may contain now blocked content, and are still in the output: "
            f"{unsafe_count:,}; `reshelve query changes` lists them, and --prune deletes them"
        )
