import shutil

import polars as pl
import pytest

import reshelve
from fixtures.faults import build_faulty_job, count_fault_calls
from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    TINY_LIMITS,
    build_assign_stage,
    get_column_by_path,
    get_flagged_paths,
)
from reshelve_stages import Duplicates

JOB = {**SKIP_DUPLICATES, "scope": "job"}
ENTERPRISE = {**SKIP_DUPLICATES, "scope": "enterprise"}


def test_duplicates_reference_original(share):
    share.put({"a": "same", "b": "same", "c": "same", "d": "diff"}, date=(2020, 1, 1))
    run = share.tag(Duplicates())
    id_a, id_b = str(share.source / "a"), str(share.source / "b")
    assert get_column_by_path(run, "isDuplicate") == {"a": False, "b": True, "c": True, "d": False}
    assert get_column_by_path(run, "baseParentID") == {"a": None, "b": id_a, "c": id_a, "d": None}
    assert get_column_by_path(run, "duplicationParentID") == {
        "a": None,
        "b": id_a,
        "c": f"{id_a},{id_b}",
        "d": None,
    }
    assert get_column_by_path(run, "duplicationScope") == {
        "a": None,
        "b": "run",
        "c": "run",
        "d": None,
    }
    assert get_column_by_path(run, "duplicationCriteria")["c"] == "content_hash"


@pytest.mark.parametrize(
    ("options", "original"),
    [
        ({}, "z/deep/old"),
        ({"keep": "newest"}, "m/new"),
        ({"keep": "shortest_path"}, "y"),
        ({"keep": "first"}, "a/long name"),
        ({"prefer": ["nothing", "m", "y"]}, "m/new"),
    ],
)
def test_keep_and_prefer_select_original(share, options, original):
    for year, name in enumerate(["z/deep/old", "y", "a/long name", "m/new"], 2010):
        share.put({name: "same"}, date=(year, 1, 1))
    run = share.run({**SKIP_DUPLICATES, **options})
    assert (
        set(share.delivered())
        == set(get_column_by_path(run, "delivered_as").values()) - {None}
        == {original}
    )


@pytest.mark.parametrize("action", ["audit", "skip"])
def test_original_is_stable_when_preferred_copy_is_added(share, action):
    share.put({"b": "same"}).run(Duplicates(action=action))
    run = share.put({"a": "same"}, date=(2001, 1, 1)).run(Duplicates(action=action))
    assert get_flagged_paths(run, "isDuplicate") == {"a"}
    assert get_column_by_path(run)["b"] == "unchanged"


def test_large_files_differing_in_last_byte_are_distinct(share):
    prefix = b"x" * 200_000
    run = share.put(
        {"a": prefix + b"1", "b": prefix + b"2", "c": prefix + b"1", "d": b"y" + prefix}
    ).tag(Duplicates(keep="first"))
    assert get_flagged_paths(run, "isDuplicate") == {"c"}
    assert get_column_by_path(run, "content_hash")["d"] is None


def test_file_with_unique_size_is_not_read(share):
    share.put({"a": "1", "b": "22", "c": "33"})
    build_faulty_job(share, "source", "read", "", "wait", Duplicates(), output=False).run()
    assert count_fault_calls(share) == 2


def test_empty_and_unreadable_files_are_not_duplicates(share):
    share.put({"e1": "", "e2": "", "bad1": "same", "bad2": "same", "good": "same"})
    run = build_faulty_job(share, "source", "read", "bad", "EACCES", SKIP_DUPLICATES).run()
    assert set(share.delivered()) == {"e1", "e2", "good"}
    assert [get_column_by_path(run)[name] for name in ("bad1", "bad2")] == ["failed", "failed"]


