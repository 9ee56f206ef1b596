"""Option types for Java regexes, date patterns and time zones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import polars as pl
from pydantic import AfterValidator, BeforeValidator

from reshelve.errors import ErrorCode, Refused
from reshelve.expressions.scope import Scope

if TYPE_CHECKING:
    from reshelve.java.regex.pattern import Pattern


def fail_on_regex_timeout(
    scope: Scope, pattern: Pattern, text: pl.Expr, result: pl.Expr
) -> pl.Expr:
    """Return `result`, failing the documents for which `pattern` timed out on `text`."""
    result = scope.let(result)
    if (timed_out := pattern.detect_timeouts(text)) is not None:
        scope.fail(
            timed_out,
            "the regex timed out on ",
            text,
            "; simplify the regex",
            code=ErrorCode.TIMEOUT,
        )
    return result


def _validate_regex(text: str) -> str:
    from reshelve.java.regex.pattern import Pattern

    return _validate_with(Pattern, text)


def _validate_date_pattern(text: str) -> str:
    from reshelve.java.dates.pattern import DatePattern

    return _validate_with(DatePattern, text)


def _validate_with(parse: type, text: str) -> str:
    """Return `text` if `parse` accepts it. Otherwise raise `ValueError`."""
    try:
        parse(text)
    except Refused as error:
        raise ValueError(str(error)) from None
    return text


def _validate_zone(raw_value: object) -> str:
    from reshelve.java.dates.pattern import normalize_zone

    try:
        return normalize_zone(f"{raw_value:+}" if isinstance(raw_value, int) else str(raw_value))
    except Refused as error:
        raise ValueError(str(error)) from None


Regex = Annotated[str, AfterValidator(_validate_regex)]
DateFormat = Annotated[str, AfterValidator(_validate_date_pattern)]
#: An IANA time zone name such as Europe/Berlin, or a UTC offset.
Zone = Annotated[str, BeforeValidator(_validate_zone, json_schema_input_type=str | int)]
