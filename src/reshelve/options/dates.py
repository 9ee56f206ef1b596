"""Date options: an absolute date, or an age such as "7 years"."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated

import polars as pl
from pydantic import PlainValidator

_AGE = re.compile(r"(?i)\s*([0-9]{1,6})\s*(day|week|month|year)s?(?:\s+ago)?\s*")
_UNITS = {"day": "d", "week": "w", "month": "mo", "year": "y"}


def parse_date_or_age(value: object) -> datetime | str:
    """Return `value` as a UTC datetime, or as a string if it is an age."""
    if isinstance(value, timedelta):
        value = f"{value.days} days"
    if isinstance(value, str):
        if _AGE.fullmatch(value):
            resolve_date(value, datetime.now(UTC))
            return value
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            value = None
    if isinstance(value, datetime):
        try:
            return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        except OverflowError:
            raise ValueError("is not within the years 1 to 9999 in UTC") from None
    if isinstance(value, date):
        return datetime.combine(value, time(), UTC)
    raise ValueError('should be a date such as 2020-12-31, or an age such as "7 years"')


DateOrAge = Annotated[datetime | str, PlainValidator(parse_date_or_age, json_schema_input_type=str)]


def resolve_date(date_or_age: datetime | str, now: datetime) -> datetime:
    """Return `date_or_age` as a datetime.

    An age is subtracted from midnight UTC of `now`, so that all runs on one day agree.
    """
    if isinstance(date_or_age, datetime):
        return date_or_age
    age = _AGE.fullmatch(date_or_age)
    assert age is not None
    with suppress(pl.exceptions.ComputeError):
        day = pl.Series([now.date()]).dt.offset_by(f"-{age[1]}{_UNITS[age[2].lower()]}")
        if day.dt.year().item() >= 1:
            return datetime.combine(day.item(), time(), UTC)
    raise ValueError("resolves to a date before the year 1")


def is_unreliable_date(field: pl.Expr, now: datetime) -> pl.Expr:
    """Return whether the date in `field` is null, in the future, or an epoch default.

    Epoch defaults are the Unix epoch or earlier, and the DOS and zip epoch, in any time zone.
    """
    day = timedelta(days=1)
    unix_epoch, dos_epoch = datetime(1970, 1, 1, tzinfo=UTC), datetime(1980, 1, 1, tzinfo=UTC)
    return (
        field.is_null()
        | (field < unix_epoch + day)
        | field.is_between(dos_epoch - day, dos_epoch + day, closed="none")
        | (field > now + day)
    )
