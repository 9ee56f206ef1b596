"""Formats instants as text, field by field."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

import polars as pl

from reshelve.java.dates import time_zones, zone_names
from reshelve.java.dates.fields import DAYS, MONTHS, Field

_INSTANT, _LOCAL_TIME = pl.field("instant"), pl.field("local")


def format_instant(parts: Sequence[Field | str], instant: pl.Expr, zone: str) -> pl.Expr:
    """Format `instant` in `zone` according to the pattern `parts`."""
    segments = [
        pl.lit(part) if isinstance(part, str) else _format_field(part, zone) for part in parts
    ]
    text = pl.when(_INSTANT.is_not_null()).then(pl.concat_str(segments or [pl.lit("")]))
    # As struct fields, the instant and its local time are each evaluated once.
    return (
        pl.struct(instant=instant.cast(pl.Datetime("us", "UTC")))
        .struct.with_fields(local=time_zones.to_local_time(_INSTANT, zone))
        .struct.with_fields(text=text)
        .struct.field("text")
    )


def _select_by_index(texts: Iterable[str], index: pl.Expr) -> pl.Expr:
    choices = list(texts)
    return index.replace_strict(range(len(choices)), choices, default=None, return_dtype=pl.String)


def _zero_pad(number: pl.Expr, length: int) -> pl.Expr:
    return number.cast(pl.String).str.zfill(length)


def _format_field(field: Field, zone: str) -> pl.Expr:
    letter, length, local_time = field.letter, field.length, _LOCAL_TIME.dt
    if field.is_number:
        number = _get_numeric_field(letter)
        return _zero_pad(number % 100 if letter in "yY" and length == 2 else number, length)
    match letter:
        case "G":
            return _select_by_index(("BC", "AD"), (local_time.year() > 0).cast(pl.Int8))
        case "M" | "L":
            return _select_by_index(
                (month if length > 3 else month[:3] for month in MONTHS), local_time.month() - 1
            )
        case "E":
            return _select_by_index(
                (day if length > 3 else day[:3] for day in DAYS), local_time.weekday() - 1
            )
        case "a":
            return _select_by_index(("AM", "PM"), local_time.hour() // 12)
        case "z":
            return _format_zone_name(zone, length)
    return _format_offset(field, zone)


def _get_numeric_field(letter: str) -> pl.Expr:
    local_time = _LOCAL_TIME.dt
    # Weeks start on Sunday, and week 1 of a year or month contains its first day.
    days_to_saturday = 6 - local_time.weekday().cast(pl.Int64) % 7
    saturday = (_LOCAL_TIME + days_to_saturday * timedelta(days=1)).dt
    year = (saturday if letter == "Y" else local_time).year()
    return {
        "y": pl.when(year > 0).then(year).otherwise(1 - year),
        "Y": year,
        "M": local_time.month(),
        "L": local_time.month(),
        "w": (saturday.ordinal_day() + 6) // 7,
        "W": (local_time.day() + days_to_saturday + 6) // 7,
        "D": local_time.ordinal_day(),
        "d": local_time.day(),
        "F": (local_time.day() + 6) // 7,
        "u": local_time.weekday(),
        "H": local_time.hour(),
        "k": (local_time.hour() + 23) % 24 + 1,
        "K": local_time.hour() % 12,
        "h": (local_time.hour() + 11) % 12 + 1,
        "m": local_time.minute(),
        "s": local_time.second(),
        "S": local_time.millisecond(),
    }[letter]


def _format_zone_name(zone: str, length: int) -> pl.Expr:
    names = zone_names.get_zone_names(zone)
    assert names, "zone has no Java display name; DatePattern.format must reject it"
    name_variants = names.long if length > 3 else names.short
    if len(name_variants) == 1:
        return pl.lit(name_variants[0])
    is_dst = _INSTANT.dt.convert_time_zone(zone).dt.dst_offset() != timedelta(0)
    return _select_by_index(name_variants, is_dst.cast(pl.Int8))


def _format_offset(field: Field, zone: str) -> pl.Expr:
    fixed_minutes = time_zones.get_fixed_offset_minutes(zone)
    dynamic_seconds = (_LOCAL_TIME.dt.epoch("s") - _INSTANT.dt.epoch("s")).cast(pl.Int32)
    offset_seconds = dynamic_seconds if fixed_minutes is None else pl.lit(fixed_minutes * 60)
    offset_minutes = offset_seconds.abs() // 60
    segments = [pl.when(offset_seconds <= -60).then(pl.lit("-")).otherwise(pl.lit("+"))]
    segments.append(_zero_pad(offset_minutes // 60, 2))
    if field.letter == "X" and field.length == 3:
        segments.append(pl.lit(":"))
    if field.letter == "Z" or field.length > 1:
        segments.append(_zero_pad(offset_minutes % 60, 2))
    text = pl.concat_str(segments)
    return (
        text
        if field.letter == "Z"
        else pl.when(offset_seconds == 0).then(pl.lit("Z")).otherwise(text)
    )
