import io
import tarfile

import pytest

import reshelve
from fixtures.support import (
    BFS,
    SKIP_DUPLICATES,
    SKIP_TMP,
    SUFFIX,
    TINY_LIMITS,
    build_email,
    build_sidecar_xml,
    build_zip_bytes,
    get_column_by_path,
)

SUBFILES = {"type": "subfiles"}
INNER = build_zip_bytes({"deep.txt": "deep"})
OUTER = build_zip_bytes({"a.txt": "one", "d/inner.zip": INNER, "junk.tmp": "junk"})


def get_subfile_column(run, name="outcome"):
    return get_column_by_path(run, name, "subfile")


def test_subfiles_become_rows_pass_later_stages_and_are_written(share):
    share.put({"x/outer.zip": OUTER, "plain": "p"})
    dry_run = share.run(SUBFILES, SKIP_TMP, dry_run=True)
    run = share.run(SUBFILES, SKIP_TMP, sizes=TINY_LIMITS)
    assert share.delivered() == {
        "plain": b"p",
        "x/outer.zip": OUTER,
        "x/outer.zip_files/a.txt": b"one",
        "x/outer.zip_files/d/inner.zip": INNER,
        "x/outer.zip_files/d/inner.zip_files/deep.txt": b"deep",
    }
    assert get_subfile_column(dry_run, "target") == get_subfile_column(run, "target")
    ids, nested_path = get_column_by_path(run, "id", None), "x/outer.zip/d/inner.zip/deep.txt"
    assert get_subfile_column(run, "parent_id")[nested_path] == ids["x/outer.zip/d/inner.zip"]
    assert get_subfile_column(run, "DREPARENTREFERENCE") == get_subfile_column(run, "parent_id")
    assert set(get_subfile_column(run, "DREROOTPARENTREFERENCE").values()) == {ids["x/outer.zip"]}
    assert get_column_by_path(run, "DRECHILDCOUNT") == {"plain": None, "x/outer.zip": 3}
    assert run.record.found == {
        "files": 2,
        "folders": 1,
        "subfiles": 4,
        "other": 0,
        "bytes": len(OUTER) + 1,
    }
    assert share.verify(source=True).problems.rows() == []
    rerun = share.run(SUBFILES, SKIP_TMP)
    assert (rerun.count("written"), rerun.record.changes) == (0, {})


def test_duplicate_and_unsafe_member_names_stay_inside_output(share):
    attachments = [("scan.pdf", b"1"), ("scan.pdf", b"2"), (None, b"3"), ("Q1/Q2.txt", b"4")]
    archive = build_zip_bytes([("a.txt", "5"), ("a.txt", "6"), ("../../up", "7"), ("/abs", "8")])
    share.put({"m.eml": build_email("Hello", attachments), "z.zip": archive}).run(SUBFILES)
    member_contents = {
        name: data.decode() for name, data in share.delivered().items() if len(data) == 1
    }
    assert sorted(member_contents.values()) == list("12345678")
    assert {"m.eml_files/scan (2).pdf", "m.eml_files/Q1_Q2.txt", "z.zip_files/a (2).txt"} <= set(
        member_contents
    )
    assert {entry.name for entry in share.folder.iterdir()} == {"share", "out", "history"}


def test_container_with_unreadable_member_is_partial_and_kept(share):
    encrypted_zip = bytearray(build_zip_bytes({"secret": "x", "open": "y"}))
    encrypted_zip[6] |= 1
    encrypted_zip[encrypted_zip.index(b"PK\x01\x02") + 8] |= 1
    share.put(
        {
            "locked.zip": bytes(encrypted_zip),
            "whole.zip": INNER,
            "m.eml": build_email("Hi", [("a", b"z")]),
        }
    )
    run = share.run({**SUBFILES, "keep_container": False})
    assert get_column_by_path(run, "subfilesStatus") == {
        "locked.zip": "partial",
        "whole.zip": "complete",
        "m.eml": "complete",
    }
    assert get_column_by_path(run) == {
        "locked.zip": "written",
        "whole.zip": "skipped",
        "m.eml": "written",
    }
    assert [get_subfile_column(run)[f"locked.zip/{name}"] for name in ("secret", "open")] == [
        "failed",
        "written",
    ]
    assert share.run({**SUBFILES, "keep_container": False}, retry_failed=True).count("failed") == 1


@pytest.mark.parametrize(
    "limit", [{"max_depth": 1}, {"max_members": 3}, {"max_expansion": 1, "max_unpacked": 1000}]
)
def test_container_exceeding_limit_is_flagged_and_not_unpacked(share, limit):
    archive = build_zip_bytes({"zeros": bytes(99_999), "outer.zip": OUTER})
    run = share.put({"a.zip": archive}).run({**SUBFILES, "keep_container": False, **limit})
    assert get_column_by_path(run, "subfilesStatus") == {"a.zip": "too_large"}
    assert share.delivered() == {"a.zip": archive}


def test_top_level_file_is_preferred_over_duplicate_subfile(share):
    share.put({"a.zip": build_zip_bytes({"x": "same", "y": "same"})}).run(SUBFILES, SKIP_DUPLICATES)
    assert set(share.delivered()) == {"a.zip", "a.zip_files/x"}
    run = share.put({"loose": "same"}).run(SUBFILES, {**SKIP_DUPLICATES, "scope": "job"})
    assert get_column_by_path(run)["loose"] == "written"
    assert set(get_subfile_column(run, "delivered_as").values()) == {"loose"}


