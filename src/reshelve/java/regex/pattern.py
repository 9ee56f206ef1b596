"""Java 17's regexes on Polars columns."""

from collections.abc import Callable

import polars as pl

from reshelve.errors import Refused
from reshelve.java.regex import ast, emitter, quirks, replacement
from reshelve.java.regex.fallback import FallbackMatcher, MatchOperation
from reshelve.java.regex.parser import Parser


class Pattern:
    """A Java regex. Each method takes a String expression and propagates nulls.

    Polars matches the values for which its engine returns Java's result. The fallback engine
    matches the others under a timeout, and returns null on timeout: see `detect_timeouts`.
    """

    def __init__(self, text: str) -> None:
        parser = Parser(text)
        root = parser.parse()
        for position, message in quirks.iter_unsupported_constructs(root):
            raise parser.build_error(position, message)
        self.text = text
        self.group_count = parser.group_count
        self.group_names = parser.group_names
        self._unreliable_groups = quirks.find_unreliable_groups(root)
        self._rust_regex = _discard_if_uncompilable(emitter.emit_rust(root))
        self._fallback = FallbackMatcher(root)
        self._operations: dict[MatchOperation, None] = {}
        min_width, max_width = ast.get_width_bounds(root)
        # Java finds an empty match directly after a longer one, and Rust skips it.
        self._skips_empty_matches = min_width == 0 < max_width and not ast.is_anchored(root)
        #: Whether Polars' own engine matches typical values.
        self.is_fast = self._rust_regex is not None

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"

    def __reduce__(self) -> tuple[Callable[[str], Pattern], tuple[str]]:
        return Pattern, (self.text,)

    def contains(self, expr: pl.Expr) -> pl.Expr:
        """Return whether `expr` contains a match, like Java's `Matcher.find`."""
        return self._build_expression("contains", expr)

    def matches(self, expr: pl.Expr) -> pl.Expr:
        """Return whether all of `expr` matches, like Java's `Matcher.matches`."""
        return self._build_expression("matches", expr)

    def extract(self, expr: pl.Expr, group: int | str = 0) -> pl.Expr:
        """Return `group` of the first match in `expr`; null if no match or the group is unset."""
        group_number = self.group_names.get(group, -1) if isinstance(group, str) else group
        message = self._unreliable_groups.get(group_number)
        if not 0 <= group_number <= self.group_count:
            message = replacement.format_missing_group(group, self.group_count, self.group_names)
        if message:
            raise Refused(f'regex "{self.text}": {message}')
        return self._build_expression(group_number, expr)

    def replace_all(self, expr: pl.Expr, replacement_text: str) -> pl.Expr:
        """Replace each match in `expr` with `replacement_text`, like `Matcher.replaceAll`."""
        return self._build_expression(
            replacement.parse_replacement(
                replacement_text, self.group_count, self.group_names, self._unreliable_groups
            ),
            expr,
        )

    def detect_timeouts(self, expr: pl.Expr) -> pl.Expr | None:
        """Return an expression that is true where `expr` timed out, or None if none can.

        It covers every operation built from this pattern before it is evaluated, or `contains` if
        there is none.
        """
        if (
            self._rust_regex
            and not self._rust_regex.fallback_triggers
            and not self._skips_empty_matches
        ):
            return None
        return expr.map_batches(self._flag_timed_out, return_dtype=pl.Boolean, is_elementwise=True)

    def _build_expression(self, operation: MatchOperation, expr: pl.Expr) -> pl.Expr:
        self._operations[operation] = None
        rust_regex = self._get_rust_regex(operation)
        if rust_regex and not rust_regex.fallback_triggers:
            return _evaluate_in_polars(operation, rust_regex.text, expr)
        dtype = pl.Boolean if isinstance(operation, str) else pl.String

        # One function for both engines evaluates `expr` once, however many patterns are chained.
        def evaluate_batch(values: pl.Series) -> pl.Series:
            values = values.cast(pl.String)
            fallback_values = self._select_fallback_values(operation, values)
            if rust_regex:
                polars_results = _evaluate_in_polars(operation, rust_regex.text, values)
            else:
                polars_results = pl.Series(values.name, [], dtype).clear(len(values))
            if not fallback_values:
                return polars_results
            keys = pl.Series(fallback_values, dtype=pl.String)
            fallback_results = pl.Series(
                self._fallback.evaluate_values(operation, fallback_values), dtype=dtype
            )
            results = values.replace_strict(
                keys, fallback_results, default=None, return_dtype=dtype
            )
            return (
                results.zip_with(_is_in(values, fallback_values), polars_results)
                if rust_regex
                else results
            )

        return expr.map_batches(evaluate_batch, return_dtype=dtype, is_elementwise=True)

    def _get_rust_regex(self, operation: MatchOperation) -> emitter.RustRegex | None:
        # A skipped empty match affects the result only if the replacement contains literal text.
        adds_text = isinstance(operation, tuple) and any(
            isinstance(part, str) for part in operation
        )
        return None if adds_text and self._skips_empty_matches else self._rust_regex

    def _select_fallback_values(self, operation: MatchOperation, values: pl.Series) -> list[str]:
        """Return the distinct non-null `values` that need the fallback engine for `operation`."""
        if rust_regex := self._get_rust_regex(operation):
            needs_fallback = pl.repeat(False, len(values), eager=True)
            for trigger in rust_regex.fallback_triggers:
                needs_fallback |= values.str.contains(trigger)
            values = values.filter(needs_fallback)
        return values.drop_nulls().unique(maintain_order=True).to_list()

    def _flag_timed_out(self, values: pl.Series) -> pl.Series:
        values = values.cast(pl.String)
        operations: list[MatchOperation] = list(self._operations) or ["contains"]
        timed_out = (
            self._fallback.find_timed_out(
                operation, self._select_fallback_values(operation, values)
            )
            for operation in operations
        )
        return _is_in(
            values, [value for timed_out_values in timed_out for value in timed_out_values]
        )


def _is_in(values: pl.Series, candidates: list[str]) -> pl.Series:
    return values.is_in(pl.Series(candidates, dtype=pl.String).implode()).fill_null(False)


def _evaluate_in_polars[Column: (pl.Expr, pl.Series)](
    operation: MatchOperation, text: str, values: Column
) -> Column:
    if isinstance(operation, str):
        return values.str.contains(rf"\A{text}\z" if operation == "matches" else text)
    if isinstance(operation, int):
        return values.str.extract(text, operation)
    return values.str.replace_all(text, replacement.to_rust_replacement(operation))


def _discard_if_uncompilable(rust_regex: emitter.RustRegex | None) -> emitter.RustRegex | None:
    """Return `rust_regex`, or None if it exceeds Rust's size or nesting limits.

    Polars would otherwise report that only during the run.
    """
    if rust_regex:
        try:
            for operation in ("contains", "matches"):
                _evaluate_in_polars(operation, rust_regex.text, pl.Series(["a"]))
        except pl.exceptions.ComputeError:
            return None
    return rust_regex
