"""Applies a single stage to a Polars frame, for notebooks."""

import tempfile
import warnings

import polars as pl

from reshelve.engine.transform.pipeline import StagePipeline, add_missing_columns
from reshelve.errors import Refused
from reshelve.runtime.context import Context
from reshelve.schema import FILE, IS_DIRECTORY, PROTECTED, PUBLIC, TIME
from reshelve.stage import Stage
from reshelve.table import Table


def apply_stage_to_frame(frame: pl.DataFrame, stage: Stage) -> pl.DataFrame:
    """Return `frame` with the columns and outcomes that `stage` sets."""
    if not {"id", "name", "size", "modified"} & set(frame.columns):
        raise Refused("the frame has no id, name, size or modified column; use reshelve.scan")
    with tempfile.TemporaryDirectory(prefix="reshelve-") as directory:
        return _apply_in_context(
            frame,
            stage,
            Context(text_directory=directory, spill_directory=directory, texts_inline=True),
        )


def _apply_in_context(frame: pl.DataFrame, stage: Stage, context: Context) -> pl.DataFrame:
    columns_to_cast = (
        name
        for name, dtype in frame.schema.items()
        if name in PUBLIC and dtype.is_temporal() and dtype != TIME
    )
    frame = frame.with_columns(pl.col(name).cast(TIME) for name in columns_to_cast)
    table = add_missing_columns(Table.of([frame], context.scratch))
    is_protected = pl.col("isProtected") if "isProtected" in frame.columns else pl.col(PROTECTED)
    table = table.with_columns(
        pl.col("id").alias(FILE),
        is_protected.alias(PROTECTED),
        kind=pl.when(IS_DIRECTORY.is_null()).then(pl.lit("file")).otherwise("kind"),
    )
    try:
        result = StagePipeline([stage], [], None, context).apply(table).documents.collect()
    finally:
        context.workers.close()
    for warning in context.warnings:
        warnings.warn(warning, stacklevel=5)

    def is_visible(column: pl.Series) -> bool:
        if column.name in PUBLIC and column.name != "kind":
            return column.null_count() < column.len()
        return column.name != "kind" and not column.name.startswith("_")

    added_columns = [
        column.name for column in result if column.name not in frame and is_visible(column)
    ]
    return result.select(*frame.columns, *added_columns)
