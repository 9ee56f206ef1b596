"""A document and its versions are processed as one series."""

import pytest

import reshelve
from fixtures.faults import build_faulty_job
from fixtures.support import (
    BFS,
    PMONKS,
    SKIP_DUPLICATES,
    SUFFIX,
    TINY_LIMITS,
    build_sidecar_xml,
    get_column_by_path,
    read_file_tree,
)

SERIES = {"d/a.txt": "three", "d/a.txt.v1": "1", "d/a.txt.v1.5": "two"}


def get_outcomes(run):
    return {
        name: outcome for name, outcome in get_column_by_path(run, kind=None).items() if name != "d"
    }


def test_version_fields_are_available_to_expressions_and_duplicates(share):
    names = ("label", "totalVersions", "isLatest", "isMajor")
    set_stage = {
        "type": "set",
        "field": "x",
        "expression": "'" + " ".join(f"#{{version.{n}}}" for n in names) + "'",
    }
    run = share.put({**SERIES, "b": "x"}).tag(
        set_stage, {"type": "duplicates", "compare": "series_id"}, source=BFS
    )
    assert get_column_by_path(run, "x", None) == {
        "b": " 1 true true",
        "d": None,
        "d/a.txt": " 3 true true",
        "d/a.txt.v1": "1 3 false true",
        "d/a.txt.v1.5": "1.5 3 false false",
    }
    assert set(get_column_by_path(run, "baseParentID", "version").values()) == {
        str(share.source / "d/a.txt")
    }


@pytest.mark.parametrize(
    ("stage", "outcome"),
    [
        ({"type": "filter", "keep": "#{size} > 3"}, "written"),
        ({"type": "filter", "keep": "#{size} < 4"}, "skipped"),
        ({"type": "trivial", "above": 3, "action": "skip"}, "written"),
        ({"type": "trivial", "extensions": "txt", "action": "skip"}, "skipped"),
        ({"type": "obsolete", "before": "2010-01-01", "action": "skip"}, "written"),
        ({"type": "set", "field": "n", "expression": "1 / (#{size} - 1)"}, "failed"),
    ],
)
def test_series_has_one_outcome(share, stage, outcome):
    share.put(SERIES).put({"d/a.txt.v1": "1"}, date=(2001, 1, 1))
    assert get_outcomes(share.run(stage, source=BFS, sizes=TINY_LIMITS)) == dict.fromkeys(
        SERIES, outcome
    )


@pytest.mark.parametrize(("deep", "title"), [(True, "new.txt"), (False, "a.txt")])
def test_rename_and_move_apply_to_entire_series(share, deep, title):
    rename = {"type": "override_name", "pattern": "'new.txt'", "deep": deep}
    move = {"type": "override_path", "pattern": "'/' + '#{size}'"}
    share.put(SERIES).run(rename, move, {"type": "rename_duplicates"}, source=BFS)
    assert share.delivered() == {
        "5/new.txt": b"three",
        "5/new.txt.v1": b"1",
        "5/new.txt.v2": b"two",
    }
    assert {path.name for path in share.out.iterdir()} == {"5", "5" + SUFFIX}
    assert share.sidecar("5/new.txt", ".v1")["cm:name"] == title


def test_series_whose_names_collide_keep_their_own_versions(share):
    share.put({"A": "A", "A.v1": "A1", "a": "a", "a.v1": "a1", "a.v2": "a2"})
    share.put({"a" + SUFFIX + ".v2": build_sidecar_xml(cm_name="A")}).run(source=BFS)
    assert share.delivered() == {
        "A": b"A",
        "A.v1": b"A1",
        "a (2)": b"a",
        "a (2).v1": b"a1",
        "a (2).v2": b"a2",
    }
    assert [share.sidecar("a (2)", v)["cm:name"] for v in (".v1", ".v2")] == ["a (2)", "a (2)"]


def test_duplicates_neither_splits_series_nor_matches_earlier_versions(share):
    duplicate_series = {name.replace("a.txt", "b.txt"): content for name, content in SERIES.items()}
    other_files = {"e": "three", "e.v1": "its own", "old": "1", "copy": "three"}
    run = share.put({**SERIES, **duplicate_series, **other_files}, date=(2020, 1, 1)).run(
        SKIP_DUPLICATES, source=BFS
    )
    assert {name for name, outcome in get_outcomes(run).items() if outcome == "skipped"} == {
        *duplicate_series,
        "copy",
    }
    assert share.verify(source=True).ok


def test_duplicate_series_replaces_unwritable_series(share):
    duplicate_series = {name.replace("a.txt", "b.txt"): content for name, content in SERIES.items()}
    share.put({**SERIES, **duplicate_series}, date=(2020, 1, 1))
    (share.out / "d").mkdir(parents=True)
    (share.out / "d/a.txt.v2").write_text("in the way")
    plan = share.run(SKIP_DUPLICATES, source=BFS, dry_run=True)
    run = share.run(SKIP_DUPLICATES, source=BFS, sizes=TINY_LIMITS)
    assert get_outcomes(run) == dict.fromkeys(SERIES, "failed") | dict.fromkeys(
        duplicate_series, "written"
    )
    assert get_outcomes(plan) == dict.fromkeys(SERIES, "failed") | dict.fromkeys(
        duplicate_series, "planned"
    )
    assert set(share.delivered()) == {"d/a.txt.v2", "d/b.txt", "d/b.txt.v1", "d/b.txt.v2"}


