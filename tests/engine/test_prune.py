"""--prune never deletes the last copy of a document that is still required."""

import shutil

import pytest

import reshelve
from fixtures.faults import build_faulty_job
from fixtures.support import SKIP_DUPLICATES, SKIP_TMP, get_column_by_path
from reshelve_stages import Protect

pytestmark = pytest.mark.quick


def test_move_stays_recorded_while_its_write_fails(share):
    share.put({"a": "content", "z": "x"}).run()
    (share.source / "a").rename(share.source / "b")
    (share.out / "b").write_text("in the way")
    for _ in range(2):
        share.run(prune=True)
        assert share.changes("moved_to", "pruned") == [("moved", "a", "b", False)]
    assert reshelve.History().explain("b")["moved_from"].to_list() == ["a", "a"]
    (share.out / "b").unlink()
    share.run(prune=True)
    assert share.delivered() == {"b": b"content", "z": b"x"}


def test_original_is_kept_until_its_duplicate_is_written(share):
    share.put({"a": "same", "b": "same"}, date=(2020, 1, 1)).run(SKIP_DUPLICATES)
    (share.source / "a").unlink()
    build_faulty_job(share, "source", "read", "", "EACCES", SKIP_DUPLICATES).run(prune=True)
    assert set(share.delivered()) == {"a"}


def test_renamed_unlistable_directory_is_not_pruned(share):
    share.put({"d/a": "1", "z": "22"}).run()
    (share.source / "d").rename(share.source / "e")
    build_faulty_job(share, "source", "list", "/e/", "EACCES").run(prune=True)
    assert set(share.delivered()) == {"d/a", "z"}


def test_last_copy_of_protected_document_is_not_pruned(share):
    stages = Protect(paths="Legal"), SKIP_TMP
    share.put({"Legal/a": "1", "Legal/b.tmp": "22", "Legal/c": "333", "free": "4444"}).run(*stages)
    for name in ("Legal/a", "free"):
        (share.source / name).unlink()
    for name in ("b.tmp", "c"):
        (share.source / "Legal" / name).rename(share.source / name)
    share.run(*stages, prune=True)
    assert set(share.delivered()) == {"Legal/a", "Legal/b.tmp", "c"}


def test_copy_required_by_another_job_is_kept_and_verified(share):
    share.put({"one/x": "same", "one/z": "other", "two/y": "same"})
    first_output = share.folder / "first"
    first_options = {
        "name": "one",
        "source": {"path": share.source / "one"},
        "output": {"path": first_output},
    }
    share.run(**first_options)
    share.run({**SKIP_DUPLICATES, "scope": "enterprise"}, source={"path": share.source / "two"})
    (share.source / "one/x").unlink()
    share.run(**first_options, prune=True)
    assert share.verify(run="job").counts == {"copy": {"intact": 1}}
    (first_output / "x").unlink()
    assert share.verify(run="job").problems["path"].to_list() == [str(first_output / "x")]


def test_source_deleted_after_unfinished_first_run_stops_next_run(share):
    share.put({f"a/{n}": str(n) for n in range(12)}).put({"z/last": "x"})
    with pytest.raises(reshelve.Stopped):
        # Within one batch, directories are published in order.
        build_faulty_job(share, "output", "publish_folder", "/z/", "ENOSPC").run()
    assert len(share.delivered()) == 12
    shutil.rmtree(share.source / "a")
    with pytest.raises(reshelve.Stopped, match="vanished"):
        share.run(prune=True)


def test_one_empty_root_among_several_stops_run(share):
    roots = {"path": [share.source / "a", share.source / "b"]}
    share.put({"a/1": "1", "a/2": "2", "b/3": "3"}).run(source=roots)
    (share.source / "b/3").unlink()
    with pytest.raises(reshelve.Stopped, match="/b/ is empty"):
        share.run(source=roots, prune=True)


def test_deletions_are_recorded_before_execution(share):
    share.put({"a": "1", "z": "22"}).run()
    (share.source / "a").unlink()
    with pytest.raises(KeyboardInterrupt):
        build_faulty_job(share, "output", "flush", "", "interrupt").run(prune=True)
    assert share.changes("detail") == [("removed", "a", "about to be pruned")]


@pytest.mark.parametrize("consumed", [False, True])
def test_case_only_rename_updates_title_without_duplicating_files(share, consumed):
    options = {"output": {"consumed": consumed}}
    share.put({"legal/a": "1", "plan": "22"}).run(**options)
    (share.source / "legal").rename(share.source / "Legal")
    (share.source / "plan").rename(share.source / "Plan")
    run = share.run(**options)
    prefix = "run-0002/" if consumed else ""
    assert [share.sidecar(prefix + name)["cm:name"] for name in ("legal", "plan")] == [
        "Legal",
        "Plan",
    ]
    assert get_column_by_path(run) == {"Legal/a": "unchanged", "Plan": "written"}
    assert not share.run(**options).count("written")
    assert share.changes() == []
    assert share.verify(source=True).ok


def test_reassigned_name_is_not_reclaimed(share):
    share.put({"plan": "1", "z": "x"}).run()
    (share.source / "plan").rename(share.source / "away")
    shutil.rmtree(share.out)
    share.run()
    share.put({"Plan": "2"}).run()
    run = share.put({"plan": "3"}).run()
    assert get_column_by_path(run, "target")["plan"] == "plan (2)"
    assert "such as plan (2)" in run.warnings[0]


def test_name_is_not_inherited_across_directories_differing_in_case(share):
    share.put({"d/A": "1", "d/z": "2", "D/z": "3"}).run()
    (share.source / "d/A").unlink()
    run = share.put({"D/a": "4", "D/A": "5"}).run()
    assert [
        share.delivered()[get_column_by_path(run, "target")[name]] for name in ("D/a", "D/A")
    ] == [
        b"4",
        b"5",
    ]
