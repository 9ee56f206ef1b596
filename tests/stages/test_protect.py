from typing import ClassVar

import polars as pl
import pytest

import reshelve
from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    build_assign_stage,
    build_zip_bytes,
    get_column_by_path,
    get_flagged_paths,
)
from reshelve_stages import Protect, Trivial

pytestmark = pytest.mark.quick

FILES = {
    "Legal/Case 7/a.tmp": "1",
    "Legal/Case 70/b.tmp": "2",
    "caf\u00e9 [1].tmp": "3",
    "x/d.tmp": "4",
}


@pytest.mark.parametrize(
    ("paths", "expected_protected"),
    [
        (["Legal/Case 7"], {"Legal/Case 7/a.tmp"}),
        (["legal\\case 7\\"], {"Legal/Case 7/a.tmp"}),
        (["Legal/Case */?.tmp"], {"Legal/Case 7/a.tmp", "Legal/Case 70/b.tmp"}),
        (["cafe\u0301 [1].tmp", "d.tmp"], {"caf\u00e9 [1].tmp", "x/d.tmp"}),
        (["{source}/x/d.tmp"], {"x/d.tmp"}),
        (["{source}/x/*"], {"x/d.tmp"}),
    ],
)
def test_protection_overrides_later_skips(share, paths, expected_protected):
    run = share.put(FILES).run(
        Protect(paths=[path.format(source=share.source) for path in paths]), SKIP_TMP
    )
    assert get_flagged_paths(run, "isProtected") == set(share.delivered()) == expected_protected
    assert get_flagged_paths(run, "isTrivial") == set(FILES)
    assert not run.warnings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_file_supports_common_encodings(share, encoding):
    (share.folder / "hold.txt").write_bytes(
        '"x\\d.tmp"\r\n\r\n  caf\u00e9 [1].tmp \r\n'.encode(encoding)
    )
    share.put(FILES).run(Protect(file=share.folder / "hold.txt"), SKIP_TMP)
    assert set(share.delivered()) == {"x/d.tmp", "caf\u00e9 [1].tmp"}


def test_unmatched_entry_warns(share):
    run = share.put(FILES).tag(Protect(paths=["x", "share"]))
    assert run.warnings == ['protect: no document matches "share"']


def test_protected_duplicate_is_delivered_with_original(share):
    share.put({"a": "same", "b": "same", "c": "same"}, date=(2020, 1, 1))
    for _ in range(2):
        run = share.run(Protect(paths="c"), SKIP_DUPLICATES)
        assert set(share.delivered()) == {"a", "c"}
        assert get_column_by_path(run, "delivered_as") == {"a": None, "b": "a", "c": None}


def test_when_condition_protects_whole_series(share):
    series = build_assign_stage(series_id=pl.col("source_path").str.head(5))
    share.put(FILES).run(series, Protect(when=pl.col("name") == "a.tmp"), SKIP_TMP)
    assert set(share.delivered()) == {"Legal/Case 7/a.tmp", "Legal/Case 70/b.tmp"}


def test_protected_document_fails_blocking_filter(share):
    class Sensitive(Trivial):
        is_blocking_filter: ClassVar[bool] = True

    run = share.put({"a": "1", "b": "2"}).run(Protect(paths="a"), Sensitive(below=9, action="skip"))
    assert get_column_by_path(run) == {"a": "failed", "b": "skipped"}
    assert "requires manual review" in get_column_by_path(run, "reason")["a"]


def test_protect_after_skip_or_without_entries_is_refused(share):
    with pytest.raises(
        reshelve.Refused, match=r"stage 2 \(protect\): comes after stage 1 \(trivial\)"
    ):
        share.job(SKIP_TMP, Protect(paths="a"))
    with pytest.raises(reshelve.Refused, match=r"hold\.txt: cannot read the file"):
        share.job(Protect(file=share.folder / "hold.txt"))
    with pytest.raises(reshelve.Refused, match="no documents are selected"):
        Protect()


@pytest.mark.parametrize(
    ("when", "expected_remaining", "expected_reason"),
    [
        ("startsWith('#{rd.path}', '/Legal')", ["Legal/a", "stays"], "the document is protected"),
        (
            "'#{rd.mimetype}' == 'a/b'",
            ["Legal/a", "Sales/b", "stays"],
            "the document may be protected",
        ),
        (
            "'#{owner}' == 'nobody'",
            ["Legal/a", "Sales/b", "stays"],
            "the document may be protected",
        ),
    ],
)
def test_prune_evaluates_protect_condition_where_possible(
    share, when, expected_remaining, expected_reason
):
    share.put({"Legal/a": "1", "Sales/b": "2", "stays": "3"}).run(Protect(when=when))
    for removed_path in ("Legal/a", "Sales/b"):
        (share.source / removed_path).unlink()
    run = share.run(Protect(when=when), prune=True)
    assert sorted(share.delivered()) == expected_remaining
    assert f"such as Legal/a: kept, because {expected_reason}" in run.warnings[-1]


@pytest.mark.parametrize(
    ("when", "later_stage"),
    [
        ("endsWith('#{rd.filename}', '.zip')", {"type": "subfiles"}),
        (
            "#{modified} < toDate('2010-01-01')",
            {"type": "set", "field": "modified", "expression": "toDate('2020-01-01')"},
        ),
    ],
)
def test_prune_keeps_protected_output_that_does_not_match_condition(share, when, later_stage):
    share.put({"a.zip": build_zip_bytes({"in.txt": "1"})}, (2001, 1, 1)).put({"stays": "2"})
    share.run(Protect(when=when), later_stage)
    delivered_before = share.delivered()
    (share.source / "a.zip").unlink()
    run = share.run(Protect(when=when), later_stage, prune=True)
    assert share.delivered() == delivered_before
    assert "protected" in run.warnings[-1]
