"""Serializes documents to JSON for a script, and converts its text replies to columns."""

import io
from functools import partial
from typing import Any

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.expressions import conversion
from reshelve.runtime.context import ERROR
from reshelve.schema import (
    PUBLIC,
    TIME,
    build_failure,
)
from reshelve.stage import FINDING, ROW, Context, Scope
from reshelve.table import Table, fields, text_columns
from reshelve_stages.scripts.document_api import ERROR_KEY, FIXED_COLUMNS, SKIP_KEY, Program

STRING_LIST = pl.List(pl.String)
#: The schema of script replies. Each value of a list has its own row; null removes a value.
REPLY_SCHEMA = pl.Schema({ROW: pl.UInt32(), "key": pl.String(), "value": pl.String()})


def is_serializable(dtype: pl.DataType) -> bool:
    """Return whether a column of `dtype` can be passed to a script."""
    item_dtype = dtype.inner if isinstance(dtype, pl.List) else dtype
    return item_dtype not in (pl.Binary, pl.Object, pl.Duration, pl.Array, pl.List)


def to_string_list(column: str, dtype: pl.DataType) -> pl.Expr:
    text = fields.cast_to_text(pl.col(column), dtype)
    return pl.when(text.is_not_null()).then(pl.concat_list(text)).alias(column)


def serialize_batch(
    batch: pl.DataFrame, program: Program, columns: dict[str, str]
) -> tuple[bytes, dict[str, list[str | tuple[str, int]]]]:
    """Return `batch` as NDJSON, and its text values by field key."""
    expressions = {
        name: pl.col(name).dt.epoch("ms") if PUBLIC[name] == TIME else pl.col(name)
        for name in FIXED_COLUMNS
    }
    texts: dict[str, list[Any]] = {}
    for field in program.fields:
        value, dtype = pl.col(column := columns[field.key]), batch.schema[column]
        if field.holds == "text":
            expressions[field.key] = pl.when(value.is_not_null()).then(True)
            text = batch[column]
            texts[field.key] = (
                text.struct.unnest().rows() if dtype == text_columns.TEXT else text.to_list()
            )
        elif batch[column].count():
            text_value = fields.cast_to_text(value, dtype)
            expressions[field.key] = (
                text_value.list.drop_nulls() if field.holds == "many" else text_value
            )
    batch.select(**expressions).write_ndjson(buffer := io.BytesIO())
    return buffer.getvalue(), texts


def apply_replies(
    documents: Table,
    replies: Table,
    columns: dict[str, str],
    declared_columns: list[str],
    context: Context,
) -> Table:
    """Return `declared_columns`, the columns that `replies` changes, `FINDING` and `ERROR`."""
    scope, table = Scope(documents.schema, context), documents
    scope.masks_values = bool(text_columns.get_text_columns(documents.schema))
    output_columns = {name: pl.col(name) for name in declared_columns}
    keys = {key for frame in replies.iter_frames(["key"]) for key in frame["key"].unique()}
    for key in (SKIP_KEY, ERROR_KEY, *(key for key in columns if key in keys)):
        key_values = replies.filter(pl.col("key") == key, [ROW, "value"])
        if key in columns and documents.schema[columns[key]] == pl.List:
            key_values = key_values.across([ROW], _aggregate_list_values)
        key_values = key_values.select({ROW: ROW, f"_to{key}": "value"})
        table = table.join(key_values.with_columns(pl.lit(True).alias(f"_is{key}")), [ROW])
        if column := columns.get(key):
            with scope.restrict_rows(pl.col(f"_is{key}")):
                new_value = _convert_for_column(scope, column, pl.col(f"_to{key}"))
            output_columns[column] = pl.when(f"_is{key}").then(new_value).otherwise(pl.col(column))
    scope.fail_with(build_failure(ErrorCode.SCRIPT_ERROR, pl.col(f"_to{ERROR_KEY}")))
    finding = pl.when(f"_is{SKIP_KEY}").then(pl.lit("the script rejected the document"))
    table = scope.apply(table, {**output_columns, FINDING: finding})
    return table.select([ROW, *output_columns, FINDING, ERROR])


def _aggregate_list_values(items: pl.DataFrame) -> pl.DataFrame:
    """Group `items` into one list per `ROW`; a list that starts with null becomes null."""
    lists = items.group_by(ROW).agg("value")
    return lists.with_columns(pl.when(pl.col("value").list.first().is_not_null()).then("value"))


def _convert_for_column(scope: Scope, column: str, text: pl.Expr) -> pl.Expr:
    """Convert `text` to the type of `column`."""
    dtype, label = scope.schema[column], column.removeprefix("field.")
    if column in PUBLIC:
        return conversion.convert_for_column(scope, column, conversion.Value(text, "text", label))
    if isinstance(dtype, pl.List) and dtype != STRING_LIST:
        item_dtype = dtype.inner if isinstance(dtype.inner, pl.DataType) else dtype.inner()
        return conversion.convert_list_items(
            scope, text, label, partial(_convert_to_dtype, dtype=item_dtype)
        )
    return _convert_to_dtype(scope, conversion.Value(text, "text", label), dtype)


def _convert_to_dtype(scope: Scope, value: conversion.Value, dtype: pl.DataType) -> pl.Expr:
    """Convert `value` to `dtype`, failing the documents for which that is impossible."""
    if dtype in (pl.String, STRING_LIST, pl.Null):
        return value.expr
    if dtype == pl.Boolean:
        return conversion.to_boolean(scope, value)
    if dtype in (pl.Datetime, pl.Date):
        return conversion.to_time(scope, value).cast(dtype)
    is_unsupported = dtype.is_nested() or dtype == pl.Time
    converted_value = scope.let(
        pl.lit(None, dtype) if is_unsupported else value.expr.cast(dtype, strict=False)
    )
    is_invalid = value.expr.is_not_null() & converted_value.is_null()
    scope.fail(is_invalid, f"{value.label} has type {dtype}, and cannot be set to ", value.expr)
    return converted_value
