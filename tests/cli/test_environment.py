"""Runs under cron and in locked-down containers."""

import json
import os
import pty
import shlex
import signal
import subprocess
import time

import pytest

import reshelve
from fixtures.support import build_cli_command, require_program, run_cli, skip_missing

RESHELVE = shlex.join(build_cli_command())
#: Enough files for a run to start its workers.
MANY_FILES = {f"{index % 9}/{index}.txt": str(index) for index in range(2_500)}
HOSTILE_NAME = "a\x1b]0;title\x07\x9b2J\u202e\n.txt"


def run_shell(script, directory, *prefix, **options):
    arguments = [*prefix, require_program("bash"), "-c", script]
    result = subprocess.run(arguments, cwd=directory, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_with_private_mounts(script, directory):
    """Run `script` in a mount namespace of its own."""
    prefix = (require_program("unshare"), "--mount")
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        skip_missing("the right to mount")
    return run_shell(f"set -e; {script}", directory, *prefix)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2> >(true)", "<&- >&- 2>&-"])
def test_migration_completes_without_standard_error(share, redirection):
    share.put(MANY_FILES if "<&-" in redirection else {"a": "x"})
    result = run_shell(f"{RESHELVE} migrate share out {redirection}", share.folder)
    assert result.returncode == 0
    assert share.verify(source=True).ok


def test_full_standard_output_is_reported_after_the_whole_chain(share):
    job_text = share.put({"a": "x"}).job_file().read_text()
    (share.folder / "second.toml").write_text(job_text.replace('"out"', '"second"'))
    result = run_shell(f"{RESHELVE} run job.toml second.toml >/dev/full", share.folder)
    assert result.returncode == 3
    assert "cannot write to standard output: no space left on device" in result.stderr
    assert (share.folder / "second" / "a").read_text() == "x"


def test_query_stops_silently_when_its_reader_has_gone(tmp_path):
    query = f"{RESHELVE} query 'SELECT range FROM range(500000)' --format csv"
    result = run_shell(f"set -o pipefail; {query} | head -n 1", tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (3, "range\n", "")


def test_user_without_home_directory_can_scan_query_and_report(share):
    # In a user namespace, the files of the current user belong to a uid with no passwd entry.
    prefix = (require_program("unshare"), "--map-user=43210", "--map-group=43210")
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        skip_missing("user namespaces")
    share.put({"a.txt": "Write to pat@example.org."})
    refused = run_shell(f"{RESHELVE} runs", share.folder, *prefix, env={})
    assert refused.returncode == 2
    assert "no home directory; pass --history" in refused.stderr
    commands = ("scan share --pii", "report", "migrate share out", "verify --source", "doctor")
    script = " && ".join(f"{RESHELVE} {arguments}" for arguments in commands)
    result = run_shell(script, share.folder, *prefix, env={"RESHELVE_HISTORY": share.history})
    assert result.returncode == 0, result.stderr
    assert share.sql("SELECT count(*) FROM documents WHERE fields['hasPii'] = ['true']") == [(1,)]


def test_read_only_container_migrates_and_names_what_parsers_need(share):
    share.put(MANY_FILES)
    work_directory = shlex.quote(str(share.folder))
    read_only = " ".join(("/dev/shm", "/tmp", "/var/tmp"))
    script = f"""
        mount --bind {work_directory} {work_directory}
        for path in {read_only}; do
            mount --rbind $path $path; mount -o remount,bind,ro $path
        done
        unset TMPDIR; cd /var/tmp
        {RESHELVE} migrate {work_directory}/share {work_directory}/out
        {RESHELVE} verify --source
        {RESHELVE} query overview
        {RESHELVE} scan {work_directory}/share
        {RESHELVE} scan {work_directory}/share --pii
    """
    result = run_with_private_mounts(script, share.folder)
    assert result.returncode == 3, result.stderr
    assert "writable /dev/shm" in result.stderr.splitlines()[-1]
    assert len(share.delivered()) == len(MANY_FILES)
    assert share.sql("SELECT reason_code FROM runs") == [(None,), (None,), ("workers_unavailable",)]


@pytest.mark.parametrize(
    "arguments", ["query 'SELECT range FROM range(50000)' --out a.xlsx", "review --out a.xlsx"]
)
def test_full_temporary_directory_is_named_and_leaves_no_workbook(share, arguments):
    share.put({f"{index}.txt": "x" for index in range(400)}).tag()
    script = f"""
        mkdir small; mount -t tmpfs -o size=16k tmpfs small
        TMPDIR=$PWD/small {RESHELVE} {arguments}
    """
    result = run_with_private_mounts(script, share.folder)
    assert result.returncode == 3
    assert result.stderr.endswith("small is full; free space there or set TMPDIR\n")
    assert not list(share.folder.glob("*a.xlsx*"))


def test_compacting_on_a_full_disk_stops_and_loses_nothing(share):
    share.put({"a": "x"})
    script = f"""
        mkdir history; mount -t tmpfs -o size=2m tmpfs history
        {RESHELVE} migrate share out --quiet; echo y > share/b
        {RESHELVE} migrate share out --quiet
        cat /dev/zero > history/ballast 2>/dev/null || true
        {RESHELVE} history compact || echo "status $?"
        rm history/ballast; {RESHELVE} verify --source --quiet
    """
    result = run_with_private_mounts(script, share.folder)
    assert (result.returncode, result.stdout) == (0, "status 3\n")
    assert "no space left on device" in result.stderr


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_terminal_gets_no_control_characters_from_a_name(share, output_format):
    share.put({HOSTILE_NAME: "x"}).tag()
    controller, terminal = pty.openpty()
    arguments = ("query", "SELECT name FROM latest", "--format", output_format)
    subprocess.run(build_cli_command(*arguments), stdout=terminal, check=True)
    output = os.read(controller, 65_536).decode()
    assert "title" in output
    assert all(line.isprintable() for line in output.split("\r\n"))
    if output_format == "json":
        assert json.loads(output) == [{"name": HOSTILE_NAME}]
    if output_format == "csv":
        assert HOSTILE_NAME in run_cli(*arguments).out


def test_hangup_interrupts_the_run_and_is_recorded(share):
    job = share.put({"a": "x", "b": "y"}).job_file('[[stage]]\ntype = "pause"\nseconds = 60')
    log_file = share.folder / "run.log"
    process = subprocess.Popen(
        build_cli_command("run", job, "--quiet", "--log-file", log_file),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    while not (log_file.exists() and 'step "write" started' in log_file.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 3
    assert reshelve.History().runs()["reason_code"].to_list() == ["interrupted"]
