import os
import shutil
import subprocess

import pytest

import reshelve
from fixtures.faults import build_faulty_job
from fixtures.support import SKIP_DUPLICATES, SUFFIX, require_program, run_cli

pytestmark = pytest.mark.quick

FILES = {"a": "1", "d/b": "2", "d/c": "3", "-e é": "4", "z copy": "1", "empty": None}


def list_problems(verification):
    return verification.problems.select("status", "part", "path").rows()


def test_unmodified_output_is_intact(share):
    share.put(FILES).run(SKIP_DUPLICATES)
    result = run_cli("verify", "--source", "--json")
    counts = {"file": 4, "folder": 2, "sidecar": 6, "source": 5}
    assert (result.status, result.json["counts"]) == (
        0,
        {part: {"intact": n} for part, n in counts.items()},
    )


def test_changed_missing_and_unexpected_items_are_detected(share):
    share.put(FILES).run(SKIP_DUPLICATES)
    original_stat = (share.out / "a").stat()
    (share.out / "a").write_text("9")
    os.utime(share.out / "a", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    (share.out / "d/b").unlink()
    (share.out / f"d/c{SUFFIX}").write_text("<properties/>")
    (share.out / f"d{SUFFIX}").unlink()
    (share.out / "d/stranger").write_text("x")
    (share.out / "empty").rename(share.out / "other")
    assert list_problems(share.verify()) == [
        ("changed", "file", "a"),
        ("missing", "sidecar", f"d{SUFFIX}"),
        ("missing", "file", "d/b"),
        ("changed", "sidecar", f"d/c{SUFFIX}"),
        ("unexpected", "file", "d/stranger"),
        ("missing", "folder", "empty"),
        ("unexpected", "folder", "other"),
    ]
    result = run_cli("verify")
    assert (result.status, "d/stranger" in result.out) == (1, True)


def test_directory_replaced_by_symlink_is_not_intact(share):
    share.put(FILES).run()
    (share.out / "d").rename(share.folder / "moved")
    (share.out / "d").symlink_to(share.folder / "moved")
    assert ("missing", "file", "d/b") in list_problems(share.verify())


def test_deleted_output_reports_all_items_missing(share):
    share.put(FILES).run()
    shutil.rmtree(share.out)
    assert {status for counts in share.verify().counts.values() for status in counts} == {"missing"}


def test_source_is_verified_only_on_request(share):
    share.put(FILES).run(SKIP_DUPLICATES)
    share.put({"d/b": "edited", "z copy": "no longer", "new": "x"})
    (share.source / "d/c").unlink()
    assert share.verify().ok
    assert list_problems(share.verify(source=True)) == [
        ("changed", "source", "d/b"),
        ("missing", "source", "d/c"),
        ("unexpected", "source", "new"),
        ("changed", "source", "z copy"),
    ]


def test_sha256sum_accepts_manifest(share):
    share.put(FILES).run()
    assert run_cli("verify", "--manifest", share.folder / "sums").status == 0
    check_command = [require_program("sha256sum"), "--strict", "-c", share.folder / "sums"]
    assert (
        subprocess.run(check_command, cwd=share.out, capture_output=True).stdout.count(b": OK")
        == 12
    )
    (share.out / "a").write_text("9")
    assert subprocess.run(check_command, cwd=share.out, capture_output=True).returncode == 1


def test_default_run_is_latest_with_output(share):
    share.put(FILES).tag()
    with pytest.raises(reshelve.Refused, match="no run that wrote"):
        share.verify()
    first = share.run()
    second = share.put({"a": "edited"}).run()
    share.run(dry_run=True)
    for name in (None, "job", first.id):
        verification = share.verify(run=name, source=True)
        assert (verification.ok, verification.run.id) == (True, second.id)
    with pytest.raises(reshelve.Refused, match='no run or job is named "x"'):
        share.verify(run="x")


def test_pending_and_failed_files_are_reported_missing(share):
    share.put({"a": "1", "draft": ""})
    skip_empty_stage = {"type": "trivial", "below": 1, "action": "skip"}
    with pytest.raises(reshelve.Stopped):
        build_faulty_job(share, "output", "write", "", "ENOSPC", skip_empty_stage).run()
    assert list_problems(share.verify()) == [("missing", "file", "a")]
    build_faulty_job(share, "output", "write", "", "EACCES", skip_empty_stage).run()
    share.put({"draft": "now with words"})
    assert list_problems(share.verify(source=True)) == [
        ("missing", "file", "a"),
        ("changed", "source", "draft"),
    ]


def test_orphaned_files_are_counted_as_left_over(share):
    share.put({"a": "1", "b": "2"}, date=(2020, 1, 1)).run(SKIP_DUPLICATES)
    share.put({"b": "1"}).run(SKIP_DUPLICATES)
    assert share.verify().counts["file"] == {"intact": 1, "left_over": 1}
