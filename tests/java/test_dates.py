import random
from datetime import datetime, timedelta

import polars as pl
import pytest

from fixtures.support import to_timestamp
from reshelve.errors import Refused
from reshelve.java.dates.pattern import DatePattern, convert_to_utc, normalize_zone
from reshelve.java.dates.zone_names import NAMES_BY_ZONE

VALUE = pl.col("value")
INSTANT = (VALUE * 1000).cast(pl.Datetime("us", "UTC"))
FIXED_OFFSET_ZONES = ["UTC", "+05:30", "-00:45", "+14:00"]
REGIONAL_ZONES = ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"]
PARSABLE_PATTERNS = [
    *("yyyy-MM-dd", "yyyyMMddHHmmssSSS", "yyyy-MM-dd'T'kk:mm:ss.SSSXXX", "M/d/yy h:mm a"),
    *("EEE, d MMM yyyy HH:mm:ss Z", "EEE MMM dd HH:mm:ss zzz yyyy", "EEEE, MMMM d, y G", "HHmm"),
    *("yyyy.DDD KK:mm a X", "ddMMMyy", "u dd.LL.yyyy hh 'o''clock' XX", "H a", "yyMMdd", "s.S"),
    *("yyyy年M月d日 zzzz", "MM-dd", "LLLL yyy", "yyyy a"),
]


def evaluate_on_values(values, expression, dtype):
    frame = pl.DataFrame({"value": values}, schema={"value": dtype})
    return frame.select(expression).to_series().to_list()


def generate_epoch_milliseconds(rng, first_year, last_year, count):
    low, high = (
        int(to_timestamp(first_year, 1, 3)) * 1000,
        int(to_timestamp(last_year, 12, 29)) * 1000,
    )
    return [rng.randrange(low, high) for _ in range(count)]


def find_mismatches(queries, java_results, evaluate):
    return [
        (pattern, zone, value, actual, expected_value)
        for (_, pattern, zone, values), expected_values in zip(queries, java_results, strict=True)
        for value, actual, expected_value in zip(
            values, evaluate(pattern, zone, values), expected_values, strict=True
        )
        if actual != expected_value
    ]


def format_values(pattern, zone, values):
    return evaluate_on_values(values, DatePattern(pattern).format(INSTANT, zone), pl.Int64)


def parse_values(pattern, zone, values):
    return evaluate_on_values(
        values, DatePattern(pattern).parse(VALUE, zone).dt.epoch("ms"), pl.String
    )


def test_formatting_matches_java(java):
    rng = random.Random(1)
    patterns = ["|".join(letter * n for letter in "GyYMLwWDdFEuaHkKhmsSZ") for n in range(1, 6)]
    patterns += ["X XX XXX", "''", "'a''b' '''' {}", "'at' ''H''", ""]
    new_years = [
        int(to_timestamp(year, 1, 1) + day_offset * 86400) * 1000
        for year in range(2015, 2027)
        for day_offset in range(-7, 7)
    ]
    pre_epoch_instants = [-62_135_596_800_001, -63_000_000_000_000, -1]
    queries = [("format", "G yyyy yy-MM-dd HH:mm:ss.SSS", "UTC", pre_epoch_instants)]
    for zone in FIXED_OFFSET_ZONES + REGIONAL_ZONES:
        values = new_years + generate_epoch_milliseconds(rng, 1920, 2036, 100)
        values += (
            generate_epoch_milliseconds(rng, 1, 9999, 100) if zone in FIXED_OFFSET_ZONES else []
        )
        queries += [("format", pattern, zone, values) for pattern in patterns]
    recent_instants = generate_epoch_milliseconds(rng, 1997, 2036, 20)
    queries += [
        ("format", "z zzzz", zone, recent_instants)
        for zone in [*FIXED_OFFSET_ZONES, *NAMES_BY_ZONE]
    ]
    for _ in range(200):
        tokens = [rng.choice("GyYMLwWDdFEuaHkKhmsSZ-: é") * rng.randint(1, 4) for _ in range(4)]
        queries.append(
            (
                "format",
                "".join(tokens),
                rng.choice(FIXED_OFFSET_ZONES + REGIONAL_ZONES),
                recent_instants,
            )
        )
    assert find_mismatches(queries, java(queries), format_values) == []


def mutate_text(rng, text):
    """Return `text` with at most one random character inserted, replaced or deleted."""
    index = rng.randrange(len(text))
    inserted = rng.choice(
        ["", " ", rng.choice("0123456789"), rng.choice("0123"), text[index].swapcase()]
    )
    return text[:index] + inserted + text[index + rng.randrange(2) :]


def build_parse_queries(seed):
    rng = random.Random(seed)
    queries = []
    for pattern in PARSABLE_PATTERNS:
        for zone in ("UTC", "-03:30", "America/New_York", "Europe/Berlin"):
            texts = format_values(pattern, zone, generate_epoch_milliseconds(rng, 1985, 2036, 25))
            if "/" not in zone:
                texts += [mutate_text(rng, text) for text in texts * 8]
            queries.append(("parse", pattern, zone, [*texts, "", "x"]))
    return queries


