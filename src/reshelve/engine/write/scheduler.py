"""Executes the plan: splits the operations into tasks, and commits the files they stage."""

from collections.abc import Iterator

import polars as pl

from reshelve.engine.model.directories import FILE_NAME, PARENT
from reshelve.engine.model.version_series import has_series
from reshelve.engine.plan.batches import BATCH
from reshelve.engine.plan.planner import COPY, WRITE_SIDECAR, Plan
from reshelve.engine.plan.target_names import TARGET_EXISTS
from reshelve.engine.state.run_state import RunContext
from reshelve.engine.write.commit import Committer, CompletedTask
from reshelve.engine.write.group_commit import GroupCommitter, ThrottledCommitter
from reshelve.history.ledger import OLD_CONTENT_HASH, OLD_SIDECAR_HASH
from reshelve.runtime.context import iter_slices_by_key
from reshelve.runtime.write_directives import DELAY_SECONDS
from reshelve.schema import (
    CTIME,
    FILE,
    IS_DIRECTORY,
    IS_METADATA_ONLY,
    IS_SUBFILE,
    MODE,
    MTIME,
    ROOT_CONTAINER_ID,
    SUFFIX,
    UNWRITTEN,
)
from reshelve.table import Table, text_columns
from reshelve.tasks.stage_files import (
    DIRECTORY_ITEM,
    METADATA_ONLY_ITEM,
    StagingResult,
    WriteTask,
    write_staging_files,
)

_TASKS_PER_BATCH = 8
_TASK = "_task"
#: A task's rows, directories and size in bytes.
_TaskMetadata = tuple[pl.DataFrame, list[str], int]
_COPY_SIZE = pl.when(COPY).then("size")
_HAS_DELAY = pl.col(DELAY_SECONDS).fill_null(0) > 0


def write_plan(
    plan: Plan, operations: Table, existing_directories: set[str], context: RunContext
) -> None:
    """Stage the files of `operations` on workers, and commit them periodically on a thread."""
    if not operations.height:
        return
    committer = Committer(plan, existing_directories, context)
    tasks = _iter_tasks(plan, operations, committer.modes, context)
    if operations.count(_HAS_DELAY):
        policy: type[GroupCommitter] = ThrottledCommitter
        results: Iterator[tuple[_TaskMetadata, StagingResult]] = (
            (metadata, write_staging_files(task)) for task, metadata in tasks
        )
    else:
        is_small = (
            operations.compute_sum(context.sizes.get_row_weight())
            <= context.sizes.max_in_process_tasks
        )
        policy = GroupCommitter
        results = context.workers.run(
            write_staging_files,
            lambda: next(tasks, None),
            in_process=is_small,
            needs_process=context.output.alters_content,
        )
    label = "compare" if context.dry_run else "write"
    with committer, policy(committer.commit, context.sizes.commit_seconds) as group_committer:
        try:
            with context.progress.track_step(
                label, operations.height, operations.compute_sum(_COPY_SIZE)
            ) as step:
                for (items, directories, size), staging_result in results:
                    group_committer.add(CompletedTask(items, directories, staging_result))
                    step.advance(items.height, size)
                    context.count_errors(
                        sum(result[4] is not None for result in staging_result.results)
                    )
        except BaseException:
            context.workers.close()
            raise


