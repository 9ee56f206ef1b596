"""Commits staged files in an order that is safe against a kill or power loss at any point.

1. The staged bytes are flushed to disk.
2. The ledger prepares their entries.
3. The files are renamed to their targets, and the renames are flushed.
4. The ledger commits the entries.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import polars as pl

from reshelve.engine.plan.batches import BATCH
from reshelve.engine.plan.planner import COPY, HAS_SAME_TARGET, Plan
from reshelve.engine.plan.target_names import TARGET_EXISTS
from reshelve.engine.state.run_state import RunContext
from reshelve.errors import DocumentError, Failure, Stopped
from reshelve.history.atomic_files import build_stored_field_names
from reshelve.history.ledger import (
    ENTRY_SCHEMA,
    OLD_CONTENT_HASH,
    OLD_SIDECAR_HASH,
    reconcile_entries,
)
from reshelve.runtime.context import log_failures
from reshelve.runtime.write_directives import BACKUP_TARGET
from reshelve.schema import (
    IS_DIRECTORY,
    IS_METADATA_ONLY,
    MODE,
    ROW,
    build_failure_series,
    get_code,
    get_message,
    get_sidecar_path,
)
from reshelve.tasks.commit_files import Publisher, StagedDirectory, to_write_failure
from reshelve.tasks.stage_files import StagingResult

logger = logging.getLogger(__name__)

_RESULT_SCHEMA = {
    "_new_content": pl.String,
    "_new_sidecar": pl.String,
    "_copied": pl.Boolean,
    "_described": pl.Boolean,
}
_IS_FAILED = pl.col("_error").is_not_null()
_IS_WRITTEN = (
    pl.col("_copied")
    | pl.col("_described")
    | (IS_DIRECTORY & ~pl.col("_was_has_content").fill_null(pl.col(TARGET_EXISTS)))
)


class CompletedTask(NamedTuple):
    items: pl.DataFrame
    directories: Sequence[str]
    staged: StagingResult


class Committer:
    def __init__(self, plan: Plan, existing_directories: set[str], context: RunContext) -> None:
        self._context = context
        self._storage, self._root = context.output.storage(), context.output.location()
        directories = plan.items.filter(IS_DIRECTORY, ["target", MODE]).collect()
        # The root directory is accessible to other users only if a descendant is.
        root_mode = 0o755 if plan.items.count(pl.col(MODE) & 0o77 != 0) else 0o700
        if root_mode == 0o700 and not context.state.head and plan.items.height:
            context.warn("the source is private, so only this user can read the copies")
        self.modes = {"": root_mode, context.target_prefix: root_mode} | dict(
            zip(directories["target"] + "/", directories[MODE], strict=True)
        )
        if BATCH in plan.items.schema:
            batches = {
                name
                for item_frame in plan.items.iter_frames([BATCH])
                for name in item_frame[BATCH].unique()
            }
            self.modes |= {context.target_prefix + name: root_mode for name in batches}
        self._publisher = Publisher(self._storage, self._root, self.modes, existing_directories)

    def __enter__(self) -> Committer:
        if not self._context.dry_run:
            self._create_directories(self._root, self.modes[""])
            self._storage.make_folder(self._context.staging_directory, 0o700)
        return self

    def _create_directories(self, directory: str, mode: int) -> None:
        if self._storage.stamp(directory) is None:
            self._create_directories(directory[: directory.rfind("/", 0, -1) + 1], 0o755)
            self._storage.make_folder(directory, mode)

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        if not self._context.dry_run:
            with suppress(*([] if exception_type is None else [OSError, Stopped])):
                self._storage.discard(self._context.staging_directory)

    def commit(self, tasks: list[CompletedTask]) -> None:
        """Publish the staged files of `tasks`, and report their outcomes."""
        tasks.sort(key=lambda task: task.directories[0])
        results = [result for task in tasks for result in task.staged.results]
        *columns, failures = zip(*results, strict=True)
        items = pl.concat(task.items for task in tasks).hstack(
            pl.DataFrame(
                dict(zip(_RESULT_SCHEMA, columns, strict=True)), _RESULT_SCHEMA
            ).with_columns(build_failure_series("_error", failures))
        )
        if not self._context.dry_run:
            items = self._commit_items(items, tasks)
        logger.debug("committed %d items", items.height)
        log_failures("write", items["_error"])
        self._report_outcomes(items)

    def _commit_items(self, items: pl.DataFrame, tasks: list[CompletedTask]) -> pl.DataFrame:
        """Run the four commit steps, and return `items` with any publish failure in `_error`."""
        ledger, suffix = self._context.ledger, self._context.output.layout.sidecar_suffix
        staged_items = items.filter(~_IS_FAILED)
        entries = self._build_ledger_entries(staged_items)
        self._storage.flush(self._root)
        ledger.prepare_entries(entries)
        failures = self._publish_files(tasks, staged_items)
        self._storage.flush(self._root)
        if not failures:
            ledger.commit_entries()
            return items
        indices = {target: index for index, target in enumerate(failures)}
        index = pl.coalesce(
            name.replace_strict(indices, default=None, return_dtype=pl.UInt32)
            for name in (pl.col("target"), get_sidecar_path(suffix))
        )
        failure = pl.lit(build_failure_series("failure", list(failures.values()))).gather(index)
        is_failed = index.is_not_null()
        reconciled_entries = reconcile_entries(
            entries.filter(is_failed), self._storage, self._root, suffix
        )
        ledger.commit_entries(pl.concat([entries.filter(~is_failed), reconciled_entries]))
        return items.with_columns(pl.coalesce("_error", failure))

    def _build_ledger_entries(self, items: pl.DataFrame) -> pl.DataFrame:
        is_adopted = pl.when("_copied").then(False).when(HAS_SAME_TARGET).then("_was_adopted")
        entries = items.with_columns(
            content_hash=pl.when(COPY).then("_new_content").otherwise("_was_content_hash"),
            _sidecar_hash=pl.coalesce("_new_sidecar", "_was_sidecar_hash"),
            run_id=pl.when(HAS_SAME_TARGET & ~_IS_WRITTEN)
            .then("_was_run_id")
            .otherwise(pl.lit(self._context.run_id)),
            _adopted=is_adopted.otherwise(
                ~(IS_DIRECTORY | IS_METADATA_ONLY) | (~pl.col("_described") & pl.col(TARGET_EXISTS))
            ),
            _present=True,
        )
        fields = {
            stored_name: pl.col(column)
            for stored_name, column in build_stored_field_names(items.schema).items()
        }
        return entries.select(*ENTRY_SCHEMA, OLD_CONTENT_HASH, OLD_SIDECAR_HASH, **fields)

    def _publish_files(self, tasks: list[CompletedTask], items: pl.DataFrame) -> dict[str, Failure]:
        """Rename the staged files of `tasks` to their targets; return the failures by target."""
        failures: dict[str, Failure] = {}
        is_zipped = self._context.output.layout.zipped
        self._back_up_conflicts(tasks, items.filter(pl.col(BACKUP_TARGET).is_not_null(), "_copied"))
        chunks = [
            StagedDirectory(f"{task.staged.location}{index}/", directory, task.staged.replaces)
            for task in (() if is_zipped else tasks)
            for index, directory in enumerate(task.directories)
        ]
        failures |= self._publisher.publish(chunks)
        for task in tasks:
            staging_result = task.staged
            if staging_result.archive is not None:
                if failure := self._publisher.publish_archive(
                    *staging_result.archive, staging_result.replaces
                ):
                    failures |= dict.fromkeys(task.items["target"], failure)
            elif not is_zipped:
                for target in staging_result.removes:
                    if self._storage.stamp(target) == staging_result.replaces[target]:
                        self._storage.remove(target)
        directories = items.filter(IS_DIRECTORY & (not is_zipped), pl.col(COPY)).select(
            "target", own=HAS_SAME_TARGET & pl.col(TARGET_EXISTS)
        )
        for target, is_owned in directories.iter_rows():
            try:
                self._publisher.make_directory(target + "/")
                if is_owned:
                    self._storage.restamp(self._root + target, self.modes[target + "/"])
            except (OSError, DocumentError) as error:
                failures[target] = to_write_failure(error)
        self._context.count_errors(len(failures), check=False)
        return failures

    def _back_up_conflicts(self, tasks: list[CompletedTask], items: pl.DataFrame) -> None:
        """Rename the losing file of each conflict to its `BACKUP_TARGET`; never overwrite it."""
        for target, backup_target in items["target", BACKUP_TARGET].iter_rows():
            for task in tasks:
                task.staged.replaces.pop(self._root + target, None)
            try:
                self._storage.publish(self._root + target, self._root + backup_target)
                self._context.warn(
                    f"sync conflict: the output's version was renamed to {backup_target}"
                )
            except (OSError, DocumentError) as error:
                self._context.warn(
                    f"sync conflict: cannot create the backup {backup_target}: "
                    f"{to_write_failure(error).message}"
                )

    def _report_outcomes(self, items: pl.DataFrame) -> None:
        context = self._context
        implied_failures = items.filter(_IS_FAILED, pl.col(ROW).is_null()).select(
            "target", get_message(pl.col("_error"))
        )
        for target, error in implied_failures.head(5).rows():
            context.warn(f"the directory {target}: {error}")
        success_outcome = "planned" if context.dry_run else "written"
        outcome = (
            pl.when(_IS_FAILED)
            .then(pl.lit("failed"))
            .when(_IS_WRITTEN)
            .then(pl.lit(success_outcome))
        )
        context.report_outcomes(
            items.filter(pl.col(ROW).is_not_null()).select(
                ROW,
                "id",
                outcome=outcome.otherwise(pl.lit("unchanged")),
                stage=pl.when(_IS_FAILED).then(pl.lit("write")),
                reason=get_message(pl.col("_error")),
                reason_code=get_code(pl.col("_error")),
                # A row stores the hash of the source content; the ledger stores that of the copy.
                content_hash=pl.when(not context.output.alters_content).then("_new_content"),
            )
        )
