"""What a migration costs the coordinator and the scheduler, with two Dask workers on loopback.

python benchmarks/cluster.py SHARE NEW_DIRECTORY
"""

import subprocess
import sys
import time
from pathlib import Path

import distributed
import psutil

import reshelve

ADDRESS = "tcp://127.0.0.1:18786"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def start_dask_process(*arguments: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-m", "dask", *arguments, *LOOPBACK], stderr=subprocess.DEVNULL
    )


def get_cpu_seconds(processes: list[psutil.Process]) -> list[float]:
    return [sum(process.cpu_times()[:2]) for process in processes]


def main(share: Path, directory: Path) -> None:
    dask_processes = [start_dask_process("scheduler", "--port", ADDRESS.rpartition(":")[2])]
    dask_processes += [
        start_dask_process("worker", ADDRESS, "--nthreads", "1", "--no-nanny") for _ in range(2)
    ]
    try:
        with distributed.Client(ADDRESS, timeout=60) as client:
            client.wait_for_workers(2)
            job = reshelve.Job(share, directory / "out")
            processes = [
                psutil.Process(),
                *(psutil.Process(dask_process.pid) for dask_process in dask_processes),
            ]
            before, start_time = get_cpu_seconds(processes), time.perf_counter()
            run = job.run(history=directory / "history", cluster=client)
            seconds, file_count = time.perf_counter() - start_time, run.record.found["files"]
            coordinator, scheduler, *workers = (
                (after - first) / file_count * 1e6
                for first, after in zip(before, get_cpu_seconds(processes), strict=True)
            )
        print(f"{file_count:,} files in {seconds:.1f} s. Processor time for each, in microseconds:")
        print(
            f"coordinator {coordinator:.0f}, scheduler {scheduler:.0f}, workers {sum(workers):.0f}"
        )
    finally:
        for process in dask_processes:
            process.kill()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
