import os
import shutil

import polars as pl
import pytest

import reshelve
from fixtures.faults import build_faulty_job, count_fault_calls
from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    SUFFIX,
    build_assign_stage,
    get_column_by_path,
    read_file_tree,
    run_cli,
    stat_tree,
)

pytestmark = pytest.mark.quick

FILES = {"a": "1", "d/b": "22", "d/c.tmp": "333"}
TEN_FILES = {f"d/{n}": str(n) for n in range(10)}


def test_rerun_reads_and_writes_nothing(share):
    stages = SKIP_DUPLICATES, {"type": "hash", "algorithm": "md5"}
    first = share.put({**FILES, "copy": "22"}).run(*stages)
    before = stat_tree(share.out)
    second = build_faulty_job(share, "source", "read", "", "wait", *stages).run()
    assert count_fault_calls(share) == 0
    assert stat_tree(share.out) == before
    assert get_column_by_path(second, "content_hash") == get_column_by_path(first, "content_hash")
    assert second.count("unchanged") == first.count("written")
    assert share.changes() == []


def test_delta_detects_old_added_file_rename_and_edit_with_same_mtime(share):
    share.put({**FILES, "gone": "4444"}, date=(2020, 1, 1)).run()
    share.put({"old": "2009"}, date=(2009, 1, 1)).put({"a": "9"}, date=(2020, 1, 1))
    (share.source / "d/b").rename(share.source / "renamed")
    (share.source / "gone").unlink()
    run = share.run()
    assert get_column_by_path(run) == {
        "a": "written",
        "old": "written",
        "renamed": "written",
        "d/c.tmp": "unchanged",
    }
    assert share.changes("moved_to", "left_in_output") == [
        ("added", "old", None, None),
        ("changed", "a", None, None),
        ("moved", "d/b", "renamed", "d/b"),
        ("removed", "gone", None, "gone"),
    ]
    assert share.delivered().keys() == {"a", "old", "renamed", "d/c.tmp", "d/b", "gone"}
    assert share.delivered()["a"] == b"9"


def test_copied_and_deleted_file_is_detected_as_move(share):
    share.put(FILES).run()
    (share.source / "a").unlink()
    share.put({"e/z": "1"}).run()
    assert share.changes("moved_to") == [("moved", "a", "e/z")]


def test_changed_mapping_rewrites_only_sidecars(share):
    share.put(FILES).run()
    before = (share.out / "a").stat()
    mappings = [{"source": "owner", "target": "cm:owner"}]
    run = build_faulty_job(share, "source", "read", "", "wait", mappings=mappings).run()
    assert set(get_column_by_path(run).values()) == {"written"}
    assert get_column_by_path(run, kind="folder") == {"d": "unchanged"}
    assert count_fault_calls(share) == 0
    assert (share.out / "a").stat().st_ctime_ns == before.st_ctime_ns
    assert "cm:owner" in share.sidecar("a")


def test_ctime_change_causes_one_read_and_no_write(share):
    share.put(FILES).run()
    os.link(share.source / "a", share.folder / "elsewhere")
    for expected_reads in (1, 0):
        run = build_faulty_job(share, "source", "read", "", "wait").run()
        assert (get_column_by_path(run)["a"], count_fault_calls(share), share.changes()) == (
            "unchanged",
            expected_reads,
            [],
        )


@pytest.mark.parametrize("deleted_path", ["", "d", "d/b", "d/b" + SUFFIX, "d" + SUFFIX, "e"])
def test_missing_output_files_are_restored(share, deleted_path):
    share.put({**FILES, "e": None}).run()
    before, path = read_file_tree(share.out), share.out / deleted_path
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    run = share.run()
    assert read_file_tree(share.out) == before
    assert run.count("written") == {"": 5, "d": 3}.get(deleted_path, 1)
    assert share.verify().ok


def test_modified_output_file_is_not_replaced(share):
    share.put(FILES).run()
    (share.out / "a").write_text("edited in the output")
    run = share.put({"a": "edited at the source"}).run()
    assert "modified after this job wrote it" in get_column_by_path(run, "reason")["a"]
    assert (share.out / "a").read_text() == "edited in the output"


