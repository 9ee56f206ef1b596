"""Stages that convert a field's value."""

from functools import partial
from typing import Annotated

import polars as pl
from pydantic import Field

from reshelve.errors import Refused
from reshelve.expressions import conversion
from reshelve.expressions.java_options import DateFormat, Zone
from reshelve.java.dates.pattern import DatePattern
from reshelve.options.base import NonEmptyStr, StringList
from reshelve.runtime.protocols import MappingSpec
from reshelve.schema import PUBLIC
from reshelve.stage import ColumnStage, Scope
from reshelve.table.fields import cast_to_text, get_formatted_flag_column, unwrap_field_name


def _resolve_convertible_field(scope: Scope, name: str) -> str:
    """Return the column of field `name`; raise `Refused` if its type is fixed."""
    column = scope.field(name)
    if column in PUBLIC:
        raise Refused(f'"{name}" has a fixed type; copy it to a new field with `set` first')
    return column


class JoinArray(ColumnStage):
    """Joins the values of a list into one string."""

    #: The field, which keeps its name.
    field: NonEmptyStr
    #: The separator between the values. Empty means a space.
    delimiter: str = " "

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        column = _resolve_convertible_field(scope, self.field)
        text = cast_to_text(pl.col(column), scope.schema[column])
        scope.allows_streaming = False
        is_list = isinstance(scope.schema[column], pl.List)
        return {column: text.list.join(self.delimiter or " ") if is_list else text}


class ToBoolean(ColumnStage):
    """Sets a field to true where it equals the expected text, and to false elsewhere."""

    #: The field, which keeps its name.
    field: NonEmptyStr
    #: The text that means true.
    expected: str
    #: Whether letter case must match too.
    case_sensitive: bool = False

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        column = _resolve_convertible_field(scope, self.field)
        text, expected = (
            conversion.to_text(scope, conversion.get_column_value(scope, column, self.field)),
            pl.lit(self.expected),
        )
        if not self.case_sensitive:
            text, expected = text.str.to_lowercase(), expected.str.to_lowercase()
        return {column: text.eq_missing(expected)}


class ToUtc(ColumnStage):
    """Converts local times to UTC, as text such as 2019-11-05T16:00:00Z.

    A time that specifies an offset is read with that offset.
    """

    #: The fields, which keep their names. By default, the targets of all date mappings.
    fields: StringList = []
    #: The zone that the times are in: an offset like "-05:00", or a name like "Europe/Berlin".
    offset: Zone = "UTC"
    #: A Java date pattern for the result.
    format: DateFormat | None = None
    #: A Java date pattern for reading times that are not ISO 8601.
    input_format: DateFormat | None = None

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        date_mappings = [mapping for mapping in scope.context.mappings if mapping.is_date]
        field_names = self.fields or [mapping.target for mapping in date_mappings]
        if not field_names:
            raise Refused('no fields to convert; set fields, or add a mapping of type "datetime"')

        output_pattern = DatePattern(self.format or "yyyy-MM-dd'T'HH:mm:ss'Z'")
        converted_columns = {}
        for name in field_names:
            column = _resolve_convertible_field(scope, name)
            field_mappings = (
                mapping
                for mapping in date_mappings
                if unwrap_field_name(name).lower()
                in (mapping.target.lower(), unwrap_field_name(mapping.source or "").lower())
            )
            convert_value = partial(self._convert_value, output_pattern, next(field_mappings, None))

            if isinstance(dtype := scope.schema[column], pl.List):
                converted_columns[column] = conversion.convert_list_items(
                    scope, cast_to_text(pl.col(column), dtype), name, convert_value
                )
            else:
                converted_columns[column] = convert_value(
                    scope, conversion.get_column_value(scope, column, name)
                )
            if self.format:
                converted_columns[get_formatted_flag_column(column)] = pl.lit(True)
        return converted_columns

    def _convert_value(
        self,
        output_pattern: DatePattern,
        mapping: MappingSpec | None,
        scope: Scope,
        value: conversion.Value,
    ) -> pl.Expr:
        """Parse `value` as a local time, and format it in UTC with `output_pattern`."""
        pattern = self.input_format or (mapping and mapping.format)
        input_pattern = DatePattern(pattern) if isinstance(pattern, str) else None
        time = conversion.to_time(scope, value, self.offset, input_pattern, blank_as_null=True)
        if mapping and mapping.type == "date" and value.kind == "text":
            # A date without a time of day is not shifted between time zones.
            date = conversion.parse_time(scope, value, "UTC", input_pattern)
            time = pl.when(value.expr.str.contains(":", literal=True)).then(time).otherwise(date)
        return output_pattern.format(scope.let(time))


class RemoveMappings(ColumnStage):
    """Omits a field from a document's sidecar where it is blank."""

    #: Source fields, or targets of mappings.
    fields: Annotated[StringList, Field(min_length=1)]

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        expressions: dict[str, pl.Expr] = {}
        for column in (_resolve_convertible_field(scope, name) for name in self.fields):
            dtype = scope.schema[column]
            text = cast_to_text(pl.col(column), dtype)
            text = text.list.join("") if isinstance(dtype, pl.List) else text
            expressions[column] = pl.when(text.str.strip_chars() != "").then(column)
        return expressions
