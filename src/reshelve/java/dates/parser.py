"""Parses text to instants, as a non-lenient SimpleDateFormat does."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

import polars as pl

from reshelve.java.dates import time_zones, zone_names
from reshelve.java.dates.fields import DAYS, MONTHS, Field

#: Maps each pattern letter to the canonical letter for the same calendar field.
_CANONICAL_LETTERS = {"L": "M", "u": "E", "k": "H", "K": "H", "h": "H", "Z": "z", "X": "z"}
_VALID_RANGES = {
    "y": (1, 9999),
    "M": (1, 12),
    "L": (1, 12),
    "D": (1, 366),
    "d": (1, 31),
    "u": (1, 7),
    "H": (0, 23),
    "k": (1, 24),
    "K": (0, 11),
    "h": (1, 12),
    "m": (0, 59),
    "s": (0, 59),
    "S": (0, 999),
}
_TEXT_VALUES = {"M": MONTHS, "E": DAYS, "a": ("AM", "PM"), "G": ("AD", "Anno Domini")}
_HOURS_REGEX, _MINUTES_REGEX = "(?:[01][0-9]|2[0-3])", "[0-5][0-9]"


def _get_field_key(field: Field) -> str:
    return _CANONICAL_LETTERS.get(field.letter, field.letter)


def _pair_with_next(parts: Sequence[Field | str]) -> Iterator[tuple[Field | str, Field | str]]:
    return zip(parts, [*parts[1:], ""], strict=False)


def iter_pattern_errors(parts: Sequence[Field | str]) -> Iterator[tuple[int, str]]:
    """Yield the position and error message of each reason why `parts` cannot be used to parse."""
    keys = [_get_field_key(part) for part in parts if isinstance(part, Field)]
    if not keys:
        yield 0, "the pattern has no date fields; use a pattern such as yyyy-MM-dd"
    seen_keys = set()
    for part, next_part in _pair_with_next(parts):
        if isinstance(part, str):
            continue
        letter, key, position = part.letter, _get_field_key(part), part.position
        if letter == "Y":
            yield position, "Y is the week-based year, which cannot be parsed; use y for the year"
        elif letter in "wWF":
            yield position, f"{letter} is a week number, which cannot be parsed; use M and d"
        elif key in seen_keys:
            yield (
                position,
                f"{letter} duplicates an earlier field; M is the month, m the minute",
            )
        elif letter == "D" and {"M", "d"} & set(keys):
            yield (
                position,
                "D is the day of the year, which conflicts with M and d; use d for the day",
            )
        elif key == "E" and not {"d", "D"} & set(keys):
            yield position, "a day of the week does not determine a date; add d"
        elif part.is_number and isinstance(next_part, str) and next_part[:1].isdecimal():
            yield (
                position,
                "a literal digit after a numeric field is ambiguous; replace it with a field",
            )
        seen_keys.add(key)


def parse_instant(parts: Sequence[Field | str], text: pl.Expr, zone: str) -> pl.Expr:
    """Parse `text` with the pattern `parts` to a UTC datetime. The default time zone is `zone`."""
    fields = {_get_field_key(part): part for part in parts if isinstance(part, Field)}
    regex = "".join(
        _build_part_regex(part, next_part, zone) for part, next_part in _pair_with_next(parts)
    )
    values = {f"value_{key}": _parse_field(field, zone) for key, field in fields.items()}
    local_time = pl.field("local")
    if "z" in fields:
        instant = (local_time - pl.field("value_z") * timedelta(minutes=1)).dt.replace_time_zone(
            "UTC"
        )
    else:
        instant = time_zones.convert_to_utc(local_time, zone)
    # As struct fields, the match and each later step are evaluated once.
    return (
        text.cast(pl.String)
        .str.extract_groups(rf"\A{regex}\z")
        .struct.with_fields(**values)
        .struct.with_fields(year=_resolve_year(fields))
        .struct.with_fields(local=_build_local_time(fields))
        .struct.with_fields(instant=pl.when(_is_consistent(fields)).then(instant))
        .struct.field("instant")
    )


def _escape_literal(text: str) -> str:
    return "".join(rf"\U{ord(character):08x}" for character in text)


def _build_alternation(words: Iterable[str]) -> str:
    return "(?i-u:" + "|".join(sorted(words, key=lambda word: (-len(word), word))) + ")"


def _get_text_values(key: str) -> dict[str, int]:
    """Map each uppercase name of the text field `key` to its 1-based number."""
    full_names = {word.upper(): number for number, word in enumerate(_TEXT_VALUES[key], 1)}
    return full_names | {word[:3]: number for word, number in full_names.items() if key in "ME"}


def _build_part_regex(part: Field | str, next_part: Field | str, zone: str) -> str:
    if isinstance(part, str):
        return _escape_literal(part)
    key, length = _get_field_key(part), part.length
    if part.is_number and isinstance(next_part, Field) and next_part.is_number:
        # The letter count matters only for adjacent numeric fields. It includes leading whitespace.
        alternatives = (
            rf"[ \t]{{{space_count}}}[0-9]{{{length - space_count}}}"
            for space_count in range(length)
        )
        return f"(?<{key}>{'|'.join(alternatives)})"
    if part.is_number:
        regex = "[0-9]+"
    elif part.letter == "X":
        regex = f"Z|[+-]{_HOURS_REGEX}" + ("", _MINUTES_REGEX, f":{_MINUTES_REGEX}")[length - 1]
    elif key == "z":
        names = _build_alternation(zone_names.get_offsets_by_name(zone))
        gmt = f"(?i-u:GMT)[+-](?:{_HOURS_REGEX}|[0-9]):{_MINUTES_REGEX}"
        return rf"(?<{key}>{gmt}|[ \t]*(?:[+-]{_HOURS_REGEX}{_MINUTES_REGEX}|{names}))"
    else:
        # Java skips whitespace before a number or a zone, but not before a text field.
        return f"(?<{key}>{_build_alternation(_get_text_values(key))})"
    return rf"[ \t]*(?<{key}>{regex})"


def _parse_field(field: Field, zone: str) -> pl.Expr:
    """Return the integer value of `field`, or null if it is out of range."""
    key = _get_field_key(field)
    text = pl.field(key)
    if key == "z":
        return _parse_offset(text, zone)
    if not field.is_number:
        words = _get_text_values(key)
        return text.str.to_uppercase().replace_strict(words, default=None, return_dtype=pl.Int64)
    number = text.str.strip_chars_start(" \t").cast(pl.Int64, strict=False)
    in_range = number.is_between(*_VALID_RANGES[field.letter])
    return pl.when(in_range | _is_short_year(field) if key == "y" else in_range).then(number)


def _parse_offset(text: pl.Expr, zone: str) -> pl.Expr:
    """Return the offset or zone name `text` as minutes east of UTC, or null if it is invalid."""
    digits = text.str.replace_all("[^0-9]", "")
    number = digits.cast(pl.Int64, strict=False)
    hours_only = digits.str.len_bytes() == 2
    absolute_minutes = (
        pl.when(hours_only).then(number * 60).otherwise(number // 100 * 60 + number % 100)
    )
    minutes = (
        pl.when(text.str.contains("-", literal=True))
        .then(-absolute_minutes)
        .otherwise(absolute_minutes)
    )
    names = zone_names.get_offsets_by_name(zone) | {"Z": 0}
    name = text.str.strip_chars_start(" \t").str.to_uppercase()
    named_offset = name.replace_strict(names, default=None, return_dtype=pl.Int64)
    return pl.when(minutes.is_between(-13 * 60, 14 * 60)).then(minutes).otherwise(named_offset)


def _get_field_value(fields: dict[str, Field], key: str, default: int) -> pl.Expr:
    return pl.field(f"value_{key}") if key in fields else pl.lit(default, pl.Int64)


def _is_short_year(field: Field) -> pl.Expr:
    digits = pl.field("y").str.strip_chars_start(" \t")
    return digits.str.len_bytes() == 2 if field.length <= 2 else pl.lit(False)


def _resolve_year(fields: dict[str, Field]) -> pl.Expr:
    year = _get_field_value(fields, "y", 1970)
    if "y" not in fields or fields["y"].length > 2:
        return year
    # A two-digit year resolves to a date from 80 years ago to 20 years ahead.
    today = datetime.now(UTC)
    first_year = today.year - 80
    if "D" in fields:
        is_before_cutoff = _get_field_value(fields, "D", 1) <= today.timetuple().tm_yday
    else:
        month_and_day = _get_field_value(fields, "M", 1) * 100 + _get_field_value(fields, "d", 1)
        is_before_cutoff = month_and_day <= today.month * 100 + today.day
    century_start = first_year + is_before_cutoff.cast(pl.Int64)
    return (
        pl.when(_is_short_year(fields["y"]))
        .then(century_start + (year - century_start) % 100)
        .otherwise(year)
    )


def _build_local_time(fields: dict[str, Field]) -> pl.Expr:
    """Compute the naive datetime arithmetically, since Polars raises for a date like 30
    February.
    """
    # Counting years from March puts the leap day last.
    months = pl.field("year") * 12 + _get_field_value(fields, "M", 1) - 3
    year, month = months // 12, months % 12
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719_469
    days += _get_field_value(fields, "D" if "D" in fields else "d", 1)
    hour = _get_field_value(fields, "H", 0) % 24
    if "H" not in fields or fields["H"].letter in "hK":
        hour = hour % 12 + (_get_field_value(fields, "a", 1) - 1) * 12
    seconds = ((days * 24 + hour) * 60 + _get_field_value(fields, "m", 0)) * 60 + _get_field_value(
        fields, "s", 0
    )
    return ((seconds * 1000 + _get_field_value(fields, "S", 0)) * 1000).cast(pl.Datetime("us"))


def _is_consistent(fields: dict[str, Field]) -> pl.Expr:
    """Return whether the computed local time reproduces the parsed `fields`."""
    local_time = pl.field("local").dt
    derived_values = {
        "d": local_time.day(),
        "D": local_time.ordinal_day(),
        "E": local_time.weekday(),
        "a": local_time.hour() // 12 + 1,
    }
    checks = [
        value == pl.field(f"value_{key}") for key, value in derived_values.items() if key in fields
    ]
    return pl.all_horizontal(pl.field(next(iter(fields))).is_not_null(), *checks)