def test_foreign_files_are_adopted_if_identical_and_otherwise_preserved(share):
    share.put({**FILES, "plan": "x"})
    (share.out / "d/c.tmp").mkdir(parents=True)
    for name, text in {"a": "1", "d/b": "different", "PLAN": "another"}.items():
        (share.out / name).write_text(text)
    inode = (share.out / "a").stat().st_ino
    planned = get_column_by_path(share.run(dry_run=True))
    assert planned == {"a": "planned", "d/b": "failed", "d/c.tmp": "failed", "plan": "planned"}
    run = share.run()
    assert get_column_by_path(run) == {
        path: outcome.replace("planned", "written") for path, outcome in planned.items()
    }
    assert share.delivered() == {
        "a": b"1",
        "d/b": b"different",
        "PLAN": b"another",
        "plan (2)": b"x",
    }
    assert (share.out / "a").stat().st_ino == inode
    (share.source / "a").unlink()
    share.run(prune=True)
    assert share.changes("detail") == [
        ("removed", "a", "kept, because the file was not written by this job")
    ]


def test_deleted_history_is_rebuilt_from_existing_output(share):
    share.put({**FILES, "A": "x"}).run()
    before = stat_tree(share.out / "d")
    shutil.rmtree(share.history)
    assert set(get_column_by_path(share.run(), kind=None).values()) == {"unchanged"}
    assert stat_tree(share.out / "d") == before


def test_symlinks_in_output_are_not_followed(share):
    outside = share.folder / "outside"
    outside.mkdir()
    share.put({**FILES, "d/e/f": "x"}).out.mkdir()
    (share.out / "d").symlink_to(outside)
    (share.out / "a").symlink_to(outside / "a")
    assert set(get_column_by_path(share.run(), kind=None).values()) == {"failed"}
    assert not list(outside.iterdir())


def test_prune_deletes_only_own_orphaned_outputs(share):
    share.put({**FILES, "e/x": "4", "f/edited": "5", "keep": "6"}).run()
    for name in ("e", "f"):
        shutil.rmtree(share.source / name)
    (share.out / "f/edited").write_text("by hand")
    (share.out / "stranger").write_text("by hand")
    rename_stage = build_assign_stage(name=build_rename_expression("a", "z"))
    share.run(SKIP_TMP, rename_stage)
    expected = [
        ("now_skipped", "d/c.tmp"),
        ("removed", "e/x"),
        ("removed", "f/edited"),
        ("retargeted", "a"),
    ]
    assert share.changes() == expected
    before = read_file_tree(share.out)
    share.run(SKIP_TMP, rename_stage, prune=True, dry_run=True)
    assert read_file_tree(share.out) == before
    assert ("removed", "e/x", False, "would be pruned") in share.changes("pruned", "detail")
    share.run(SKIP_TMP, rename_stage, prune=True)
    assert share.changes("pruned") == [(*row, row[1] != "f/edited") for row in expected]
    assert share.delivered().keys() == {"z", "d/b", "keep", "f/edited", "stranger"}
    assert not list(share.out.glob("e*"))
    assert {target for (target,) in share.sql("SELECT target FROM delivered")} == {
        "z",
        "d",
        "d/b",
        "keep",
        "f",
        "f/edited",
    }


def build_rename_expression(old, new):
    return pl.col("name").replace(old, new)


def test_removing_rename_stage_restores_original_target(share):
    share.put(FILES).run()
    share.run(build_assign_stage(name=build_rename_expression("a", "z")))
    run = share.run()
    assert (get_column_by_path(run)["a"], get_column_by_path(run, "target")["a"]) == (
        "unchanged",
        "a",
    )


def test_old_copy_is_kept_until_new_copy_is_written(share):
    share.put(FILES).run()
    (share.source / "a").rename(share.source / "moved")
    share.put({"d/b": "edited"})
    build_faulty_job(share, "source", "read", "", "EACCES").run(prune=True)
    assert share.delivered() == {name: text.encode() for name, text in FILES.items()}


