"""Mappings: which fields reach the output, under what names, and as what types."""

from collections.abc import Callable
from typing import Annotated, Literal

import polars as pl
from pydantic import BeforeValidator, model_validator

from reshelve.expressions import ExpressionOption, conversion
from reshelve.expressions.conversion import Value
from reshelve.expressions.java_options import DateFormat
from reshelve.expressions.scope import Scope
from reshelve.options.base import NonEmptyStr, Options
from reshelve.paths import globs
from reshelve.schema import DOC_TYPE
from reshelve.table.fields import cast_to_text
from reshelve.table.text_columns import TEXT, get_text_columns

Type = Literal["text", "integer", "decimal", "boolean", "yes_no", "date", "datetime"]
_TYPE_ALIASES = {"yes/no": "yes_no", "yesno": "yes_no", "date-time": "datetime", "string": "text"}


def _normalize_type_name(name: object) -> object:
    return _TYPE_ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name


class Mapping(Options):
    """Puts a field or a calculated value in a property, or gives documents a type or an aspect."""

    #: The property, such as `cm:title`; or the type or aspect.
    target: NonEmptyStr
    #: The field to take the value from. For a type or aspect, the document type that gets it.
    source: NonEmptyStr | None = None
    #: Calculates the value, in place of `source`.
    expression: ExpressionOption | None = None
    #: What is mapped. The first type mapping that fits a document counts, and every aspect.
    kind: Literal["field", "type", "aspect"] = "field"
    #: What to convert the value to. By default it stays as it is.
    type: Annotated[Type, BeforeValidator(_normalize_type_name)] | None = None
    #: The property is a list of that type.
    multiple: bool = False
    #: With `multiple`, splits a text into values.
    separator: NonEmptyStr | None = None
    #: A Java date pattern for reading dates that are not ISO 8601.
    format: DateFormat | None = None
    #: The mapping applies only to documents for which this is true.
    when: ExpressionOption | None = None

    @model_validator(mode="after")
    def _validate_options(self) -> Mapping:
        if self.kind != "field":
            if self.expression or self.type or self.multiple or self.format or "," in self.target:
                raise ValueError(
                    f"{self.kind} mappings accept only a single target, source and when"
                )
        elif (self.source is None) == (self.expression is None):
            raise ValueError("set either source or expression")
        if self.separator and not self.multiple:
            raise ValueError("separator requires multiple = true")
        if self.format and not self.is_date:
            raise ValueError('format requires type = "date" or "datetime"')
        return self

    @property
    def is_date(self) -> bool:
        return self.type in ("date", "datetime")

    def compile_applicability(self, scope: Scope) -> pl.Expr:
        """Return a Boolean expression that is true for the documents this mapping applies to."""
        condition = (
            pl.lit(True) if self.when is None else self.when.compile_condition(scope, "when")
        )
        # 3Sixty calls a plain file a document.
        if self.kind != "field" and self.source and self.source.lower() not in ("*", "document"):
            condition &= DOC_TYPE.str.contains(globs.to_full_match_regex([self.source]))
        return scope.let(condition.fill_null(False))

    def compile_raw_value(self, scope: Scope) -> pl.Expr:
        """Compile the source value before type conversion; null where the mapping does not
        apply.
        """
        condition = self.compile_applicability(scope)
        if self.expression is None:
            return pl.when(condition).then(pl.col(scope.field(self.source or "")))
        with scope.restrict_rows(condition):
            value = self.expression.compile_value(scope, "expression")
            return pl.when(condition).then(
                value.expr if value.text_reference is None else value.text_reference
            )

    def convert_column(self, scope: Scope, column: str) -> pl.Expr:
        """Convert the raw value in `column` to the mapping's `type`."""
        dtype, raw_value = scope.schema[column], pl.col(column)
        scope.masks_values |= dtype == TEXT or (
            self.expression is not None and bool(get_text_columns(scope.schema))
        )
        label = f"{self.source} (for {self.target})" if self.source else self.target
        if not self.multiple and (self.type is None or (self.type == "text" and dtype == TEXT)):
            return raw_value
        if not self.multiple:
            if isinstance(dtype, pl.List):
                has_multiple_values = raw_value.list.drop_nulls().list.len() > 1
                scope.fail(
                    has_multiple_values,
                    f"{label} has multiple values; set multiple = true, or use join_array",
                )
            return self._convert_value(scope, conversion.get_column_value(scope, column, label))
        texts = cast_to_text(raw_value, dtype)
        if not isinstance(dtype, pl.List):
            texts = texts.str.split(self.separator) if self.separator else pl.concat_list(texts)
            texts = texts.list.eval(pl.element().str.strip_chars())
        texts = scope.let(texts.list.filter(pl.element() != ""))
        return conversion.convert_list_items(scope, texts, label, self._convert_value)

    def _convert_value(self, scope: Scope, value: Value) -> pl.Expr:
        if self.is_date:
            from reshelve.java.dates.pattern import DatePattern

            pattern = DatePattern(self.format) if self.format else None
            time = conversion.to_time(scope, value, pattern=pattern, blank_as_null=True)
            return time.dt.date() if self.type == "date" else time
        if self.type in (None, "text"):
            return conversion.to_text(scope, value)
        converters: dict[str | None, Callable[..., pl.Expr]] = {
            "integer": conversion.to_integer,
            "decimal": conversion.to_numeric_text,
        }
        result = converters.get(self.type, conversion.to_boolean)(scope, value, blank_as_null=True)
        return (
            result.replace_strict({True: "Yes", False: "No"}, default=None)
            if self.type == "yes_no"
            else result
        )
