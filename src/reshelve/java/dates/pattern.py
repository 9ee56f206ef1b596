"""Java's SimpleDateFormat on Polars columns, in Locale.US and the proleptic Gregorian calendar."""

import polars as pl

from reshelve.java.dates import fields, formatter, parser, zone_names
from reshelve.java.dates.time_zones import convert_to_utc, normalize_zone
from reshelve.java.regex.lexer import build_pattern_error

__all__ = ["DatePattern", "convert_to_utc", "normalize_zone"]


class DatePattern:
    """A SimpleDateFormat pattern. The constructor raises `Refused` if `text` is invalid."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = fields.tokenize_pattern(text)

    def __repr__(self) -> str:
        return f"DatePattern({self.text!r})"

    def format(self, expr: pl.Expr, zone: str = "UTC") -> pl.Expr:
        """Format the UTC Datetime `expr` as local time in `zone`."""
        zone = normalize_zone(zone)
        for part in self._parts:
            if (
                not isinstance(part, str)
                and part.letter == "z"
                and not zone_names.get_zone_names(zone)
            ):
                message = f"unknown Java display name for zone {zone}; use XXX for the offset"
                raise build_pattern_error("date pattern", self.text, part.position, message)
        return formatter.format_instant(self._parts, expr, zone)

    def check_parsable(self) -> None:
        """Raise `Refused` if the pattern can only be used for formatting."""
        for position, message in parser.iter_pattern_errors(self._parts):
            raise build_pattern_error("date pattern", self.text, position, message)

    def parse(self, expr: pl.Expr, zone: str = "UTC") -> pl.Expr:
        """Parse the String `expr` to a UTC Datetime; null unless it is a full, valid match.

        `zone` applies to text without an offset.
        """
        self.check_parsable()
        return parser.parse_instant(self._parts, expr, normalize_zone(zone))