@pytest.mark.parametrize(
    ("compare", "expected"),
    [
        ("Document Type", {"b/x.pdf", "b/y.pdf"}),
        ("source_id", set()),
        ("uri", set()),
        ("version_id", {"b/x.pdf"}),
        ("Version Series Id", {"b/y.pdf", "b/z"}),
        ("#{rd.filename}", {"b/x.pdf"}),
        (["name", "content_hash"], set()),
        (["left", "right"], set()),
        ("nothing", set()),
    ],
)
def test_compare_accepts_other_criteria(share, compare, expected):
    share.put({"a/x.pdf": "1", "b/x.pdf": "2", "b/y.pdf": "1", "b/z": "4", "c": "5"})
    split = pl.int_range(pl.len()).cast(pl.Int64) % 5
    fields = build_assign_stage(
        version_id=pl.col("name"),
        series_id=pl.col("path"),
        left=pl.lit("a,b,c").str.head(split + 1),
        right=pl.lit("a,b,c,d,e").str.slice(split + 1)
        + pl.col("id").str.len_chars().cast(pl.String),
        nothing=pl.lit(None, pl.String),
    )
    assert (
        get_flagged_paths(
            share.tag(fields, Duplicates(compare=compare, keep="first")), "isDuplicate"
        )
        == expected
    )


def test_parent_id_list_is_bounded_for_large_group():
    row_count = 100_000
    names = pl.int_range(row_count, eager=True).cast(pl.String)
    frame = pl.DataFrame({"id": names, "source_path": names}).with_columns(
        size=pl.lit(1, pl.Int64), content_hash=pl.lit("h")
    )
    tagged = frame.pipe(Duplicates(action="skip"))
    assert tagged["isDuplicate"].sum() == tagged["outcome"].count() == row_count - 1
    assert tagged["duplicationParentID"].str.len_bytes().max() == len("0,1,2,3,4")


@pytest.mark.parametrize("stages", [(SKIP_DUPLICATES, SKIP_TMP), (SKIP_TMP, SKIP_DUPLICATES)])
def test_copy_replaces_skipped_original(share, stages):
    share.put({"Backup/x.tmp": "same"}, date=(2001, 1, 1))
    share.put(
        {"Contracts/signed.pdf": "same", "Other/signed.pdf.bak": "same", "y.tmp": "same"},
        date=(2020, 1, 1),
    )
    for outcome in ("written", "unchanged"):
        run = share.run(*stages, output={"include_unmapped": True})
        assert set(share.delivered()) == {"Contracts/signed.pdf"}
        assert get_column_by_path(run)["Contracts/signed.pdf"] == outcome
        assert get_column_by_path(run, "stage")["Backup/x.tmp"] == "trivial"
        assert (
            get_column_by_path(run, "delivered_as")["Other/signed.pdf.bak"]
            == "Contracts/signed.pdf"
        )
        assert ("Contracts/signed.pdf" in get_flagged_paths(run, "isDuplicate")) == (
            stages[0] == SKIP_DUPLICATES
        )


@pytest.mark.parametrize("blocked_count", [1, 3, 14])
def test_copy_replaces_unwritable_original(share, blocked_count):
    names = [f"{n:02}" for n in range(blocked_count + 2)]
    share.put(dict.fromkeys(names, "same"), date=(2020, 1, 1)).out.mkdir()
    for name in names[:blocked_count]:
        (share.out / name).write_text("somebody else's")
    run = share.run(SKIP_DUPLICATES)
    assert [get_column_by_path(run)[name] for name in names[: blocked_count + 1]] == [
        "failed"
    ] * blocked_count + ["written"]
    assert (share.out / names[blocked_count]).read_text() == "same"
    assert (
        blocked_count > 8
        or get_column_by_path(run, "delivered_as")[names[-1]] == names[blocked_count]
    )


def test_original_is_skipped_after_fallback_copy_was_delivered(share):
    share.put({"a": "same", "b": "same"}, date=(2020, 1, 1))
    build_faulty_job(share, "output", "write", "/0/a", "EACCES", SKIP_DUPLICATES).run()
    run = share.run(SKIP_DUPLICATES)
    assert set(share.delivered()) == {"b"}
    assert get_column_by_path(run, "delivered_as")["a"] == "b"


def test_two_duplicate_stages_reference_only_delivered_copies(share):
    share.put({"1/x": "A", "2/y": "B", "3/x": "B", "4/y": "A", "0.tmp": "A"}, date=(2020, 1, 1))
    by_name = {**SKIP_DUPLICATES, "compare": "name"}
    run = share.run(SKIP_DUPLICATES, by_name, SKIP_TMP, sizes=TINY_LIMITS)
    skipped = {
        source_path
        for source_path, stage in get_column_by_path(run, "stage").items()
        if stage and stage.startswith("dup")
    }
    assert skipped
    assert {get_column_by_path(run, "delivered_as")[path] for path in skipped} <= set(
        share.delivered()
    )


