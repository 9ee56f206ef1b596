"""Splits the output into batches that can be imported independently.

A document stays in the batch to which it was first assigned. New documents start new batches.
"""

import polars as pl

from reshelve.connector import BATCH_NAME_PREFIX, Layout
from reshelve.runtime.context import Context
from reshelve.schema import IS_DIRECTORY, IS_VERSION, ROW, SERIES, build_full_path, get_parent_path
from reshelve.table import Table

#: The batch's directory or zip archive, with a trailing slash.
BATCH = "_batch_name"
_BATCH_NUMBER, _STATE_KEY = "_batch_number", "batches"


def assign_batches(items: Table, layout: Layout, context: Context) -> Table:
    """Add `BATCH` to `items`, and repeat each directory in every batch that requires it."""
    directories = items.filter(IS_DIRECTORY).with_columns(_full=build_full_path())
    parent_paths = items.filter(~IS_VERSION, ["path"]).select({"_full": "path"})
    empty_directories = directories.anti_join(parent_paths, ["_full"]).select(
        ["id", "path", "name", "_full"]
    )
    units = items.filter(~IS_DIRECTORY & ~IS_VERSION, ["id", "path", "name"]).append(
        empty_directories
    )
    numbered_units = _assign_batch_numbers(units, layout.batch_size, context)

    leaves = numbered_units.with_columns(_full=pl.coalesce("_full", "path"))
    level = pl.concat(
        frame.unique() for frame in leaves.iter_frames(["_full", _BATCH_NUMBER])
    ).unique()
    levels = [level]
    while (level := level.filter(pl.col("_full") != "/")).height:
        level = level.with_columns(_full=get_parent_path(pl.col("_full"))).unique()
        levels.append(level)
    required_directories = pl.concat(levels).unique()
    # A directory's inventory row refers to its copy in the first batch.
    required_directories = required_directories.with_columns(
        _first=pl.col(_BATCH_NUMBER) == pl.col(_BATCH_NUMBER).min().over("_full")
    )
    copies = Table.of(
        (
            directory_frame.join(required_directories, on="_full")
            for directory_frame in directories.iter_frames()
        ),
        items.scratch,
    )
    identity_columns = (
        pl.when("_first").then(name).alias(name) for name in (ROW, SERIES) if name in items.schema
    )
    copies = copies.with_columns(*identity_columns).drop("_first", "_full")

    batched_items = (
        items.filter(~IS_DIRECTORY)
        .join(numbered_units.select(["id", _BATCH_NUMBER]), ["id"])
        .append(copies)
    )
    if SERIES in items.schema:
        latest_versions = batched_items.filter(
            pl.col(SERIES).is_not_null() & ~IS_VERSION, [SERIES, _BATCH_NUMBER]
        )
        batched_items = batched_items.update_from(latest_versions, [SERIES])
    suffix = ".zip/" if layout.zipped else "/"
    name = BATCH_NAME_PREFIX + pl.col(_BATCH_NUMBER).cast(pl.String).str.zfill(5) + suffix
    return batched_items.with_columns(name.alias(BATCH)).drop(_BATCH_NUMBER)


def _assign_batch_numbers(units: Table, batch_size: int, context: Context) -> Table:
    """Add `_BATCH_NUMBER` to `units`. Siblings are assigned consecutively."""
    empty_frame = pl.DataFrame(schema={"id": pl.String, _BATCH_NUMBER: pl.Int64})
    assignments = context.load_state(_STATE_KEY) or Table.of([empty_frame], context.scratch)
    unassigned_units = units.anti_join(assignments, ["id"])
    if unassigned_units.height:
        last_number = (
            pl.concat(
                assignment_frame.max()
                for assignment_frame in assignments.iter_frames([_BATCH_NUMBER])
            )
            .max()
            .item()
            or 0
        )
        counts = pl.concat(
            frame.group_by("path").len() for frame in unassigned_units.iter_frames(["path"])
        )
        offsets = (
            counts.group_by("path")
            .sum()
            .sort(pl.col("path").str.replace_all("/", "\0", literal=True))
            .select("path", _start=pl.col("len").cast(pl.Int64).cum_sum() - pl.col("len"))
        )
        index = pl.col("_start") + pl.int_range(pl.len()).over("path")
        batch_number = (index // batch_size + last_number + 1).alias(_BATCH_NUMBER)
        assignments = assignments.append(
            unassigned_units.join(offsets, ["path"]).across(
                ["path"], lambda partition: partition.sort("name", "id").select("id", batch_number)
            )
        )
        context.save_state(_STATE_KEY, assignments)
    return units.join(assignments, ["id"])
