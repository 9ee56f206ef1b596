"""The functions of the expression language. String indices count characters, from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from reshelve.errors import Refused
from reshelve.expressions.conversion import Kind, Value, to_integer, to_number, to_text, to_time
from reshelve.expressions.java_options import fail_on_regex_timeout
from reshelve.expressions.operators import concatenate_values, to_finite_decimal
from reshelve.expressions.scope import Scope
from reshelve.java.dates.pattern import DatePattern, normalize_zone
from reshelve.java.regex.pattern import Pattern
from reshelve.schema import TIME

_TRIM_CHARACTERS = "".join(map(chr, range(0x21)))


@dataclass(frozen=True)
class Function:
    """The signature and implementation of a function of the expression language."""

    name: str
    #: A type code for each parameter: t (text), i (integer), d (decimal), v (any value) or c
    #: (constant text).
    parameter_types: str
    optional_count: int
    #: None if `build` returns a `Value` instead of an expression.
    return_kind: Kind | None
    build: Callable[..., pl.Expr | Value]

    def __call__(self, scope: Scope, arguments: list[Value]) -> Value:
        coerced_arguments = [
            _coerce_argument(scope, type_code, value)
            for type_code, value in zip(self.parameter_types, arguments, strict=False)
        ]
        result = self.build(scope, *coerced_arguments)
        if isinstance(result, Value):
            return result
        assert self.return_kind is not None
        if self.return_kind == "decimal":
            return to_finite_decimal(scope, result, self.name)
        return Value(
            scope.let(result.cast(pl.Int64) if self.return_kind == "integer" else result),
            self.return_kind,
        )


def _coerce_argument(scope: Scope, type_code: str, value: Value) -> object:
    """Convert `value` to the parameter type `type_code`."""
    if type_code == "c":
        if value.constant is None:
            raise Refused("a pattern, group or zone must be a constant; use a string literal")
        return str(value.constant)
    if type_code == "d":
        return scope.let(to_number(scope, value).expr.cast(pl.Float64))
    if type_code == "i":
        # No string is this long, and index arithmetic must not overflow.
        return scope.let(to_integer(scope, value).clip(-(2**31), 2**31))
    return (
        value
        if type_code == "v"
        else scope.let(to_text(scope, value))
        if value.constant is None
        else _to_string_literal(value)
    )


def _to_string_literal(value: Value) -> pl.Expr:
    """Return the constant `value` as a literal, so that Polars compiles a search for it once."""
    suffix = ".0" if value.kind == "decimal" else ""
    return pl.lit(str(value.constant).removesuffix(suffix), pl.String)


def _get_length(text: pl.Expr) -> pl.Expr:
    return text.str.len_chars().cast(pl.Int64)


def _get_substring(
    scope: Scope, text: pl.Expr, start: pl.Expr, end: pl.Expr | None = None
) -> pl.Expr:
    length = scope.let(_get_length(text))
    end = length if end is None else end
    scope.fail(
        (start < 0) | (end > length) | (start > end), "index out of range for the string ", text
    )
    return scope.let(text).str.slice(start.clip(0), (end - start).clip(0))


def _find_index(
    scope: Scope, text: pl.Expr, substring: pl.Expr, start: pl.Expr | None = None
) -> pl.Expr:
    """Java's `indexOf`: the first index of `substring` in `text` from `start`, or -1."""
    text = scope.let(text)
    offset = (
        pl.lit(0)
        if start is None
        else scope.let(pl.min_horizontal(start.clip(0), _get_length(text)))
    )
    remainder = scope.let(text.str.slice(offset))
    prefix = (
        remainder.cast(pl.Binary)
        .bin.head(remainder.str.find(substring, literal=True))
        .cast(pl.String)
    )
    return (_get_length(prefix) + offset).fill_null(-1)


def _find_last_index(
    scope: Scope, text: pl.Expr, substring: pl.Expr, start: pl.Expr | None = None
) -> pl.Expr:
    """Java's `lastIndexOf`: the last index of `substring` in `text` up to `start`, or -1."""
    text = scope.let(text)
    if start is not None:
        text = scope.let(
            pl.when(start >= 0).then(text.str.head(start.clip(0) + _get_length(substring)))
        )
    prefix_through_match = text.str.extract("(?s)^.*" + substring.str.escape_regex(), 0)
    return (_get_length(prefix_through_match) - _get_length(substring)).fill_null(-1)