def test_failed_version_copy_fails_entire_series(share):
    job = build_faulty_job(
        share.put({**SERIES, "d/b": "x"}), "output", "write", "a.txt.v2", "EACCES", source=BFS
    )
    assert get_outcomes(job.run(sizes=TINY_LIMITS)) == {
        **dict.fromkeys(SERIES, "failed"),
        "d/b": "written",
    }
    assert set(read_file_tree(share.out)) == {"d" + SUFFIX, "d/b", "d/b" + SUFFIX}


@pytest.mark.parametrize("profile", ["alfresco", "pmonks"])
def test_incremental_versions_match_output_of_fresh_run(share, profile):
    share.put({"a.v1": "1", "a.v1.5": "1.5", "a.v3": "3"})
    for new_files in ({}, {"a.v1.2": "1.2"}, {"a.v4": "4"}, {"a": "head"}):
        assert share.put(new_files).run(source=BFS, output={"profile": profile}, prune=True).ok
        fresh_output = share.folder / f"fresh {len(read_file_tree(share.source))}"
        assert share.verify(source=True).ok
        share.run(source=BFS, output={"profile": profile, "path": fresh_output})
        assert read_file_tree(share.out) == read_file_tree(fresh_output)


def test_renumbering_neither_duplicates_nor_overwrites_delivered_versions(share):
    share.put({"a.v5": "5", "a.v6": "6", "a": "a", "b.v1.0": "1.0", "b.v1.1": "1.1", "b": "b"})
    initial_files = share.run(source=BFS) and share.delivered()
    (share.source / "b.v1.0").unlink()
    assert share.put({"a.v6.1": "6.1", "b.v2": "2"}).run(source=BFS).ok
    assert share.delivered() == initial_files | {"a.v7": b"6.1", "b.v3": b"2"}
    run = share.put({"a.v5.5": "late"}).run(source=BFS)
    assert (
        "between the delivered versions" in get_column_by_path(run, "reason", "version")["a.v5.5"]
    )
    assert share.verify().ok


def test_head_delivered_after_its_versions_reuses_their_name(share):
    share.put({"n": "head", "n.v1": "1"}).run(source=BFS)
    for name in ("n", "n" + SUFFIX):
        (share.out / name).unlink()
    share.run({"type": "filter", "keep": "false"}, source=BFS)
    share.run(source=BFS)
    assert share.delivered() == {"n": b"head", "n.v1": b"1"}


@pytest.mark.parametrize("output", [{}, {"batch_size": 9, "zip": True}])
def test_metadata_only_check_in_replaces_delivered_head(share, output):
    share.put({"a": "1"}).run(source=BFS, output={**PMONKS, **output})
    (share.source / "a").rename(share.source / "a.v1")
    assert (
        share.put({"a" + SUFFIX: build_sidecar_xml()})
        .run(source=BFS, output={**PMONKS, **output})
        .ok
    )
    assert share.verify().counts == {"file": {"intact": 1}, "sidecar": {"intact": 2}}


def test_protect_pattern_covers_version_files(share):
    stages = {"type": "protect", "paths": "*.pdf"}, {"type": "filter", "keep": "false"}
    share.put({"a.pdf": "a", "a.pdf.v1": "1", "c.pdf.v1": "c"}).run(*stages, source=BFS)
    (share.source / "a.pdf.v1").unlink()
    share.run(*stages, source=BFS, prune=True)
    assert set(share.delivered()) == {"a.pdf", "a.pdf.v1", "c.pdf"}


def test_consumed_output_rewrites_entire_changed_series(share):
    output_options = {"consumed": True}
    share.put({**SERIES, "b": "x"}).run(source=BFS, output=output_options)
    share.put({"d/a.txt": "four", "d/a.txt.v2": "three"}).run(source=BFS, output=output_options)
    second_run_files = {name for name in share.delivered() if name.startswith("run-0002")}
    assert second_run_files == {f"run-0002/d/a.txt{suffix}" for suffix in ("", ".v1", ".v2", ".v3")}
    assert set(share.run(source=BFS, output=output_options).record.outcomes) == {"unchanged"}


def test_metadata_only_document_is_restored_verified_and_pruned(share):
    metadata_only_files = {
        "a" + SUFFIX: build_sidecar_xml(cm_title="t"),
        "a" + SUFFIX + ".v1": build_sidecar_xml(),
        "b": "x",
    }
    share.put(metadata_only_files).run(source=BFS, output=PMONKS)
    assert share.sidecar("a") == {"cm:name": "a", "cm:title": "t"}
    (share.out / f"a{SUFFIX}.v1").unlink()
    assert share.verify().problems.rows() == [("missing", "sidecar", f"a{SUFFIX}.v1", None)]
    assert get_column_by_path(share.run(source=BFS, output=PMONKS), kind="version") == {
        "a.v1": "written"
    }
    (share.source / f"a{SUFFIX}.v1").unlink()
    share.run(source=BFS, output=PMONKS, prune=True)
    assert set(read_file_tree(share.out)) == {"a" + SUFFIX, "b", "b" + SUFFIX}


def test_directory_versions_move_with_directory(share):
    share.put(
        {"d/a": "x", "d" + SUFFIX + ".v1": build_sidecar_xml(cm_title="old"), "junk/a.tmp": ""}
    )
    share.put({"junk" + SUFFIX + ".v1": build_sidecar_xml()})
    move = {"type": "override_path", "pattern": "'/new' + '#{rd.path}'"}
    run = share.run(move, {"type": "filter", "keep": "#{size} > 0"}, source=BFS, output=PMONKS)
    assert get_column_by_path(run, "target", "version") == {"d.v1": "new/d.v1", "junk.v1": None}
    assert share.sidecar("new/d", ".v1")["cm:title"] == "old"
    assert reshelve.check(share.out, profile="pmonks").ok
