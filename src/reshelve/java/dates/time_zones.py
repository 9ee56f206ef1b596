"""Parses time zone names, and converts between local time and UTC."""

import re
from datetime import timedelta
from functools import cache
from zoneinfo import available_timezones

import polars as pl

from reshelve.errors import Refused

_OFFSET = re.compile(r"(?:UTC|GMT|UT)?([+-])([0-9]{1,2})(?::?([0-9]{2}))?", re.IGNORECASE)
_DAY = timedelta(days=1)


@cache
def normalize_zone(text: str) -> str:
    """Normalize `text` to `UTC`, an IANA name or an offset like `+02:00`, or raise `Refused`."""
    name = text.strip()
    if name.upper() in ("UTC", "Z", "GMT", "UT", "ETC/UTC"):
        return "UTC"
    if offset := _OFFSET.fullmatch(name):
        hours, minutes = int(offset[2]), int(offset[3] or 0)
        if minutes > 59 or hours * 60 + minutes > 18 * 60:
            raise Refused(f'no time zone "{text}"; use an offset from -18:00 to +18:00')
        return f"{offset[1]}{hours:02}:{minutes:02}" if hours or minutes else "UTC"
    zones_by_name = {zone.lower(): zone for zone in sorted(available_timezones())}
    if (zone := zones_by_name.get(name.lower())) and _is_supported_by_polars(zone):
        return zone
    raise Refused(f'no time zone "{text}"; {_suggest_zone(name, zones_by_name)}')


def _is_supported_by_polars(zone: str) -> bool:
    try:
        pl.Series([0], dtype=pl.Datetime("us", "UTC")).dt.convert_time_zone(zone)
    except pl.exceptions.PolarsError:
        return False
    return True


def _suggest_zone(name: str, zones_by_name: dict[str, str]) -> str:
    import difflib

    candidates = {key: zone for key, zone in zones_by_name.items() if "/" in key}
    candidates |= {key.rpartition("/")[2]: zone for key, zone in candidates.items()}
    # The system's database can list files that are not zones, such as build/etc/localtime.
    for match in difflib.get_close_matches(name.lower().replace(" ", "_"), candidates, cutoff=0.8):
        if _is_supported_by_polars(candidates[match]):
            return f'did you mean "{candidates[match]}"?'
    return 'use a name such as "Europe/Berlin", an offset such as "+02:00", or "UTC"'


def get_fixed_offset_minutes(zone: str) -> int | None:
    """Return the UTC offset of the normalized `zone` in minutes, or None if it varies by date."""
    if zone[0] in "+-":
        return int(zone[0] + "1") * (int(zone[1:3]) * 60 + int(zone[4:]))
    return 0 if zone == "UTC" else None


def to_local_time(instant: pl.Expr, zone: str) -> pl.Expr:
    """Convert the UTC `instant` to a naive local time in `zone`."""
    if (minutes := get_fixed_offset_minutes(zone)) is None:
        return instant.dt.convert_time_zone(zone).dt.replace_time_zone(None)
    return instant.dt.replace_time_zone(None) + timedelta(minutes=minutes)


def convert_to_utc(naive_time: pl.Expr, zone: str) -> pl.Expr:
    """Convert `naive_time` in `zone` to UTC.

    As in java.time, a time in a DST gap or overlap uses the offset from before the transition.
    """
    zone = normalize_zone(zone)
    if (minutes := get_fixed_offset_minutes(zone)) is not None:
        return (naive_time - timedelta(minutes=minutes)).dt.replace_time_zone("UTC")

    def to_utc(local_time: pl.Expr) -> pl.Expr:
        zoned_time = local_time.dt.replace_time_zone(
            zone, ambiguous="earliest", non_existent="null"
        )
        return zoned_time.dt.convert_time_zone("UTC")

    return to_utc(naive_time).fill_null(to_utc(naive_time - _DAY) + _DAY)