def _starts_with(
    scope: Scope, text: pl.Expr, substring: pl.Expr, start: pl.Expr | None = None
) -> pl.Expr:
    text = scope.let(text)
    if start is None:
        return text.str.starts_with(substring)
    return start.is_between(0, _get_length(text)) & text.str.slice(start.clip(0)).str.starts_with(
        substring
    )


def _replace_literal(
    scope: Scope, text: pl.Expr, substring: pl.Expr, replacement: pl.Expr
) -> pl.Expr:
    return scope.let(text).str.replace_all(
        substring.fill_null(""), replacement.fill_null(""), literal=True
    )


def _compare_string_pairs(pairs: pl.Series) -> pl.Series:
    """Java's `compareTo`: the difference of the first unequal characters, or of the lengths."""
    left, right = pl.col("a"), pl.col("b")
    frame = pairs.struct.unnest().with_row_index()
    common_length = pl.min_horizontal(_get_length(left), _get_length(right))
    characters = frame.select(
        "index",
        left.str.head(common_length).str.split(""),
        right.str.head(common_length).str.split(""),
    )
    first_mismatch = (
        characters.drop_nulls()
        .explode("a", "b")
        .filter(left != right)
        .unique("index", keep="first")
    )
    code_points = {
        character: ord(character)
        for character in pl.concat([first_mismatch["a"], first_mismatch["b"]]).unique()
    }
    left_code, right_code = (
        operand.replace_strict(code_points, default=None, return_dtype=pl.Int64)
        for operand in (left, right)
    )
    pairs_with_difference = frame.join(
        first_mismatch.select("index", by=left_code - right_code),
        on="index",
        how="left",
        maintain_order="left",
    )
    return pairs_with_difference.select(
        pl.coalesce("by", _get_length(left) - _get_length(right))
    ).to_series()


def _compare_strings(scope: Scope, left: pl.Expr, right: pl.Expr) -> pl.Expr:
    pair = pl.struct(a=scope.let(left), b=scope.let(right))
    return pair.map_batches(_compare_string_pairs, pl.Int64, is_elementwise=True)