def _iter_tasks(
    plan: Plan, operations: Table, modes: dict[str, int], context: RunContext
) -> Iterator[tuple[WriteTask, _TaskMetadata]]:
    """Yield each write task for `operations`, with its metadata."""
    output, layout = context.output, context.output.layout
    own_archives = _find_own_archives(context) if layout.zipped else set()
    weight, body = context.sizes.get_row_weight() + _HAS_DELAY, plan.sidecars.body
    for name in set(text_columns.get_text_columns(operations.schema)).intersection(
        plan.sidecars.inputs
    ):
        weight += (
            text_columns.get_text_size(pl.col(name)).fill_null(0)
            * _TASKS_PER_BATCH
            / text_columns.MAX_TEXT_BYTES
        )
    text = pl.col(body.column) if body else pl.lit(None, text_columns.TEXT)
    for batch in _iter_task_batches(operations, weight, layout.zipped):
        items = batch.select(
            pl.col(PARENT).rle_id().over(_TASK),
            FILE_NAME,
            pl.when(pl.col(COPY) & ~IS_DIRECTORY).then(FILE).alias(FILE),
            "size",
            MTIME,
            CTIME,
            "content_hash",
            MODE,
            pl.col("modified").to_physical(),
            pl.when(WRITE_SIDECAR).then(plan.sidecars.render(batch)).alias("_sidecar"),
            TARGET_EXISTS,
            OLD_CONTENT_HASH,
            OLD_SIDECAR_HASH,
            SUFFIX,
            pl.when(IS_DIRECTORY)
            .then(DIRECTORY_ITEM)
            .when(IS_METADATA_ONLY)
            .then(METADATA_ONLY_ITEM)
            .alias("_no_content_kind"),
            text.alias("_body"),
        )
        columns = [column.to_list() for column in items]
        tasks = batch.group_by(_TASK, maintain_order=True).agg(
            pl.len(), pl.col(PARENT).rle().struct.field("value"), _COPY_SIZE.sum()
        )
        start = 0
        for _, row_count, directories, size in tasks.rows():
            archive = context.target_prefix + batch[BATCH][start] if layout.zipped else None
            task = WriteTask(
                output.copies(context),
                output.storage(),
                output.location(),
                context.staging_directory,
                layout.sidecar_suffix,
                directories,
                [modes.get(directory, 0o700) for directory in directories],
                [column[start : start + row_count] for column in columns],
                # The date and mode of a zip member cannot be updated in place.
                rewrite=context.full or layout.zipped,
                dry_run=context.dry_run,
                archive=archive,
                owns_archive=archive in own_archives,
                escape=body.escape if body else None,
            )
            yield task, (batch.slice(start, row_count), directories, size)
            start += row_count


def _find_own_archives(context: RunContext) -> set[str | None]:
    """Return the zip archives that this job has written, as prefixes of their members' targets."""
    entries = context.ledger.load_entries(context.scratch, ["target", "_adopted"])
    prefix = pl.col("target").filter(~pl.col("_adopted")).str.extract(r"^.*?\.zip/", 0).unique()
    return {name for frame in entries.iter_frames() for name in frame.select(prefix).to_series()}


def _iter_task_batches(operations: Table, weight: pl.Expr, zipped: bool) -> Iterator[pl.DataFrame]:
    """Yield the rows of `_TASKS_PER_BATCH` tasks at a time, to amortize Polars call overhead."""
    # Tasks end at directory boundaries if possible, so a new directory is published atomically.
    offset = weight.cum_sum() - weight
    directory_offset = offset.first().over(pl.col(PARENT).rle_id())
    task_index = (directory_offset + (offset - directory_offset).floor()).floor()
    frames = operations.iter_frames()
    # One task writes a whole zip archive or version series, so that each is all-or-nothing.
    if zipped:
        frames, task_index = (
            (partition for (partition,) in operations.iter_partitions([BATCH])),
            pl.col(BATCH).rle_id(),
        )
    elif has_series(operations):
        frames = (partition for (partition,) in operations.iter_partitions([PARENT]))
        is_series_start = pl.struct(PARENT, FILE_NAME).is_first_distinct()
        task_index = pl.when(is_series_start).then(task_index).forward_fill()
    for frame in frames:
        # Sort sub-files by container before target, so that each container is unpacked once.
        sorts_by_container = UNWRITTEN in operations.schema and not zipped
        container_keys = [pl.when(IS_SUBFILE).then(ROOT_CONTAINER_ID)] if sorts_by_container else []
        sorted_frame = frame.sort(*container_keys, PARENT, FILE_NAME).with_columns(
            task_index.alias(_TASK)
        )
        yield from iter_slices_by_key(sorted_frame, pl.col(_TASK) // _TASKS_PER_BATCH)
