"""Parsers for document timestamps. Each returns a UTC datetime, or None for invalid input."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_PDF_DATE = re.compile(r"(\d{4})(\d\d)?(\d\d)?(\d\d)?(\d\d)?(\d\d)?(?:([+-]\d\d)'?(\d\d)?)?")


def parse_iso_date(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return _to_utc(datetime.fromisoformat((text or "").strip()))
    return None


def _to_utc(timestamp: datetime) -> datetime | None:
    """Convert `timestamp` to UTC. Return None for the year 1601, which is Office's null date."""
    if timestamp.year <= 1601:
        return None
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def parse_pdf_date(text: str) -> datetime | None:
    if not (match := _PDF_DATE.search(text)):
        return None
    year, month, day, hour, minute, second, zone, zone_minutes = match.groups("")
    time = f"{hour or '00'}:{minute or '00'}:{second or '00'}{zone or '+00'}:{zone_minutes or '00'}"
    return parse_iso_date(f"{year}-{month or '01'}-{day or '01'}T{time}")


def parse_filetime(ticks: int) -> datetime | None:
    """Convert a Windows FILETIME, in 100 ns `ticks` since 1601, to a datetime."""
    # Outlook uses the year 4501 as a null date.
    if not 0 < ticks < 9 * 10**17:
        return None
    return _to_utc(datetime(1601, 1, 1, tzinfo=UTC) + timedelta(microseconds=ticks // 10))