def test_fail_action_fails_copies_and_fail_job_writes_nothing(share):
    share.put({"a": "same", "b": "same"}, date=(2020, 1, 1))
    with pytest.raises(reshelve.Stopped, match="such as b: a duplicate of a") as exception_info:
        share.run(Duplicates(action="fail_job"))
    assert get_column_by_path(exception_info.value.run) == {"a": "pending", "b": "failed"}
    assert not share.out.exists()
    assert get_column_by_path(share.run(Duplicates(action="fail"))) == {
        "a": "written",
        "b": "failed",
    }


def test_scans_and_dry_runs_are_not_deliveries(share):
    share.put({"a": "1", "b": "1", "c": "2"}, date=(2020, 1, 1))
    reshelve.scan(share.source)
    share.run(ENTERPRISE, dry_run=True)
    share.run(ENTERPRISE, name="trial", output={"path": share.folder / "trial"}, dry_run=True)
    share.run(ENTERPRISE)
    assert set(share.delivered()) == {"a", "c"}


@pytest.mark.parametrize("stage", [JOB, ENTERPRISE])
def test_file_is_not_duplicate_of_own_delivery(share, stage):
    share.put({"a": "1", "b": "2"}).run(stage)
    run = share.run(stage)
    assert not get_flagged_paths(run, "isDuplicate")
    assert set(get_column_by_path(run).values()) == {"unchanged"}


@pytest.mark.parametrize("stage", [SKIP_DUPLICATES, JOB, ENTERPRISE])
@pytest.mark.parametrize("change", ["edited", "removed"])
def test_copy_is_promoted_when_original_is_edited_or_removed(share, stage, change):
    share.put({"a": "same", "b": "same", "c": "same"}, date=(2020, 1, 1)).run(stage)
    share.put({"a": "edit"}) if change == "edited" else (share.source / "a").unlink()
    for outcome in ("written", "unchanged"):
        run = share.run(stage)
        assert get_column_by_path(run)["b"] == outcome
        assert get_column_by_path(run, "delivered_as")["c"] == "b"


@pytest.mark.parametrize("compare", ["content_hash", "ref"])
def test_job_scope_includes_files_removed_from_source(share, compare):
    stages = build_assign_stage(ref=pl.col("size")), {**JOB, "compare": compare}
    share.put({"monday": "same"}).run(*stages)
    (share.source / "monday").unlink()
    share.put({"tuesday": "same", "other": "different"})
    for _ in range(2):
        run = share.run(*stages)
        assert get_column_by_path(run, "delivered_as") == {"tuesday": "monday", "other": None}
        assert get_column_by_path(run, "baseParentID")["tuesday"] == str(share.source / "monday")
    share.run(*stages, prune=True)
    assert set(share.delivered()) == {"tuesday", "other"}


@pytest.mark.parametrize("change", ["kept", "consumed", "deleted", "edited"])
def test_other_job_delivery_counts_only_while_intact(share, change):
    share.put({"one/a": "same", "two/b": "same"})
    first_output = share.folder / "first"
    share.run(
        name="one",
        source={"path": share.source / "one"},
        output={"path": first_output, "consumed": change == "consumed"},
    )
    second_job = {"name": "two", "source": {"path": share.source / "two"}}
    assert get_column_by_path(share.run(ENTERPRISE, **second_job)) == {"b": "skipped"}
    if change in ("consumed", "deleted"):
        shutil.rmtree(first_output)
    elif change == "edited":
        (first_output / "a").write_text("SAME")
    run = share.run(ENTERPRISE, **second_job)
    expected = {"kept": str(first_output / "a"), "consumed": str(first_output / "run-0001/a")}.get(
        change
    )
    assert get_column_by_path(run, "delivered_as") == {"b": expected}
    assert get_column_by_path(run) == {"b": "skipped" if expected else "written"}
    assert get_column_by_path(share.run(JOB, **second_job, dry_run=True))["b"] != "skipped"
