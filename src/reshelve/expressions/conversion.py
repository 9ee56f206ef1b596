"""Typed values and type conversions. A failed conversion fails its document."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import polars as pl

from reshelve.errors import ErrorCode, Refused
from reshelve.expressions.scope import Scope
from reshelve.runtime.context import ERROR
from reshelve.schema import (
    FAILURE,
    PUBLIC,
    TIME,
)
from reshelve.table import Table, text_columns
from reshelve.table.fields import cast_to_text
from reshelve.table.spill import SpillStore

if TYPE_CHECKING:
    from reshelve.java.dates.pattern import DatePattern

Kind = Literal["text", "integer", "decimal", "boolean", "time"]

_NUMBER_REGEX = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"
_BOOLEAN_LITERALS = dict.fromkeys(
    ("true", "t", "yes", "y", "on", "1", "1.0"), True
) | dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False)
_OFFSET_REGEX = r"(?:[Zz]|[+-][01][0-9](?::?[0-5][0-9])?)"
_TIME_OF_DAY_REGEX = r"(?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,9})?)?"
_ISO_8601_REGEX = (
    rf"^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}(?:[Tt ]{_TIME_OF_DAY_REGEX} ?{_OFFSET_REGEX}?)?$"
)
#: Above this, a 64-bit float cannot represent every integer.
MAX_EXACT_FLOAT = 2.0**53
_READ_ONLY_COLUMNS = ("id", "parent_id", "kind", "source_path", "size", "content_hash")


@dataclass(frozen=True)
class Value:
    """A compiled Polars expression with its type in the expression language."""

    expr: pl.Expr
    kind: Kind
    #: The name of the value in error messages.
    label: str = "the value"
    #: The literal value, if this is a compile-time constant.
    constant: str | int | float | None = None
    #: Text from an unquoted variable, which operators coerce to a number or a boolean.
    is_coercible: bool = False
    #: For a quoted string that is a single variable: the value before conversion to text.
    origin: Value | None = None
    #: For unmodified extracted text: its reference, which can be copied without loading the text.
    text_reference: pl.Expr | None = None


def get_column_value(scope: Scope, column: str, label: str) -> Value:
    return to_typed_value(scope, pl.col(column), scope.schema[column], label)


def to_typed_value(scope: Scope, expr: pl.Expr, dtype: pl.DataType, label: str) -> Value:
    """Wrap `expr`, of Polars type `dtype`, in a `Value`. Unsupported types become text."""
    if dtype.is_integer() or dtype.is_float():
        is_integer = dtype.is_integer()
        number = expr.cast(pl.Int64 if is_integer else pl.Float64, strict=False)
        return Value(number, "integer" if is_integer else "decimal", label)
    if dtype == pl.Boolean:
        return Value(expr, "boolean", label)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return Value(expr.cast(TIME), "time", label)
    if dtype == text_columns.TEXT:
        scope.masks_values = True
        scope.fail(
            text_columns.get_text_size(expr) > text_columns.MAX_TEXT_BYTES,
            f"{label} {text_columns.TOO_LONG_MESSAGE}",
            code=ErrorCode.SIZE_LIMIT,
        )
        return Value(scope.let(cast_to_text(expr, dtype)), "text", label, text_reference=expr)
    # A naive datetime becomes text without an offset, so that a time zone can be applied later.
    text = (
        expr.dt.to_string("%FT%T%.f")
        if isinstance(dtype, pl.Datetime)
        else cast_to_text(expr, dtype)
    )
    return Value(
        scope.let(text.list.join(",") if isinstance(dtype, pl.List) else text), "text", label
    )


def to_text(scope: Scope, value: Value) -> pl.Expr:
    if value.kind == "text":
        return value.expr
    if value.kind == "time":
        return scope.let(cast_to_text(value.expr, TIME))
    return scope.let(
        cast_to_text(value.expr, pl.Float64() if value.kind == "decimal" else pl.String())
    )


def _to_trimmed_text(scope: Scope, value: Value, blank_as_null: bool) -> pl.Expr:
    """Return `value` as stripped text. With `blank_as_null`, an empty result is null."""
    text = scope.let(to_text(scope, value).str.strip_chars())
    return scope.let(pl.when(text != "").then(text)) if blank_as_null else text


def _check_conversion(
    scope: Scope, value: Value, text: pl.Expr, result: pl.Expr, expected_description: str
) -> pl.Expr:
    """Return `result`, failing the documents where it is null but the input `text` is not."""
    result = scope.let(result)
    scope.fail(
        text.is_not_null() & result.is_null(),
        f"{value.label} is ",
        text,
        f", which is not {expected_description}",
    )
    return result


def to_numeric_text(scope: Scope, value: Value, *, blank_as_null: bool = False) -> pl.Expr:
    """Return `value` as numeric text at full precision. With `blank_as_null`, "" is null."""
    if value.kind == "boolean":
        return value.expr.cast(pl.Int8).cast(pl.String)
    text = _to_trimmed_text(scope, value, blank_as_null)
    return _check_conversion(
        scope, value, text, pl.when(text.str.contains(_NUMBER_REGEX)).then(text), "a number"
    )


def to_number(scope: Scope, value: Value) -> Value:

    if value.kind in ("integer", "decimal"):
        return value
    if value.kind == "boolean":
        return Value(value.expr.cast(pl.Int64), "integer")
    if value.kind == "time":
        raise Refused("a date is not a number; compare it with a date, or use formatDate")
    digits = to_numeric_text(scope, value)
    number = scope.let(digits.cast(pl.Float64, strict=False))
    scope.fail(
        number.abs() >= MAX_EXACT_FLOAT,
        f"{value.label} is ",
        digits,
        ", which exceeds float precision; treat it as text",
    )
    return Value(number, "decimal", value.label)


def to_integer(scope: Scope, value: Value, *, blank_as_null: bool = False) -> pl.Expr:
    if value.kind in ("integer", "boolean"):
        return value.expr.cast(pl.Int64)
    text = _to_trimmed_text(scope, value, blank_as_null)
    integer = text.str.replace(r"([0-9])\.0{1,2}$", "${1}").cast(pl.Int64, strict=False)
    return _check_conversion(scope, value, text, integer, "an integer")


def to_boolean(scope: Scope, value: Value, *, blank_as_null: bool = False) -> pl.Expr:
    if value.kind == "boolean":
        return value.expr
    text = _to_trimmed_text(scope, value, blank_as_null)
    boolean = text.str.to_lowercase().replace_strict(
        _BOOLEAN_LITERALS, default=None, return_dtype=pl.Boolean
    )
    return _check_conversion(scope, value, text, boolean, "true or false")


def parse_time(
    scope: Scope, value: Value, zone: str = "UTC", pattern: DatePattern | None = None
) -> pl.Expr:
    """Parse `value` as a UTC datetime, or null if it is not one.

    Text must be ISO 8601 or match `pattern`. `zone` applies to text without an offset.
    """
    from reshelve.java.dates.pattern import convert_to_utc

    value = value.origin or value
    if value.kind == "time":
        return value.expr
    text = _to_trimmed_text(scope, value, True)
    iso_text = scope.let(pl.when(text.str.contains(_ISO_8601_REGEX)).then(text))

    def parse_integer(part: pl.Expr) -> pl.Expr:
        return part.cast(pl.Int64, strict=False).fill_null(0)

    after_minutes = scope.let(iso_text.str.slice(16))
    offset = scope.let(
        after_minutes.str.strip_chars_start(":.0123456789 ").str.replace(":", "", literal=True)
    )
    seconds = after_minutes.str.extract(r"^:[0-9.]+", 0).str.slice(1).cast(pl.Float64, strict=False)
    minutes = parse_integer(iso_text.str.slice(11, 2)) * 60 + parse_integer(
        iso_text.str.slice(14, 2)
    )
    microseconds = minutes * 60_000_000 + (seconds.fill_null(0) * 1e6 + 1e-4).cast(pl.Int64)
    date = iso_text.str.head(10).str.to_date("%Y-%m-%d", strict=False, cache=False)
    local_microseconds = scope.let(date.cast(pl.Datetime("us")).to_physical() + microseconds)
    offset_microseconds = parse_integer(offset.str.slice(1, 2)) * 60 + parse_integer(
        offset.str.slice(3, 2)
    )
    offset_microseconds *= (
        pl.when(offset.str.starts_with("-")).then(-60_000_000).otherwise(60_000_000)
    )
    time_in_zone = convert_to_utc(local_microseconds.cast(pl.Datetime("us")), zone)
    time = (
        pl.when(offset != "")
        .then((local_microseconds - offset_microseconds).cast(TIME))
        .otherwise(time_in_zone)
    )
    return scope.let(time if pattern is None else pl.coalesce(pattern.parse(text, zone), time))


def to_time(
    scope: Scope,
    value: Value,
    zone: str = "UTC",
    pattern: DatePattern | None = None,
    *,
    blank_as_null: bool = False,
) -> pl.Expr:
    """Like `parse_time`, but fail the documents whose `value` is not a datetime."""
    if (value.origin or value).kind == "time":
        time = parse_time(scope, value)
        if value.origin and not blank_as_null:
            scope.fail(time.is_null(), f"{value.label} has no value")
        return time
    expected_description = (
        "an ISO 8601 date" if pattern is None else f"a date in the format {pattern.text}"
    )
    time = parse_time(scope, value, zone, pattern)
    return _check_conversion(
        scope, value, _to_trimmed_text(scope, value, blank_as_null), time, expected_description
    )


def require_writable(column: str) -> str:
    """Return `column`. Raise `Refused` if it is read-only or private."""
    if column in _READ_ONLY_COLUMNS or column.startswith("_"):
        raise Refused(f'"{column}" is read-only and cannot be set; choose another field')
    return column


def convert_for_column(scope: Scope, column: str, value: Value) -> pl.Expr:
    """Convert `value` for storage in `column`. A built-in column keeps its type."""
    if require_writable(column) not in PUBLIC:
        return value.expr if value.text_reference is None else value.text_reference
    if PUBLIC[column] == TIME:
        return to_time(scope, value, blank_as_null=True)
    text = to_text(scope, value)
    if column == "name":
        scope.fail(text.str.strip_chars() == "", "the new name is empty")
    return normalize_path_expr(text) if column == "path" else text


def normalize_path_expr(path: pl.Expr) -> pl.Expr:
    """Normalize `path` to the form `/` or `/a/b`."""
    return "/" + path.str.replace_all("//+", "/").str.strip_chars("/")


def convert_list_items(
    scope: Scope, lists_of_text: pl.Expr, label: str, convert: Callable[[Scope, Value], pl.Expr]
) -> pl.Expr:
    """Apply `convert` to each item of `lists_of_text`. One failed item fails the document."""
    item_scope = Scope(pl.Schema({"item": pl.String}), scope.context)
    item_scope.masks_values = scope.masks_values
    result = {"item": convert(item_scope, Value(pl.col("item"), "text", label))}

    def convert_batch(lists: pl.Series) -> pl.Series:
        rows = lists.to_frame("item").with_row_index()
        items = Table.of([rows.explode("item", keep_nulls=False)], SpillStore())
        converted_items = item_scope.apply(items, result).with_nulls({ERROR: FAILURE}).collect()
        items_by_row = converted_items.group_by("index").agg(
            "item", pl.col(ERROR).drop_nulls().first()
        )
        return (
            rows.drop("item")
            .join(items_by_row, on="index", how="left", maintain_order="left")
            .drop("index")
            .to_struct()
        )

    dtype = convert_batch(pl.Series([], dtype=pl.List(pl.String))).dtype
    items_and_error = scope.let(
        lists_of_text.map_batches(convert_batch, dtype, is_elementwise=True)
    )
    scope.fail_with(items_and_error.struct.field(ERROR))
    return items_and_error.struct.field("item")