@pytest.mark.parametrize(
    "source_options", [{"exclude": ["d"]}, {"include": ["a"]}, {"modified_after": "2021-01-01"}]
)
def test_out_of_scope_files_are_not_pruned(share, source_options):
    share.put(TEN_FILES, date=(2020, 1, 1)).put({"a": "x"}).run()
    share.run(source=source_options, prune=True)
    assert {change for change, _ in share.changes()} == {"out_of_scope"}
    assert len(share.delivered()) == 11
    assert set(get_column_by_path(share.run()).values()) == {"unchanged"}
    assert share.changes() == []


def test_files_in_unlistable_directory_are_unknown_and_not_pruned(share):
    share.put({**TEN_FILES, "a": "x"}).run()
    for _ in range(2):
        run = build_faulty_job(share, "source", "list", "/d/", "EACCES").run(prune=True)
        assert get_column_by_path(run, kind="folder") == {"d": "failed"}
        assert share.changes() == [("unknown", path) for path in sorted(TEN_FILES)]
    assert len(share.delivered()) == 11
    share.put({"d/0": "edited"}).run()
    assert share.changes() == [("changed", "d/0")]


@pytest.mark.parametrize(
    ("remaining_files", "expected_message"),
    [
        ({}, "the source is empty"),
        ({"d": None}, "the source is empty"),
        ({"new": "x"}, "10 of the source's 10 files"),
    ],
)
def test_empty_or_mostly_deleted_source_stops_run(share, remaining_files, expected_message):
    share.put(TEN_FILES).run()
    shutil.rmtree(share.source / "d")
    share.put(remaining_files)
    for _ in range(2):
        with pytest.raises(reshelve.Stopped, match=expected_message):
            share.run(prune=True)
    assert len(share.delivered()) == 10
    share.run(prune=True, allow_vanished=True)
    assert not share.delivered().keys() & TEN_FILES.keys()


def test_empty_source_stops_first_migration(share):
    assert run_cli("migrate", share.source, share.out).status == 3
    assert not share.out.exists()


def test_renamed_top_level_directory_counts_as_moved(share):
    share.put(TEN_FILES).run()
    (share.source / "d").rename(share.source / "e")
    assert share.run(prune=True).record.changes == {"moved": 10, "pruned": 10}
    assert [path.name for path in share.out.iterdir() if path.is_dir()] == ["e"]


def test_jobs_with_same_name_have_separate_state(share):
    share.put(
        {"one/a": "1", "one/both": "same", "two/a": "2", "two/b": "3", "two/both": "same"},
        date=(2020, 1, 1),
    )
    first_options, second_options = (
        {"source": {"path": share.source / name}} for name in ("one", "two")
    )
    share.run(**first_options)
    assert get_column_by_path(share.run(**second_options, prune=True))["a"] == "failed"
    assert share.delivered() == {"a": b"1", "both": b"same", "b": b"3"}
    assert set(
        get_column_by_path(
            share.run(**first_options, output={"path": share.folder / "other"})
        ).values()
    ) == {"written"}


def test_file_delivered_by_two_jobs_is_neither_replaced_nor_pruned(share):
    share.put({"one/both": "same", "one/a": "1", "two/both": "same"})
    fixed_dates_stage = build_assign_stage(
        created=pl.datetime(2020, 1, 1, time_zone="UTC"),
        modified=pl.datetime(2020, 1, 1, time_zone="UTC"),
    )
    first_options, second_options = (
        {"source": {"path": share.source / name}} for name in ("one", "two")
    )
    share.run(fixed_dates_stage, **first_options)
    assert get_column_by_path(share.run(fixed_dates_stage, **second_options)) == {
        "both": "unchanged"
    }
    assert get_column_by_path(
        share.put({"two/both": "edit"}).run(fixed_dates_stage, **second_options)
    ) == {"both": "failed"}
    (share.source / "one/both").unlink()
    share.run(fixed_dates_stage, **first_options, prune=True)
    assert share.delivered()["both"] == b"same"