def is_intentionally_stricter(pattern, zone, text, actual, java_result):
    """Return whether `text` is rejected for a year after 9999 or a space in adjacent numbers."""
    has_inner_space = pattern.isalpha() and " " in text.lstrip()
    return actual is None and (has_inner_space or java_result > to_timestamp(9999, 12, 31) * 1000)


def test_parsing_matches_non_lenient_java(java):
    days = ["2024-02-29", "2023-02-29", "2024-13-01", "2024-1-2", "24-01-02", "0000-01-01"]
    days += ["1582-10-10", "2024-04-31", " 2024- 01-02", "2024-01-02 ", "2024-01-" + "9" * 30]
    names = ["UTC", "gmt", "GMT+2:00", "GMT-05:30", "+0200", "+02:00", "PST", "EDT", "CEST", "Z"]
    names += ["Pacific Daylight Time", "+1500", "GMT+2", "JST", "AEST", "NZDT", "WET", "CST"]
    queries = [
        ("parse", "yyyy-MM-dd", "UTC", days),
        ("parse", "kk", "UTC", ["00", "01", "24", "25"]),
        ("parse", "yy", "UTC", ["00", "5", "99", "123", "2024"]),
        ("parse", "yyyy z", "UTC", [f"2024 {name}" for name in names]),
        *build_parse_queries(2),
    ]
    mismatches = find_mismatches(queries, java(queries), parse_values)
    assert [mismatch for mismatch in mismatches if not is_intentionally_stricter(*mismatch)] == []


def test_dst_gaps_and_overlaps_resolve_as_in_java_time(java):
    days = [(2024, 3, 31), (2024, 10, 27), (2024, 3, 10), (2024, 11, 3), (2024, 10, 6)]
    days += [(2024, 4, 7), (2011, 12, 30), (1880, 1, 1), (2090, 7, 1)]
    starts = [datetime.fromisoformat("{}-{:02}-{:02}".format(*day)) for day in days]
    texts = [
        (start + timedelta(minutes=15 * n)).isoformat() for start in starts for n in range(100)
    ]
    queries = [
        ("local", "", zone, texts)
        for zone in [*FIXED_OFFSET_ZONES, *REGIONAL_ZONES, "Pacific/Apia"]
    ]
    java_results = java(queries)

    def convert_values(_, zone, values):
        naive = VALUE.str.to_datetime(time_unit="us")
        return evaluate_on_values(values, convert_to_utc(naive, zone).dt.epoch("ms"), pl.String)

    def parse_local_times(_, zone, values):
        return parse_values("yyyy-MM-dd'T'HH:mm:ss", zone, values)

    assert find_mismatches(queries, java_results, convert_values)[:5] == []
    assert find_mismatches(queries, java_results, parse_local_times)[:5] == []


@pytest.mark.parametrize("zone", ["UTC", "+05:30", "Europe/Berlin"])
@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_nulls_propagate_and_literals_broadcast(zone, engine):
    pattern = DatePattern("yyyy MMM")
    expressions = {
        "moment": pattern.parse(VALUE, zone),
        "text": DatePattern("'x'Z").format(pattern.parse(VALUE, zone), zone),
        "same": pattern.format(pattern.parse(pl.lit("2024 May"), zone), zone),
    }
    for row_count in (0, 2):
        frame = pl.LazyFrame({"value": [None] * row_count}, schema={"value": pl.String})
        result = frame.with_columns(**expressions).collect(engine=engine)
        assert result.rows() == [(None, None, None, "2024 May")] * row_count
        assert result.schema["moment"] == pl.Datetime("us", "UTC")


@pytest.mark.parametrize(
    ("text", "zone"),
    [
        *[("Z", "UTC"), ("utc", "UTC"), ("-00:00", "UTC"), ("+2", "+02:00"), ("UTC+2", "+02:00")],
        *[("-0530", "-05:30"), ("GMT-05:00", "-05:00"), ("europe/berlin", "Europe/Berlin")],
    ],
)
def test_zones_are_normalised(text, zone):
    assert normalize_zone(text) == zone == normalize_zone(zone)


@pytest.mark.parametrize(
    ("text", "expected_hint"),
    [("Berlin", "Europe/Berlin"), ("+25", "-18:00"), ("", "such as"), ("localtime", "such as")],
)
def test_unknown_zone_error_includes_a_hint(text, expected_hint):
    with pytest.raises(Refused, match=expected_hint):
        normalize_zone(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yyyy-MM-ddTHH", "position 11: T is not a pattern letter; write 'T'"),
        ("HH 'h", "position 4: unterminated quote"),
        ("XXXX", "X, XX or XXX"),
        ("y" * 201, "exceeds the limit of 200"),
    ],
)
def test_invalid_pattern_is_rejected(text, message):
    with pytest.raises(Refused, match=message):
        DatePattern(text)


@pytest.mark.parametrize(
    "text", ["YYYY-MM-dd", "yyyy-MM-DD", "yyyy-mm-dd HH:mm", "y w", "E", "'x'", "", "d0"]
)
def test_format_only_pattern_is_rejected_for_parsing(text):
    DatePattern(text).format(INSTANT)
    with pytest.raises(Refused, match="position"):
        DatePattern(text).parse(VALUE)


def test_formatting_an_unknown_zone_name_is_rejected():
    with pytest.raises(Refused, match="use XXX"):
        DatePattern("z").format(INSTANT, "Asia/Kathmandu")