def test_fallback_copy_of_container_is_unpacked(share):
    share.put({"a.tmp": INNER}, date=(2001, 1, 1)).put({"b.zip": INNER})
    share.run(SKIP_DUPLICATES, SUBFILES, SKIP_TMP, sizes=TINY_LIMITS)
    assert {"b.zip", "b.zip_files/deep.txt"} <= set(share.delivered())


def test_changed_container_updates_subfiles_and_failed_container_keeps_them(share):
    share.put({"a.zip": build_zip_bytes({"x": "1", "y": "2"}), "b": "b"}).run(SUBFILES)
    share.put({"a.zip": build_zip_bytes({"x": "edited"})})
    failing_stage = {"type": "trivial", "extensions": "zip", "action": "fail"}
    share.run(failing_stage, SUBFILES, prune=True)
    assert "a.zip_files/y" in share.delivered()
    share.run(SUBFILES, prune=True)
    assert {n: data for n, data in share.delivered().items() if "/" in n} == {
        "a.zip_files/x": b"edited"
    }
    assert share.verify(source=True).ok


def test_members_keep_names_when_their_index_changes(share):
    share.put({"a.zip": build_zip_bytes({"x": "1", "y": "2"})}).run(SUBFILES)
    share.put({"a.zip": build_zip_bytes({"new": "0", "x": "1", "y": "edited"})}).run(SUBFILES)
    assert {n: data for n, data in share.delivered().items() if "/" in n} == {
        "a.zip_files/new": b"0",
        "a.zip_files/x": b"1",
        "a.zip_files/y": b"edited",
    }


def test_write_false_processes_subfiles_and_written_subfiles_inherit_mode(share):
    share.put({"a.zip": INNER})
    run = share.run({**SUBFILES, "write": False}, {"type": "hash", "algorithm": "md5"})
    assert (set(share.delivered()), len(get_subfile_column(run, "md5")["a.zip/deep.txt"])) == (
        {"a.zip"},
        32,
    )
    (share.source / "a.zip").chmod(0o600)
    share.run(SUBFILES)
    assert (share.out / "a.zip_files/deep.txt").stat().st_mode & 0o77 == 0


def test_members_inherit_source_fields_of_each_container_version(share):
    old_version = build_zip_bytes({"deep.txt": "old"})
    share.put(
        {
            "z.zip": INNER,
            "z.zip.v1": old_version,
            "z.zip" + SUFFIX: build_sidecar_xml(ex_dept="HR", cm_name="z.zip"),
        }
    )
    (share.source / "z.zip").chmod(0o600)
    share.run({**SUBFILES, "keep_container": False}, source=BFS)
    assert share.delivered() == {"z.zip_files/deep.txt": b"deep", "z.zip.v1_files/deep.txt": b"old"}
    assert share.sidecar("z.zip_files/deep.txt")["ex:dept"] == "HR"
    assert reshelve.History(share.history).query("access_widened")["source_path"].to_list() == [
        "z.zip/deep.txt"
    ]


def test_only_one_of_identical_archives_is_unpacked(share):
    share.put({"a.zip": INNER, "b.zip": INNER}, date=(2020, 1, 1))
    share.run(SKIP_DUPLICATES, {**SUBFILES, "keep_container": False})
    assert set(share.delivered()) == {"a.zip_files/deep.txt"}


def test_protected_member_is_delivered_when_container_is_skipped(share):
    skip_stage = {"type": "trivial", "extensions": "zip", "action": "skip"}
    share.put({"a.zip": INNER}).run(
        {**SUBFILES, "write": False}, {"type": "protect", "paths": "deep.txt"}, skip_stage
    )
    assert set(share.delivered()) == {"a.zip_files/deep.txt"}


def test_members_sharing_directory_are_not_pruned_after_limit_is_lowered(share):
    share.put({f"{n}.zip": build_zip_bytes({f"{m}-{n}": "x" for m in range(3)}) for n in range(4)})
    flatten_stage = {"type": "override_path", "pattern": "'/' + substring('#{name}', 0, 1)"}
    share.run(SUBFILES, flatten_stage)
    run = share.run({**SUBFILES, "max_members": 2}, flatten_stage, prune=True)
    assert (len(share.delivered()), share.verify().ok) == (16, True)
    assert "could not be fully extracted: 4" in run.warnings[0]


def test_no_extract_field_applies_regardless_of_value(share):
    control_stage = {
        "type": "set",
        "field": "AUTN_NO_EXTRACT",
        "expression": "false",
        "when": "'#{name}' == 'a.zip'",
    }
    run = share.put({"a.zip": INNER, "b.zip": INNER}).tag(control_stage, SUBFILES, SUBFILES)
    assert list(get_subfile_column(run)) == ["b.zip/deep.txt"]
    assert get_column_by_path(run, "DRECHILDCOUNT")["b.zip"] == 1


def test_compressed_tar_is_unpacked_in_notebook(share):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty.txt"))
    from reshelve_stages import Subfiles

    frame = reshelve.scan(share.put({"a.tgz": data.getvalue()}).source).pipe(Subfiles())
    assert frame["source_path"].to_list() == ["a.tgz", "a.tgz/empty.txt"]