def test_consumed_output_gets_one_directory_of_changes_per_run(share):
    consumed_options = {"output": {"consumed": True}}
    share.put({**FILES, ".git/x": "4", ".git/y": "5"}).run(**consumed_options)
    assert set(share.delivered()) == {f"run-0001/{n}" for n in (*FILES, "_git/x", "_git/y")}
    shutil.rmtree(share.out / "run-0001")
    (share.source / "a").chmod(0o600)
    assert not share.run(**consumed_options).count("written")
    assert not read_file_tree(share.out)
    run = share.put({".git/x": "edited"}).run(**consumed_options)
    assert set(read_file_tree(share.out)) == {
        "run-0002/" + n for n in ("_git/x", "_git/x" + SUFFIX, "_git" + SUFFIX)
    }
    assert get_column_by_path(run, "target")["a"] == "run-0001/a"
    assert share.changes() == [("changed", ".git/x")]
    assert share.verify(source=True).ok
    assert share.run(**consumed_options, full=True).count("written") == 7
    with pytest.raises(reshelve.Refused, match="--prune"):
        share.run(**consumed_options, prune=True)


def test_full_run_rereads_and_rewrites_all_files(share):
    share.put({**FILES, "copy": "1"}, date=(2020, 1, 1)).run(SKIP_DUPLICATES)
    (share.out / "d/b").write_text("by hand")
    run = build_faulty_job(share, "source", "read", "copy", "wait", SKIP_DUPLICATES).run(full=True)
    assert get_column_by_path(run) == {
        "a": "written",
        "d/b": "failed",
        "d/c.tmp": "written",
        "copy": "skipped",
    }
    assert count_fault_calls(share) == 1


def test_retry_recrawls_only_failed_items(share):
    share.put({**FILES, "bad": "4", "gone": "5", "closed/e/x": "6", "closed/copy": "1"})
    for name in ("bad", "gone", "closed"):
        (share.source / name).chmod(0)
    job = share.job_file('[[stage]]\ntype = "duplicates"\naction = "skip"')
    assert run_cli("run", job, unprivileged=True).status == 1
    (share.source / "gone").unlink()
    for name in ("bad", "closed"):
        (share.source / name).chmod(0o755)
    share.put({"new": "7", "d/b": "edited"})
    assert run_cli("run", job, "--retry-failed").status == 0
    assert dict(share.sql("SELECT source_path, outcome FROM latest WHERE kind = 'file'")) == {
        **dict.fromkeys(FILES, "unchanged"),
        "bad": "written",
        "closed/e/x": "written",
        "closed/copy": "skipped",
    }
    retry_result = run_cli("run", job, "--retry-failed", "--json")
    assert (retry_result.status, retry_result.json["outcomes"]["unchanged"]["files"]) == (0, 5)
    assert share.sql("SELECT count(*) FROM latest WHERE outcome = 'written'") == [(0,)]
    assert run_cli("run", job, "--json").json["outcomes"]["written"]["files"] == 2


def test_retry_requires_finished_run(share):
    with pytest.raises(reshelve.Refused, match="needs a run that finished"):
        share.put(FILES).run(retry_failed=True)
    assert share.sql("FROM runs") == []


def test_jobs_can_share_output_subdirectory(share):
    share.put({"one/d/a": "1", "two/d/b": "2"})
    os.utime(share.source / "one/d", (0, 1e9))
    share.run(name="one", source={"path": share.source / "one"})
    run = share.run(name="two", source={"path": share.source / "two"})
    assert run.ok
    assert 'the job "one"' in run.warnings[0]
    assert [share.verify(run=name).problems.rows() for name in ("one", "two")] == [[], []]


def test_dry_run_detects_file_at_directory_target(share):
    share.put(FILES).out.mkdir()
    (share.out / "d").write_text("x")
    planned = get_column_by_path(share.run(dry_run=True), "reason", None)
    assert planned == get_column_by_path(share.run(), "reason", None)
    assert {path for path, reason in planned.items() if reason} == {"d", "d/b", "d/c.tmp"}


def test_disabling_consumed_option_is_refused(share):
    share.put(FILES).run(output={"consumed": True})
    with pytest.raises(reshelve.Refused, match="set consumed = true again"):
        share.run()
