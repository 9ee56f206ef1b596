import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import reshelve
from fixtures.faults import build_faulty_job, count_fault_calls
from fixtures.support import (
    ROOT,
    SKIP_DUPLICATES,
    SUFFIX,
    TINY_LIMITS,
    get_column_by_path,
    read_file_tree,
    require_program,
    run_cli,
    skip_missing,
)
from reshelve.stage import ColumnStage
from reshelve.storage import retry

FILES = {
    f"{directory}/{name}": f"{directory}{name}" for directory in "abcd" for name in ("x", "X", "y")
}
FILES |= {"copy": "dx"}

# Runs the share's job with a storage fault, as a script with no __main__ guard.
SCRIPT = """
import pathlib, sys
from fixtures.faults import build_faulty_job
from fixtures.support import SKIP_DUPLICATES, TINY_LIMITS, Share
share = Share(pathlib.Path(sys.argv[1]))
build_faulty_job(share, *sys.argv[2:6], SKIP_DUPLICATES).run(sizes=TINY_LIMITS, workers=2)
"""


def start_faulty_run(share, *fault):
    """Start `SCRIPT` with the storage `fault` in a new session, and return its process."""
    (share.folder / "script.py").write_text(SCRIPT)
    arguments = [sys.executable, share.folder / "script.py", share.folder, *fault]
    return subprocess.Popen(
        arguments, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")}, start_new_session=True
    )


def assert_resume_matches_clean_run(share):
    """Rerun the job, assert that its output equals an uninterrupted run's, and return the run."""
    run = share.run(SKIP_DUPLICATES)
    assert run.ok
    share.run(SKIP_DUPLICATES, name="unbroken", output={"path": share.folder / "unbroken"})
    assert read_file_tree(share.out) == read_file_tree(share.folder / "unbroken")
    assert not list(share.out.glob(".*"))
    assert share.verify(run="job", source=True).ok
    return run


def list_session_processes(session_id):
    """Return the ids of the non-zombie processes in the session `session_id`."""
    process_ids = []
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = stat_path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(session) == session_id and state != "Z":
            process_ids.append(int(stat_path.parent.name))
    return process_ids


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    "fault_point", [("flush", ""), ("publish_folder", "/c/"), ("publish", "/out/b.meta")]
)
def test_killed_run_is_resumed(share, fault_point):
    process = start_faulty_run(share.put(FILES), "output", *fault_point, "die")
    assert process.wait() == -signal.SIGKILL
    wait_until(lambda: not list_session_processes(process.pid))
    assert share.sql("SELECT status FROM runs") == [("interrupted",)]
    assert share.sql("SELECT count(*) FROM latest") == [(len(FILES) + 4,)]
    assert {outcome for (outcome,) in share.sql("SELECT outcome FROM latest")} - {"written"} == {
        "pending"
    }
    committed = {
        path for (path,) in share.sql("SELECT source_path FROM latest WHERE outcome = 'written'")
    }
    run = assert_resume_matches_clean_run(share)
    assert all(get_column_by_path(run, kind=None)[path] == "unchanged" for path in committed)


def test_files_published_just_before_kill_are_recovered_into_ledger(share):
    share.put(FILES).run(SKIP_DUPLICATES)
    share.put({name: "second " + name for name in FILES})
    assert (
        start_faulty_run(share, "output", "publish", "/c/y" + SUFFIX, "die").wait()
        == -signal.SIGKILL
    )
    share.put({name: "third " + name for name in FILES})
    assert share.run(SKIP_DUPLICATES, dry_run=True).ok
    assert_resume_matches_clean_run(share)


def test_killed_worker_is_replaced(share):
    job = build_faulty_job(
        share.put(FILES), "output", "write", "/y", "die", SKIP_DUPLICATES, times=1
    )
    assert job.run(sizes=TINY_LIMITS).ok
    assert not assert_resume_matches_clean_run(share).count("written")


def test_reader_crash_fails_only_its_document(share):
    run = build_faulty_job(share.put(FILES), "source", "read", "b/y", "die", {"type": "hash"}).run(
        sizes=TINY_LIMITS
    )
    assert {path for path, outcome in get_column_by_path(run).items() if outcome != "written"} == {
        "b/y"
    }


def test_enospc_stops_run_without_failing_documents(share):
    job = build_faulty_job(share.put(FILES), "output", "write", "/y", "ENOSPC", SKIP_DUPLICATES)
    with pytest.raises(reshelve.Stopped, match="no space left on device; free disk space") as stop:
        job.run(sizes=TINY_LIMITS)
    assert stop.value.run.balanced
    assert not stop.value.run.count("failed")
    assert not list(share.out.glob(".*"))
    assert_resume_matches_clean_run(share)


