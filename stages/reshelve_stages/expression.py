"""Stages that evaluate a single expression."""

from typing import ClassVar

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.expressions import ExpressionOption, conversion
from reshelve.options.base import NonEmptyStr
from reshelve.stage import FINDING, Action, ColumnStage, Rule, Scope
from reshelve.table import fields


class Set(ColumnStage):
    """Sets a field to the value of an expression."""

    #: A new field, or one that exists.
    field: NonEmptyStr
    #: The value. Text needs quotes of its own, as in "'Finance'".
    expression: ExpressionOption

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        try:
            column = scope.resolve_target(self.field)
        except fields.UnknownFieldError as error:
            name = error.field.lower()
            # Re-raise so that the engine evaluates the mapping first; this stage then overwrites
            # its target.
            mappings = (
                mapping
                for mapping in scope.context.mappings
                if mapping.kind == "field" and mapping.target.lower() == name
            )
            if any(
                fields.unwrap_field_name(mapping.source or "").lower() != name
                for mapping in mappings
            ):
                raise
            column = fields.get_column_name(error.field)
        return {
            column: conversion.convert_for_column(
                scope, column, self.expression.compile_value(scope, "expression")
            )
        }


class Filter(Rule, ColumnStage):
    """Keeps only the documents for which an expression is true."""

    #: True for the documents to keep.
    keep: ExpressionOption
    #: What happens to the others. With `audit`, they only get isFilteredOut.
    action: Action = "skip"

    flag: ClassVar[str | None] = "isFilteredOut"
    finding_code: ClassVar[str] = ErrorCode.FILTERED

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        is_filtered_out = scope.let(~self.keep.compile_condition(scope, "keep").fill_null(True))
        finding = {FINDING: pl.when(is_filtered_out).then(pl.lit("the keep expression is false"))}
        return finding | ({"isFilteredOut": is_filtered_out} if self.action == "audit" else {})
