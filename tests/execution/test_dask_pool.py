"""Tests with a real Dask scheduler and workers, with all sockets on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import distributed
import pytest

import reshelve
from fixtures.faults import FaultyExtractText
from fixtures.support import (
    ROOT,
    SKIP_DUPLICATES,
    TINY_LIMITS,
    build_zip_bytes,
    get_column_by_path,
    read_file_tree,
    run_cli,
)
from reshelve.tasks import extract_text

LOOPBACK_ARGUMENTS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
STAGES = ({"type": "subfiles"}, SKIP_DUPLICATES, {"type": "extract_text"}, {"type": "pii"})


class DaskCluster:
    def __init__(self, directory):
        self.directory, self.processes = directory, []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self.start_process("scheduler", "--port", str(port))
        self.client = distributed.Client(self.address, timeout=60, set_as_default=False)

    def start_process(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_ARGUMENTS]
        paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        self.processes.append(
            subprocess.Popen(
                command,
                cwd=self.directory,
                env={**os.environ, "PYTHONPATH": paths},
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
        return self.processes[-1]

    def add_worker(self, *extra_arguments):
        return self.start_process("worker", self.address, "--nthreads", "1", *extra_arguments)


@pytest.fixture
def dask(tmp_path_factory):
    cluster = DaskCluster(tmp_path_factory.mktemp("dask"))
    yield cluster
    cluster.client.close()
    for process in cluster.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def populate_share(share):
    files = {
        f"d{n % 4}/{n}.txt": f"text {n % 20} of pat{n % 20}@example.org"
        for n in (*range(9), 20, 21)
    }
    return share.put({**files, "z.zip": build_zip_bytes({"in.txt": "inside"})}, date=(2020, 1, 1))


def test_replacing_a_killed_worker_does_not_change_the_result(share, dask, monkeypatch):
    from reshelve.execution.dask_pool import DaskPool

    first_worker, submit, task_names = dask.add_worker("--no-nanny"), DaskPool._submit, []

    def submit_and_kill(cluster, function, task):
        future = submit(cluster, function, task)
        task_names.append(function.__name__)
        if task_names.count("write_staging_files") == 3 and first_worker.poll() is None:
            dask.add_worker("--no-nanny")
            first_worker.kill()
            first_worker.wait()
        return future

    monkeypatch.setattr(DaskPool, "_submit", submit_and_kill)
    cluster_run = populate_share(share).run(*STAGES, cluster=dask.client, sizes=TINY_LIMITS)
    assert {"list_tree_entries", "read_documents", "write_staging_files"} <= set(task_names)
    assert (first_worker.returncode, cluster_run.ok, share.verify(source=True).ok) == (
        -9,
        True,
        True,
    )
    delivered, rows = read_file_tree(share.out), cluster_run.documents.drop("run_id")
    shutil.rmtree(share.out)
    shutil.rmtree(share.history)
    assert rows.equals(share.run(*STAGES).documents.drop("run_id"))
    assert read_file_tree(share.out) == delivered


def test_worker_crash_fails_only_its_document(share, dask, monkeypatch):
    monkeypatch.setattr(extract_text, "ExtractText", FaultyExtractText)
    dask.add_worker("--nanny")
    run = share.put({"a": "a", "dies": "dies"}).tag({"type": "extract_text"}, cluster=dask.client)
    assert get_column_by_path(run, "outcome") == {"a": "scanned", "dies": "failed"}
    assert "worker process terminated" in get_column_by_path(run, "reason")["dies"]


def test_cli_runs_on_a_cluster(share, dask):
    dask.add_worker("--no-nanny")
    job = populate_share(share).job_file('[[stage]]\ntype = "extract_text"')
    result = run_cli("run", job, "--cluster", dask.address, "--history", share.history)
    assert (result.status, len(share.delivered())) == (0, 12)
    task_prefixes = dask.client.run_on_scheduler(
        lambda dask_scheduler: list(dask_scheduler.task_prefixes)
    )
    assert "read_documents" in task_prefixes


def test_inaccessible_source_and_lost_scheduler_are_reported(share, dask, monkeypatch):
    from reshelve.execution import dask_pool

    dask.add_worker("--no-nanny")
    with monkeypatch.context() as patch:
        patch.setattr(dask_pool, "_sample_source_paths", lambda sources: ["/not/mounted/a.txt"])
        with pytest.raises(reshelve.Refused, match="cannot access /not/mounted; mount it"):
            populate_share(share).run(cluster=dask.client)
    submit = dask_pool.DaskPool._submit

    def submit_and_kill(self, function, task):
        if function.__name__ == "write_staging_files":
            dask.scheduler.kill()
        return submit(self, function, task)

    monkeypatch.setattr(dask_pool.DaskPool, "_submit", submit_and_kill)
    with (
        distributed.Client(dask.address, timeout=2, set_as_default=False) as client,
        pytest.raises(reshelve.Stopped, match="lost the connection to the cluster"),
    ):
        share.run(cluster=client, sizes=TINY_LIMITS)
    assert share.run().ok
    assert share.verify().ok