@pytest.mark.parametrize("history_on_disk", [False, True])
def test_run_resumes_after_full_tmpfs_is_enlarged(share, history_on_disk):
    disk = share.folder / "disk"
    disk.mkdir()
    mount_command = [require_program("mount"), "-t", "tmpfs", "tmpfs", disk, "-o"]
    if subprocess.run([*mount_command, "size=1m"], capture_output=True).returncode:
        skip_missing("the right to mount a small disk")
    try:
        share.out, share.history = (
            disk / "out",
            disk / "history" if history_on_disk else share.history,
        )
        share.put({f"d/{n}": os.urandom(100_000) for n in range(20)})
        with pytest.raises(reshelve.Stopped, match="no space left"):
            share.run(SKIP_DUPLICATES, sizes=TINY_LIMITS)
        subprocess.run([*mount_command, "remount,size=20m"], check=True)
        assert_resume_matches_clean_run(share)
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_command_cleanly(share, signal_number):
    share.put({f"{n % 50}/{n}": str(n) for n in range(8_000)})
    job = share.job_file('[[stage]]\ntype = "duplicates"\naction = "skip"')
    process = subprocess.Popen(
        [sys.executable, "-m", "reshelve", "run", job],
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    wait_until(lambda: list(share.out.glob(".reshelve-*/*")))
    os.killpg(process.pid, signal_number)
    stderr = process.communicate()[1].decode()
    assert (process.returncode, "Traceback" in stderr) == (3, False), stderr
    wait_until(lambda: not list_session_processes(process.pid))
    assert not list(share.out.glob(".*"))
    assert share.sql("SELECT status, items FROM runs") == [("interrupted", 8_050)]
    assert_resume_matches_clean_run(share)


def test_running_job_refuses_concurrent_runs_and_allows_queries(share):
    share.put({f"{n}": str(n) for n in range(60)})
    process = start_faulty_run(share, "output", "write", "", "wait")
    try:
        wait_until(
            lambda: share.sql("SELECT count(*) > 0 FROM latest WHERE outcome = 'written'")[0][0]
        )
        assert share.sql("SELECT status FROM runs") == [("running",)]
        assert all(
            (share.out / target).exists() for (target,) in share.sql("SELECT target FROM delivered")
        )
        with pytest.raises(reshelve.Refused, match="already running"):
            share.run()
        with pytest.raises(reshelve.Refused, match="another job is writing"):
            share.run(name="other")
        assert "is running" in run_cli("history", "compact").err
    finally:
        process.kill()
        process.wait()


def test_resumed_consumed_output_reuses_run_directory(share):
    consumed_options = {"output": {"consumed": True}}
    with pytest.raises(reshelve.Stopped):
        build_faulty_job(
            share.put(FILES), "output", "publish_folder", "/d/", "ENOSPC", **consumed_options
        ).run(sizes=TINY_LIMITS)
    share.run(**consumed_options)
    assert [path.name for path in share.out.iterdir()] == ["run-0001"]
    assert len(share.delivered()) == len(FILES)
    assert share.verify().ok


@pytest.mark.parametrize(
    ("side", "operation"), [("source", "list"), ("source", "read"), ("output", "write")]
)
def test_transient_errors_are_retried(share, monkeypatch, side, operation):
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    assert build_faulty_job(share.put(FILES), side, operation, "", "ETIMEDOUT", times=3).run().ok
    assert len(share.delivered()) == len(FILES)


def test_persistent_error_fails_its_document(share, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))
    run = build_faulty_job(share.put(FILES), "source", "read", "b/y", "EIO").run()
    assert (run.count("failed"), count_fault_calls(share)) == (1, 3)


def test_exceeding_max_errors_stops_run(share):
    share.put({str(n): "x" for n in range(60)})
    with pytest.raises(reshelve.Stopped, match="max_errors is 3") as stop:
        build_faulty_job(share, "source", "read", "", "EACCES", max_errors=3).run(sizes=TINY_LIMITS)
    assert 3 < stop.value.run.count("failed") < 30
    assert stop.value.run.balanced
    assert (
        build_faulty_job(share, "source", "read", "/59", "EACCES", max_errors=1)
        .run()
        .count("failed")
        == 1
    )


def test_file_modified_after_read_is_not_delivered(share):
    class ModifySource(ColumnStage):
        def columns(self, scope):
            if scope.context.cache:
                share.put({"a": "9"}, date=(2020, 1, 1))
            return {}

    run = share.put({"a": "1", "b": "2"}, date=(2020, 1, 1)).run({"type": "hash"}, ModifySource())
    assert "changed after it was examined" in get_column_by_path(run, "reason")["a"]
    assert set(read_file_tree(share.out)) == {"b", "b" + SUFFIX}
