from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest

import reshelve
from fixtures.support import get_column_by_path, get_flagged_paths
from reshelve.engine.state import resources
from reshelve_stages import Obsolete

pytestmark = pytest.mark.quick


def build_modified_frame(*times):
    return pl.DataFrame({"modified": times}, {"modified": pl.Datetime("us", "UTC")})


@pytest.mark.parametrize("before", ["2015-06-01", date(2015, 6, 1), "2015-06-01T02:00:00+02:00"])
def test_only_dates_before_cutoff_are_obsolete(before):
    cutoff = datetime(2015, 6, 1, tzinfo=UTC)
    tagged = build_modified_frame(cutoff - timedelta(microseconds=1), cutoff).pipe(
        Obsolete(before=before)
    )
    assert tagged["isObsolete"].to_list() == [True, False]
    assert tagged.select("obsoleteField", "obsoleteBefore").row(1) == ("Date Updated", "2015-06-01")


def test_age_is_measured_from_start_of_day():
    cutoff = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(
        weeks=2
    )
    tagged = build_modified_frame(cutoff - timedelta(seconds=1), cutoff).pipe(
        Obsolete(before="2 weeks")
    )
    assert tagged["isObsolete"].to_list() == [True, False]


def test_zero_future_and_missing_dates_are_doubtful_and_not_obsolete(share):
    for date_parts in [
        (1965, 1, 1),
        (1970, 1, 1),
        (1979, 12, 31, 23),
        (1980, 1, 1),
        (2099, 1, 1),
        (1985, 1, 1),
    ]:
        share.put({str(date_parts[0]): "x"}, date=date_parts)
    run = share.run(Obsolete(before="7 years", action="skip"))
    assert get_flagged_paths(run, "isObsolete") == {"1985"}
    assert (
        get_flagged_paths(run, "hasDoubtfulDate")
        == set(share.delivered())
        == {"1965", "1970", "1979", "1980", "2099"}
    )
    assert build_modified_frame(None).pipe(Obsolete(before="1 day"))["isObsolete"].to_list() == [
        False
    ]


def test_created_field_is_independent_of_modified(share):
    run = share.put({"a": "x"}, date=(1999, 1, 1)).tag(Obsolete(field="created", before="1 year"))
    assert get_column_by_path(run, "isObsolete") == {"a": False}
    assert get_column_by_path(run, "obsoleteField") == {"a": "Date Created"}


def test_next_day_rerun_rewrites_nothing_and_stores_no_rows(share, monkeypatch):
    options = {"output": {"include_unmapped": True}}
    first = share.put({"a": "x"}, date=(1999, 1, 1)).run(Obsolete(before="7 years"), **options)

    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    monkeypatch.setattr(resources, "datetime", Tomorrow)
    second = share.run(Obsolete(before="7 years"), **options)
    assert get_column_by_path(second) == {"a": "unchanged"}
    assert second.record.layers == first.record.layers
    cutoffs = [get_column_by_path(run, "obsoleteBefore")["a"] for run in (first, second)]
    assert cutoffs[0] < cutoffs[1]
    assert share.sql("SELECT fields['obsoleteBefore'][1] FROM documents ORDER BY run_id") == [
        (cutoff,) for cutoff in cutoffs
    ]


@pytest.mark.parametrize(
    "before",
    [
        "01/02/2024",
        "7",
        7,
        "7 yaers",
        "9999 years",
        "999999 years",
        "７ years",
        "0001-01-01T00:00+01:00",
    ],
)
def test_invalid_cutoff_is_refused(before):
    with pytest.raises(reshelve.Refused, match="before = "):
        Obsolete(before=before)