def _fold_case(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().str.replace_all("ς", "σ", literal=True)


def _match_regex(scope: Scope, text: pl.Expr, regex: str) -> pl.Expr:
    pattern = Pattern(regex)
    return fail_on_regex_timeout(scope, pattern, text := scope.let(text), pattern.matches(text))


def _extract_regex_group(
    scope: Scope, text: pl.Expr, regex: str, group: str | None = None
) -> pl.Expr:
    pattern = Pattern(regex)
    selected_group = (
        min(pattern.group_count, 1) if group is None else int(group) if group.isdecimal() else group
    )
    text = scope.let(text)
    return fail_on_regex_timeout(
        scope, pattern, text, pattern.extract(text, selected_group)
    ).fill_null("")


def _format_date(scope: Scope, value: Value, pattern: str, zone: str = "UTC") -> pl.Expr:
    return DatePattern(pattern).format(
        scope.let(to_time(scope, value, normalize_zone(zone))), normalize_zone(zone)
    )


def _get_extension(scope: Scope, name: pl.Expr) -> pl.Expr:
    return scope.let(name).str.extract(r"[^/]\.[^./]+$", 0).str.slice(2).fill_null("")


def _get_path_segment(scope: Scope, path: pl.Expr, index: pl.Expr) -> pl.Expr:
    segments = scope.let(path).str.replace_all("//+", "/").str.strip_chars("/").str.split("/")
    return segments.list.get(index, null_on_oob=True).fill_null("")


def _get_run_time(scope: Scope) -> Value:
    scope.is_time_dependent = True
    return Value(pl.lit(scope.context.now, TIME), "time")


def _build_min_or_max(aggregate: Callable[..., pl.Expr]) -> Callable[[Scope, Value, Value], Value]:
    def compile_call(scope: Scope, left: Value, right: Value) -> Value:
        left, right = to_number(scope, left), to_number(scope, right)
        return Value(
            scope.let(aggregate(left.expr, right.expr)),
            left.kind if left.kind == right.kind else "decimal",
        )

    return compile_call


def _get_absolute_value(scope: Scope, value: Value) -> Value:
    number = to_number(scope, value)
    return Value(scope.let(number.expr.abs()), number.kind)


def _define_simple_function(
    name: str, parameter_types: str, return_kind: Kind, build: Callable[..., pl.Expr]
) -> Function:
    """Define a function with no optional parameters, whose `build` takes no scope."""
    return Function(
        name,
        parameter_types,
        0,
        return_kind,
        lambda scope, first, *rest: build(scope.let(first), *rest),
    )


_MATH_FUNCTIONS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    **{name: getattr(pl.Expr, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(pl.Expr, name) for name in ("ceil", "floor", "sqrt", "cbrt", "exp")},
    **{name: getattr(pl.Expr, name) for name in ("log", "log10", "log1p")},
    **{f"a{name}": getattr(pl.Expr, f"arc{name}") for name in ("sin", "cos", "tan")},
    "rint": lambda x: x.round(0, "half_to_even"),
    "round": lambda x: x.floor() + (x - x.floor() >= 0.5),
    "signum": pl.Expr.sign,
    "toDegrees": lambda x: x * (180 / math.pi),
    "toRadians": lambda x: x * (math.pi / 180),
}
_DEFINITIONS = [
    Function(
        "charAt",
        "ti",
        0,
        "text",
        lambda scope, text, index: _get_substring(scope, text, index, index + 1),
    ),
    Function("compareTo", "tt", 0, "integer", _compare_strings),
    Function(
        "compareToIgnoreCase",
        "tt",
        0,
        "integer",
        lambda scope, left, right: _compare_strings(scope, _fold_case(left), _fold_case(right)),
    ),
    Function(
        "concat", "v" * 99, 97, None, lambda scope, *parts: concatenate_values(scope, list(parts))
    ),
    Function("indexOf", "tti", 1, "integer", _find_index),
    Function("lastIndexOf", "tti", 1, "integer", _find_last_index),
    Function("replace", "ttt", 0, "text", _replace_literal),
    Function("startsWith", "tti", 1, "boolean", _starts_with),
    Function("substring", "tii", 1, "text", _get_substring),
    _define_simple_function(
        "endsWith", "tt", "boolean", lambda text, substring: text.str.ends_with(substring)
    ),
    _define_simple_function("equals", "tt", "boolean", lambda left, right: left == right),
    _define_simple_function(
        "equalsIgnoreCase",
        "tt",
        "boolean",
        lambda left, right: _fold_case(left) == _fold_case(right),
    ),
    _define_simple_function("length", "t", "integer", _get_length),
    _define_simple_function("toLowerCase", "t", "text", lambda text: text.str.to_lowercase()),
    _define_simple_function("toUpperCase", "t", "text", lambda text: text.str.to_uppercase()),
    _define_simple_function(
        "trim", "t", "text", lambda text: text.str.strip_chars(_TRIM_CHARACTERS)
    ),
    *(
        _define_simple_function(name, "d", "decimal", build)
        for name, build in _MATH_FUNCTIONS.items()
    ),
    _define_simple_function("atan2", "dd", "decimal", pl.arctan2),
    _define_simple_function(
        "hypot", "dd", "decimal", lambda left, right: (left * left + right * right).sqrt()
    ),
    _define_simple_function(
        "IEEEremainder",
        "dd",
        "decimal",
        lambda left, right: left - right * (left / right).round(0, "half_to_even"),
    ),
    _define_simple_function("pow", "dd", "decimal", lambda left, right: left**right),
    Function("abs", "v", 0, None, _get_absolute_value),
    Function("max", "vv", 0, None, _build_min_or_max(pl.max_horizontal)),
    Function("min", "vv", 0, None, _build_min_or_max(pl.min_horizontal)),
    Function("now", "", 0, None, _get_run_time),
    Function("extension", "t", 0, "text", _get_extension),
    Function("formatDate", "vcc", 1, "text", _format_date),
    Function("matches", "tc", 0, "boolean", _match_regex),
    Function("regexExtract", "tcc", 1, "text", _extract_regex_group),
    Function("segment", "ti", 0, "text", _get_path_segment),
]
FUNCTIONS = {function.name.lower(): function for function in _DEFINITIONS}
