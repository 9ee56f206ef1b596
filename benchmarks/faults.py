"""Kill a migration at random moments and fill its disk, then compare it with an uninterrupted one.

    sudo python benchmarks/faults.py --directory /dev/shm/bench

It mounts a small tmpfs as the output's disk, so it needs root on Linux.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from share import make_share

RESHELVE = str(Path(sys.executable).with_name("reshelve"))
JOB = """name = "{name}"
[source]
type = "filesystem"
path = "share"
[[stage]]
type = "duplicates"
action = "skip"
[[stage]]
type = "trivial"
extensions = "tmp"
action = "skip"
[output]
type = "bfs"
path = "{output}"
"""


def hash_tree(directory: Path) -> dict[str, str | None]:
    return {
        str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest()
        if path.is_file()
        else None
        for path in directory.rglob("*")
    }


def list_session_processes(leader_pid: int) -> dict[int, bytes]:
    command_lines = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, session = (directory / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(session) == leader_pid and state != "Z":
                command_lines[int(directory.name)] = (directory / "cmdline").read_bytes()
    return command_lines


def inject_fault(job: Path, delay_seconds: float, fault: str) -> bool:
    """Start `job`, inject `fault` after `delay_seconds`, and return whether that ended the run."""
    stream_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = subprocess.Popen([RESHELVE, "run", job], start_new_session=True, **stream_options)
    time.sleep(delay_seconds)
    workers = [
        pid for pid, argv in list_session_processes(process.pid).items() if b"LokyProcess" in argv
    ]
    is_injected = process.poll() is None and (fault != "SIGKILL a worker" or bool(workers))
    with suppress(ProcessLookupError):
        if is_injected and fault == "SIGKILL a worker":
            os.kill(workers[0], signal.SIGKILL)
            # The run survives a killed worker, so it is killed as well.
            time.sleep(0.5)
            process.kill()
        elif is_injected and fault == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        elif is_injected:
            process.send_signal(getattr(signal, fault))
    errors = process.communicate()[1].decode()
    assert process.returncode in (0, 3, -signal.SIGKILL), (fault, process.returncode, errors)
    deadline = time.monotonic() + 2
    while list_session_processes(process.pid):
        assert time.monotonic() < deadline, "a worker has outlived its run"
        time.sleep(0.05)
    return is_injected and process.returncode != 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--directory", type=Path, required=True)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng, directory = (
        random.Random(arguments.seed),
        arguments.directory.absolute() / "reshelve-faults",
    )
    shutil.rmtree(directory, ignore_errors=True)
    make_share(directory / "share", arguments.files, 4_000, arguments.seed)
    history, disk = directory / "history", directory / "disk"
    os.environ["RESHELVE_HISTORY"] = str(history)
    job, reference = directory / "job.toml", directory / "reference.toml"
    job.write_text(JOB.format(name="broken", output="disk/out"))
    reference.write_text(JOB.format(name="unbroken", output="reference"))

    def run_reshelve(*argv: str | Path) -> tuple[int, dict]:
        result = subprocess.run([RESHELVE, *argv, "--json"], capture_output=True)
        return result.returncode, json.loads(result.stdout)

    def delete_results() -> None:
        for path in (history, disk / "out"):
            shutil.rmtree(path, ignore_errors=True)

    def finish_and_compare() -> None:
        status, summary = run_reshelve("run", job)
        assert status == 0, summary
        assert hash_tree(disk / "out") == expected, (
            "the output differs from that of an uninterrupted run"
        )
        assert run_reshelve("verify", "--source")[0] == 0

    start_time = time.monotonic()
    assert run_reshelve("run", reference)[0] == 0
    full_run_seconds, expected = time.monotonic() - start_time, hash_tree(directory / "reference")
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", disk, "-o"]
    subprocess.run([*mount, f"size={arguments.files * 4}k"], check=True)
    try:
        delete_results()
        status, summary = run_reshelve("run", job)
        assert (status, "no space" in summary["message"]) == (3, True), summary
        subprocess.run([*mount, f"remount,size={arguments.files * 40}k"], check=True)
        finish_and_compare()
        print("A full disk stopped the run, and the next run finished it.")

        fault_counts: Counter[str] = Counter()
        migration_count = 0
        while fault_counts.total() < arguments.kills:
            delete_results()
            # Faults are injected into one migration until it completes, and then another starts.
            while fault_counts.total() < arguments.kills:
                fault = rng.choice(["SIGKILL", "SIGKILL", "SIGKILL a worker", "SIGTERM", "Ctrl-C"])
                if not inject_fault(job, rng.uniform(0.15, 0.8 * full_run_seconds), fault):
                    break
                fault_counts[fault] += 1
            finish_and_compare()
            migration_count += 1
        print(
            f"{dict(fault_counts)} over {migration_count} migrations of {arguments.files:,} files."
        )
        print(
            f"Each output equalled the uninterrupted one in all {len(expected):,} files and "
            "directories."
        )
    finally:
        subprocess.run(["umount", disk], check=True)
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
