"""The semantics of the operators for each pair of operand types."""

import operator
from collections.abc import Callable

import polars as pl

from reshelve.expressions.conversion import Value, to_boolean, to_number, to_text, to_time
from reshelve.expressions.scope import Scope

_BinaryOperator = Callable[[pl.Expr, pl.Expr], pl.Expr]
COMPARISONS: dict[str, _BinaryOperator] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, _BinaryOperator] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    # Java's remainder has the sign of the dividend.
    "%": lambda dividend, divisor: dividend.abs() % divisor.abs() * dividend.sign(),
}


def is_text(value: Value) -> bool:
    """Return whether `value` is text that operators must not coerce to another type."""
    return value.kind == "text" and not value.is_coercible


def to_finite_decimal(scope: Scope, result: pl.Expr, operation_name: str) -> Value:
    """Return `result` as a decimal, failing the documents where it is NaN or infinite."""
    result = scope.let(result)
    scope.fail(~result.is_finite(), f"the result of {operation_name} is NaN or infinite")
    return Value(result, "decimal")


def compile_arithmetic(scope: Scope, symbol: str, left: Value, right: Value) -> Value:
    """Compile the arithmetic operator `symbol`. `+` concatenates if either operand is text."""
    if symbol == "+" and (is_text(left) or is_text(right)):
        return concatenate_values(scope, [left, right])
    left_number, right_number = to_number(scope, left), to_number(scope, right)
    operation = _ARITHMETIC[symbol]
    float_result = to_finite_decimal(
        scope,
        operation(left_number.expr.cast(pl.Float64), right_number.expr.cast(pl.Float64)),
        f'"{symbol}"',
    )
    if symbol == "/" or "decimal" in (left_number.kind, right_number.kind):
        return float_result
    scope.fail(float_result.expr.abs() > 9.2e18, f'integer overflow in "{symbol}"')
    return Value(scope.let(operation(left_number.expr, right_number.expr)), "integer")


def concatenate_values(scope: Scope, parts: list[Value]) -> Value:
    """Concatenate `parts` as text, at compile time if all are constant strings."""
    if all(isinstance(part.constant, str) for part in parts):
        text = "".join(str(part.constant) for part in parts)
        return Value(pl.lit(text, pl.String), "text", constant=text)
    return Value(scope.let(pl.concat_str(to_text(scope, part) for part in parts)), "text")


def compile_comparison(scope: Scope, symbol: str, left: Value, right: Value) -> Value:
    """Compile the comparison `symbol`. Text is coerced to the type of the other operand."""
    operand_types = {left.kind, right.kind}
    if "time" in operand_types:
        left_expr, right_expr = to_time(scope, left), to_time(scope, right)
    elif operand_types == {"text"} and (is_text(left) or is_text(right)):
        left_expr, right_expr = left.expr, right.expr
    elif operand_types == {"boolean", "text"}:
        left_expr, right_expr = to_boolean(scope, left), to_boolean(scope, right)
    else:
        left_expr, right_expr = to_number(scope, left).expr, to_number(scope, right).expr
    return Value(scope.let(COMPARISONS[symbol](left_expr, right_expr)), "boolean")


def compile_conditional(
    scope: Scope, condition: pl.Expr, true_value: Value, false_value: Value
) -> Value:
    """Select `true_value` or `false_value` by `condition`, converted to their common type."""
    branch_types = {true_value.kind, false_value.kind}
    if len(branch_types) == 1 or branch_types == {"integer", "decimal"}:
        result_type, true_expr, false_expr = (
            true_value.kind if len(branch_types) == 1 else "decimal",
            true_value.expr,
            false_value.expr,
        )
    else:
        result_type, true_expr, false_expr = (
            "text",
            to_text(scope, true_value),
            to_text(scope, false_value),
        )
    is_coercible = result_type == "text" and not is_text(true_value) and not is_text(false_value)
    return Value(
        scope.let(pl.when(condition).then(true_expr).otherwise(false_expr)),
        result_type,
        true_value.label,
        is_coercible=is_coercible,
    )
