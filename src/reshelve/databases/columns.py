"""Type inference for the columns of a query result.

Values are fetched as strings, and a column is cast after all rows are fetched. A value that does
not parse, such as the date `infinity` or a string in a SQLite integer column, keeps its column as
strings, so no value is lost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from reshelve.table import Table

#: Parses a string expression; an invalid value becomes null.
Parser = Callable[[pl.Expr], pl.Expr]
_MAX_DECIMAL_DIGITS = 38
_BOOLEAN_LITERALS = dict.fromkeys(("t", "1", "01", "True"), True) | dict.fromkeys(
    ("f", "0", "00", "False"), False
)


@dataclass
class Column:
    name: str
    #: The first parser that accepts every value is used.
    parsers: Sequence[Parser] = ()
    binary: bool = False
    #: The column has no declared type. If any value is a string, all are kept as strings.
    undeclared: bool = False

    def to_string_series(self, values: Sequence[object]) -> pl.Series:
        """Return `values` as strings, and clear `parsers` if an undeclared column has text."""
        value_types = set(map(type, values)) - {type(None)}
        if self.undeclared and value_types & {str, bytes}:
            self.parsers = ()
        return pl.Series(
            values if value_types <= {str} else [*map(_to_string, values)], dtype=pl.String
        )

    def build_typed_expression(self, table: Table, column: str) -> pl.Expr:
        """Return `column` of `table` cast by the first parser that accepts all of its values."""
        text = pl.col(column)
        if self.undeclared and not table.count(text.is_not_null()):
            return text
        for parse in self.parsers:
            if not table.count(text.is_not_null() & parse(text).is_null()):
                return parse(text).alias(column)
        return text


def _to_string(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None else str(value)


def parse_integer(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Int64, strict=False)


def parse_float(text: pl.Expr) -> pl.Expr:
    return pl.when(~text.str.contains(r"^-?\d{16,}$")).then(text.cast(pl.Float64, strict=False))


def _parse_lossless_float(text: pl.Expr) -> pl.Expr:
    """Parse `text` as a float if it has at most 15 significant digits."""
    digit_count = text.str.replace_all(r"\D", "").str.strip_chars("0").str.len_bytes()
    return pl.when(digit_count <= 15).then(parse_float(text))


def get_decimal_parsers(precision: int | None, scale: int | None) -> Sequence[Parser]:
    """Return lossless parsers for a decimal column with `precision` and `scale`."""
    if not precision or scale is None or not 0 < scale <= min(precision, _MAX_DECIMAL_DIGITS):
        return parse_integer, _parse_lossless_float
    return (lambda text: text.cast(pl.Decimal(_MAX_DECIMAL_DIGITS, scale), strict=False),)


def parse_boolean(text: pl.Expr) -> pl.Expr:
    return text.replace_strict(_BOOLEAN_LITERALS, default=None, return_dtype=pl.Boolean)


def _normalize_iso_datetime(text: pl.Expr) -> pl.Expr:
    """Return `text` with a space for the `T`, or null unless it starts with a 4-digit year.

    A SQLite date may be any string, and Polars would parse `12-03-04` as the year 12.
    """
    return pl.when(text.str.contains(r"^\d{4}-")).then(text.str.replace("T", " ", literal=True))


def parse_date(text: pl.Expr) -> pl.Expr:
    return _normalize_iso_datetime(text).str.to_date("%Y-%m-%d", strict=False)


def parse_naive_datetime(text: pl.Expr) -> pl.Expr:
    return _normalize_iso_datetime(text).str.to_datetime(
        "%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False
    )


def parse_utc_datetime(text: pl.Expr) -> pl.Expr:
    return parse_naive_datetime(text).dt.replace_time_zone("UTC")


def parse_aware_datetime(text: pl.Expr) -> pl.Expr:
    return _normalize_iso_datetime(text).str.to_datetime(
        "%Y-%m-%d %H:%M:%S%.f%#z", time_unit="us", strict=False
    )
