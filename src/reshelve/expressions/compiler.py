"""Compiles a parsed expression to Polars steps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import lark
import polars as pl

from reshelve.errors import Refused, suggest_alternative
from reshelve.expressions import operators
from reshelve.expressions.conversion import (
    Value,
    get_column_value,
    parse_time,
    to_boolean,
    to_text,
    to_time,
)
from reshelve.expressions.functions import FUNCTIONS
from reshelve.expressions.scope import Scope
from reshelve.expressions.syntax import Node, format_error_at
from reshelve.schema import TIME
from reshelve.table.fields import UnknownFieldError

#: The minimum and maximum argument count of each function that evaluates its arguments lazily.
_LAZY_FUNCTION_ARITIES = {"if": (3, 3), "isblank": (1, 2), "todate": (1, 2)}
_UNSUPPORTED_FUNCTIONS = {
    "eval": "values are not evaluated recursively; inline the expression",
    "random": "plans must be deterministic",
}
#: The values of the version variables for an unversioned document.
_VERSION_DEFAULTS = {
    "version.totalversions": Value(pl.lit(1, pl.Int64), "integer"),
    "version.islatest": Value(pl.lit(True), "boolean"),
    "version.ismajor": Value(pl.lit(True), "boolean"),
}


class Compiler:
    """Compiles the parse tree of the expression `text` to steps in `scope`."""

    def __init__(self, text: str, scope: Scope) -> None:
        self._text, self._scope = text, scope

    @contextmanager
    def _locate_errors(self, position: int | None) -> Iterator[None]:
        """Prefix the messages of a `Refused` raised in the block with the location `position`."""
        try:
            yield
        except Refused as refusal:
            refusal.errors = tuple(
                replace(error, message=format_error_at(self._text, position or 0, error.message))
                for error in refusal.errors
            )
            raise

    def compile_node(self, node: Node, *, allow_null: bool = False) -> Value:
        """Compile `node`. Unless `allow_null` is set, a null variable fails the document."""
        if isinstance(node, lark.Token):
            return self._compile_token(node, allow_null)
        first_child, *other_children = node.children
        if node.data == "call":
            assert isinstance(first_child, lark.Token)
            return self._compile_call(first_child, other_children)
        if node.data == "unary":
            assert isinstance(first_child, lark.Token)
            operand = self.compile_node(other_children[0])
            with self._locate_errors(first_child.start_pos):
                if first_child == "!":
                    return Value(self._scope.let(~to_boolean(self._scope, operand)), "boolean")
                zero = Value(pl.lit(0, pl.Int64), "integer")
                return operators.compile_arithmetic(
                    self._scope, first_child, zero, replace(operand, is_coercible=True)
                )
        return self._compile_binary_chain(self.compile_node(first_child), other_children)

    def _compile_binary_chain(self, left: Value, chain_nodes: list[Node]) -> Value:
        """Compile `left` followed by `chain_nodes`, which alternates operators and operands."""
        scope = self._scope
        # Consecutive strings are concatenated in one step.
        pending_strings: list[Value] = []
        for operator, node in zip(chain_nodes[::2], chain_nodes[1::2], strict=True):
            assert isinstance(operator, lark.Token)
            if operator in ("&&", "||"):
                left_condition = scope.let(to_boolean(scope, left))
                with scope.restrict_rows(left_condition if operator == "&&" else ~left_condition):
                    right_condition = to_boolean(scope, self.compile_node(node))
                left = Value(
                    scope.let(
                        left_condition & right_condition
                        if operator == "&&"
                        else left_condition | right_condition
                    ),
                    "boolean",
                )
                continue
            right = self.compile_node(node)
            if operator == "+" and operators.is_text(left):
                pending_strings.append(right)
                continue
            left, pending_strings = (
                operators.concatenate_values(scope, [left, *pending_strings])
                if pending_strings
                else left,
                [],
            )
            compile_operator = (
                operators.compile_comparison
                if operator in operators.COMPARISONS
                else operators.compile_arithmetic
            )
            with self._locate_errors(operator.start_pos):
                left = compile_operator(scope, operator, left, right)
        return (
            operators.concatenate_values(scope, [left, *pending_strings])
            if pending_strings
            else left
        )

    def _compile_token(self, token: lark.Token, allow_null: bool) -> Value:
        if token.type == "TEXT":
            return self._compile_template(token)
        with self._locate_errors(token.start_pos):
            if token.type == "NUMBER":
                return _compile_number(token)
            if token.type == "NAME":
                if token.lower() not in ("true", "false"):
                    raise Refused(
                        f"unknown name; write a string as '{token}', and a field as '#{{{token}}}'"
                    )
                return Value(pl.lit(token.lower() == "true"), "boolean")
            value = self._compile_variable(token[2:-1])
        if not allow_null:
            self._scope.fail(value.expr.is_null(), f"{value.label} has no value")
        return replace(value, is_coercible=value.kind == "text")

    def _compile_template(self, token: lark.Token) -> Value:
        """Compile a quoted string, interpolating its `#{...}` variables. Null becomes ""."""
        parts = []
        for match in re.finditer(r"#\{([^}]*)\}|#\{|(?s:(?!#\{).)+", token[1:-1]):
            with self._locate_errors((token.start_pos or 0) + 1 + match.start()):
                if match[0] == "#{":
                    raise Refused("unterminated variable; add }")
                if match[1] is None:
                    parts.append(Value(pl.lit(match[0], pl.String), "text", constant=match[0]))
                    continue
                value = self._compile_variable(match[1])
            text = to_text(self._scope, value).fill_null("")
            origin = value if value.kind == "time" else None
            parts.append(
                Value(text, "text", value.label, origin=origin, text_reference=value.text_reference)
            )
        return parts[0] if len(parts) == 1 else operators.concatenate_values(self._scope, parts)

    def _compile_variable(self, name: str) -> Value:
        scope, name = self._scope, name.strip()
        try:
            return get_column_value(scope, scope.field(name), name)
        except UnknownFieldError:
            if name.lower() == "job.lastrundate":
                scope.is_time_dependent = True
                return Value(pl.lit(scope.context.last_run, TIME), "time", name)
            if name.lower() in _VERSION_DEFAULTS:
                return _VERSION_DEFAULTS[name.lower()]
            raise

    def _compile_call(self, name: lark.Token, argument_nodes: list[Node]) -> Value:
        normalized_name = name.lower().removeprefix("math.")
        with self._locate_errors(name.start_pos):
            if normalized_name in _UNSUPPORTED_FUNCTIONS:
                raise Refused(
                    f"{normalized_name} is not supported: {_UNSUPPORTED_FUNCTIONS[normalized_name]}"
                )
            if normalized_name not in FUNCTIONS and normalized_name not in _LAZY_FUNCTION_ARITIES:
                function_names = [
                    *(candidate.name for candidate in FUNCTIONS.values()),
                    "if",
                    "isblank",
                    "toDate",
                ]
                raise Refused(f'no function "{name}"; {suggest_alternative(name, function_names)}')
            function = FUNCTIONS.get(normalized_name)
            max_count = (
                len(function.parameter_types)
                if function
                else _LAZY_FUNCTION_ARITIES[normalized_name][1]
            )
            min_count = (
                max_count - function.optional_count
                if function
                else _LAZY_FUNCTION_ARITIES[normalized_name][0]
            )
            if not min_count <= len(argument_nodes) <= max_count:
                expected_count = (
                    min_count if min_count == max_count else f"{min_count} to {max_count}"
                )
                raise Refused(
                    f"{name} takes {expected_count} argument{'' if max_count == 1 else 's'}, "
                    f"not {len(argument_nodes)}"
                )
        if function is None:
            return self._compile_lazy_call(normalized_name, argument_nodes)
        arguments = [self.compile_node(node) for node in argument_nodes]
        with self._locate_errors(name.start_pos):
            return function(self._scope, arguments)

    def _compile_lazy_call(self, function_name: str, argument_nodes: list[Node]) -> Value:
        """Compile a call to `if`, `isblank` or `todate`. An unselected branch fails no document."""
        scope = self._scope
        first_value = self.compile_node(argument_nodes[0], allow_null=function_name != "if")
        if function_name == "if":
            use_first = scope.let(to_boolean(scope, first_value))
            with scope.restrict_rows(use_first):
                first_value = self.compile_node(argument_nodes[1])
        elif function_name == "isblank":
            is_nonblank = (
                first_value.expr.str.strip_chars() != ""
                if first_value.kind == "text"
                else first_value.expr.is_not_null()
            )
            use_first = scope.let(is_nonblank.fill_null(False))
            if len(argument_nodes) == 1:
                return Value(scope.let(~use_first), "boolean")
        elif len(argument_nodes) == 1:
            time = to_time(scope, first_value)
            scope.fail(time.is_null(), f"{first_value.label} has no value")
            return Value(time, "time")
        else:
            first_value = Value(parse_time(scope, first_value), "time")
            use_first = scope.let(first_value.expr.is_not_null())
        with scope.restrict_rows(~use_first):
            second_value = self.compile_node(argument_nodes[-1])
            if function_name == "todate":
                second_value = Value(to_time(scope, second_value, blank_as_null=True), "time")
        return operators.compile_conditional(scope, use_first, first_value, second_value)


def _compile_number(token: str) -> Value:
    if token.isdecimal() and len(token) < 25 and int(token) < 2**63:
        return Value(pl.lit(int(token), pl.Int64), "integer", constant=int(token))
    if token.isdecimal() or float(token) == float("inf"):
        raise Refused("the number is out of range; use a string literal")
    return Value(pl.lit(float(token), pl.Float64), "decimal", constant=float(token))
