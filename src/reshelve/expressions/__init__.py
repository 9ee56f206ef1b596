"""The expression language: parsed once, and compiled to Polars."""

from typing import Annotated

import polars as pl
from pydantic import PlainSerializer, PlainValidator

from reshelve.errors import Failure as Failure
from reshelve.errors import Refused, suggest_alternative
from reshelve.expressions.conversion import Value, to_boolean, to_typed_value
from reshelve.expressions.scope import Scope
from reshelve.table.fields import UnknownFieldError
from reshelve.table.table import get_referenced_columns


class Expression:
    """Source text in the expression language, or a Polars expression passed from Python."""

    def __init__(self, source: str | pl.Expr) -> None:
        self.source = source
        if isinstance(source, str):
            from reshelve.expressions.syntax import parse

            self._tree = parse(source)

    def compile_value(self, scope: Scope, option: str) -> Value:
        """Compile the expression in `scope`. Error messages are prefixed with `option`."""
        try:
            return self._compile(scope)
        except Refused as error:
            error.errors = error.with_origin(option).errors
            raise

    def _compile(self, scope: Scope) -> Value:
        if isinstance(self.source, str):
            from reshelve.expressions.compiler import Compiler

            return Compiler(self.source, scope).compile_node(self._tree)
        for column in get_referenced_columns(self.source):
            if column not in scope.schema:
                field_names = (name for name in scope.schema if not name.startswith("_"))
                raise UnknownFieldError(
                    column, f'no field "{column}"; {suggest_alternative(column, field_names)}'
                )
        dtype = scope.schema.to_frame().select(self.source).dtypes[0]
        return to_typed_value(scope, scope.let(self.source), dtype, "the value")

    def compile_condition(self, scope: Scope, option: str) -> pl.Expr:
        """Compile the expression in `scope` as a Boolean. Raise `Refused` if it cannot be one."""
        value = self.compile_value(scope, option)
        if value.kind == "time" or (
            isinstance(value.constant, str) and value.constant.lower() not in ("true", "false")
        ):
            raise Refused(
                f"{option}: the expression is not a boolean; add a comparison, or unquote it"
            )
        return scope.let(to_boolean(scope, value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expression):
            return NotImplemented
        if isinstance(self.source, str) and isinstance(other.source, str):
            return self.source == other.source
        return self.source is other.source

    def __hash__(self) -> int:
        return hash(self.source if isinstance(self.source, str) else id(self.source))

    def __repr__(self) -> str:
        return repr(self.source)


def _validate_expression(raw_value: object) -> Expression:
    """Return `raw_value` as an `Expression`. Raise `ValueError` for a wrong type or syntax."""
    if isinstance(raw_value, Expression):
        return raw_value
    if isinstance(raw_value, bool | int | float):
        raw_value = str(raw_value).lower()
    if not isinstance(raw_value, str | pl.Expr):
        raise ValueError("must be a string that contains an expression")
    try:
        return Expression(raw_value)
    except Refused as error:
        raise ValueError(str(error)) from None


#: The type of an option whose value is an expression.
ExpressionOption = Annotated[
    Expression,
    PlainValidator(_validate_expression, json_schema_input_type=str),
    PlainSerializer(repr),
]
