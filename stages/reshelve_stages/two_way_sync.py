"""The stage for each of two jobs that keep two directories synchronized."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import ClassVar

import polars as pl

from reshelve.errors import ErrorCode, Stopped
from reshelve.options.base import NonEmptyStr
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS
from reshelve.runtime.protocols import LedgerView
from reshelve.runtime.write_directives import BACKUP_TARGET, REPLACEABLE_HASH, STAGING_PATH_PATTERN
from reshelve.schema import (
    PROTECTED,
    build_failure,
    get_message,
)
from reshelve.stage import FINDING, ROW, Action, Context, WholeSetStage
from reshelve.table import Table

_PATH_PARTS_PATTERN = r"(?s)^(.*/)?([^/]+?)(\.[^. /]{1,16})?$"
_MAX_NAME_BYTES = 255


class TwoWaySync(WholeSetStage):
    """Skips what the other job delivered, and lets an edit replace the file that was last
    synced.

    If both sides were edited, the first job wins, and the other version is kept as a conflict copy.
    """

    #: The name of the job that copies the other way.
    other_job: NonEmptyStr
    #: Skip a document that the other job's last run put here.
    check_last_run: bool = True
    #: Skip a document that has the hash with which the other job last copied it.
    compare_hashes: bool = True

    syncs: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.SYNC_SKIPPED

    @property
    def action(self) -> Action:
        return "skip"

    def needs(self, schema: pl.Schema) -> list[str]:
        return [*READ_COLUMNS, "source_path", "content_hash", PROTECTED]

    def decide(self, documents: Table, context: Context) -> Table:
        if (own_ledger := context.get_ledger()) is None:
            return documents.select([ROW])
        other_ledger = self._find_other_ledger(context)
        is_staging_file = pl.col("source_path").str.contains(STAGING_PATH_PATTERN)
        unhashed_documents = documents.filter(pl.col("content_hash").is_null() & ~is_staging_file)
        rows = documents.update_from(
            context.read_documents(unhashed_documents, CONTENT_HASH, "hash"), [ROW]
        )
        for ledger, owner in ((own_ledger, "own"), (other_ledger, "other")):
            column_names = {
                "source_path": "target",
                f"_{owner}": "content_hash",
                f"_{owner}_run": "run_id",
            }
            if ledger is None:
                rows = rows.with_nulls(dict.fromkeys(column_names, pl.String()))
            else:
                entries = ledger.read_entries(list(column_names.values())).select(column_names)
                rows = rows.join(entries, ["source_path"])
        rows = rows.join(_hash_target_files(rows.filter(~is_staging_file), context), [ROW])

        source_hash, target_hash = pl.col("content_hash"), pl.col("_target_hash")
        other_synced_last = (pl.col("_other_run") > pl.col("_own_run").fill_null("")).fill_null(
            False
        )
        synced_hash = pl.when(other_synced_last).then("_other").otherwise("_own")
        is_from_last_run = pl.col("_other_run").eq_missing(
            pl.lit(other_ledger and other_ledger.last_run_id, pl.String)
        )
        is_in_sync = other_synced_last & (source_hash == target_hash) & (source_hash == synced_hash)
        has_conflict = (
            (source_hash != target_hash)
            & source_hash.ne_missing(synced_hash)
            & target_hash.ne_missing(synced_hash)
        )
        has_priority = self._has_priority(own_ledger, other_ledger, context.chain)
        cases = [
            (is_staging_file, "the file is a staging file of the other job"),
            (
                is_in_sync & is_from_last_run & self.check_last_run,
                "the file was delivered by the other job's last run",
            ),
            (is_in_sync & self.compare_hashes, "the hash matches the other job's last copy"),
            (
                (source_hash != target_hash) & (source_hash == synced_hash),
                "the file was modified only at the target",
            ),
            (
                has_conflict & (not has_priority),
                "the file was modified on both sides, and the other job has priority",
            ),
        ]
        conflict_tag = f" (conflict {context.now:%Y-%m-%d %H%M%S %f})"
        finding = pl.coalesce(
            pl.when(condition).then(pl.lit(reason)) for condition, reason in cases
        )
        remote_message = "at the target: " + get_message(pl.col("_fault"))
        remote_failure = build_failure(ErrorCode.TARGET_CONFLICT, remote_message)
        output = rows.with_columns(
            finding.alias(FINDING),
            # Clear the protection: it would prevent the skip, and overwrite the other side's edit.
            (pl.col(PROTECTED) & finding.is_null()).alias(PROTECTED),
            pl.when(source_hash != target_hash).then(target_hash).alias(REPLACEABLE_HASH),
            pl.when(has_conflict & has_priority)
            .then(_build_conflict_path(conflict_tag))
            .alias(BACKUP_TARGET),
            pl.coalesce(ERROR, remote_failure),
            hasConflict=has_conflict.fill_null(False),
        )
        return output.select(
            [
                ROW,
                "content_hash",
                FINDING,
                PROTECTED,
                REPLACEABLE_HASH,
                BACKUP_TARGET,
                ERROR,
                "hasConflict",
            ]
        )

    @property
    def _other_job_names(self) -> tuple[str, str]:
        return self.other_job, PurePath(self.other_job).stem

    def _find_other_ledger(self, context: Context) -> LedgerView | None:
        ledgers = context.find_reverse_ledgers()
        match = next(
            (ledger for ledger in ledgers if ledger.job_name in self._other_job_names), None
        )
        if match is None and ledgers:
            raise Stopped(
                "two_way_sync: the reverse job is named "
                f'"{ledgers[0].job_name}", not "{self.other_job}"; correct other_job',
                ErrorCode.INVALID_INPUT,
            )
        return match

    def _has_priority(
        self, own_ledger: LedgerView, other_ledger: LedgerView | None, chain: Sequence[str]
    ) -> bool:
        """Return whether this job precedes the other in `chain`, or else in the history."""
        if other_name := next((name for name in self._other_job_names if name in chain), None):
            return chain.index(own_ledger.job_name) <= chain.index(other_name)
        if other_ledger is None or (other_run_id := other_ledger.find_first_run_id()) is None:
            return True
        own_run_id = own_ledger.find_first_run_id()
        return own_run_id is not None and own_run_id < other_run_id


def _build_conflict_path(tag: str) -> pl.Expr:
    """Return `source_path` with `tag` before its extension, truncating a stem that is too long."""
    parts = pl.col("source_path").str.extract_groups(_PATH_PARTS_PATTERN).struct
    directory, stem, suffix = parts[0].fill_null(""), parts[1], tag + parts[2].fill_null("")
    is_within_limit = (stem + suffix).str.len_bytes() <= _MAX_NAME_BYTES
    truncated_stem = stem.str.head(32) + "~" + pl.col(ROW).cast(pl.String)
    return directory + pl.when(is_within_limit).then(stem).otherwise(truncated_stem) + suffix


def _hash_target_files(documents: Table, context: Context) -> Table:
    """Return the hash (`_target_hash`) or read error (`_fault`) of each document's target file."""
    # Over SFTP, this job's copy may have the size and mtime of the file that it replaced.
    cache_version = (pl.col("_own_run").hash() // 2).cast(pl.Int64)
    results = context.hash_targets(documents, pl.col("source_path"), cache_version)
    return results.select({ROW: ROW, "_target_hash": "content_hash", "_fault": ERROR})
