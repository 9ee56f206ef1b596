"""A dry run through ten stages into BFS: its time, and the peak memory and disk that it takes.

python benchmarks/scale.py DIRECTORY SHAPE...

A shape is a number of invented documents, or one of: copies, sparse, flat, deep, huge.
The last three are real files, which are migrated.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import psutil

import reshelve
from synthetic import Synthetic

STAGES = [
    {"type": "protect", "paths": "Board/**"},
    {"type": "duplicates", "action": "skip"},
    {"type": "trivial", "extensions": "tmp", "action": "skip"},
    {"type": "obsolete", "before": "7 years"},
    {"type": "set", "field": "number", "expression": "'No. #{size}'"},
    {"type": "lookup", "field": "owner", "values": {f"user{n}": f"person {n}" for n in range(900)}},
    {"type": "cleanse_name", "regex": " final", "replacement": ""},
    {"type": "set", "field": "isLarge", "expression": "#{size} > 1000000"},
    {"type": "override_path", "pattern": "'/Archive' + '#{rd.path}'", "when": "#{isObsolete}"},
    {"type": "rename_duplicates"},
]
MAPPINGS = [{"source": "owner", "target": "cm:author"}, {"source": "number", "target": "cm:title"}]


class Sparse(Synthetic):
    """Each document has one of 500 fields."""

    def fields(self):
        return None

    def frames(self):
        field_index = pl.col("id").hash() % 500
        for frame in super().frames():
            yield frame.with_columns(
                **{f"x:f{n}": pl.when(field_index == n).then("name") for n in range(500)}
            )


def create_files(shape: str, root: Path) -> None:
    root.mkdir()
    if shape == "flat":
        for number in range(1_000_000):
            (root / f"{number}.txt").write_text(str(number))
    elif shape == "deep":
        for branch in range(50):
            directory = root / str(branch)
            for depth in range(200):
                (directory := directory / f"f{depth}").mkdir(parents=True)
                (directory / "a.txt").write_text(f"{branch} {depth}")
    else:
        with (root / "huge.bin").open("wb") as file:
            file.truncate(20_000_000_000)


def run_job(shape: str, directory: Path) -> None:
    output, is_real = {"type": "bfs", "path": directory / "out"}, (directory / "share").exists()
    if is_real:
        source = directory / "share"
    elif shape == "sparse":
        source, output = Sparse(documents=1_000_000), output | {"include_unmapped": True}
    else:
        source = (
            Synthetic(documents=int(shape))
            if shape.isdigit()
            else Synthetic(documents=5_000_000, copies=1)
        )
    job = reshelve.Job(source, output, stages=STAGES, mappings=MAPPINGS)
    result = job.run(dry_run=not is_real, history=directory / "history")
    print(
        result,
        result.balanced,
        {n: round(s, 1) for n, s in result.record.seconds.items()},
        file=sys.stderr,
    )


def measure_job(shape: str, directory: Path) -> None:
    directory.mkdir(parents=True)
    if shape in ("flat", "deep", "huge"):
        create_files(shape, directory / "share")
    start_time, peak_bytes, free_bytes = time.perf_counter(), 0, [shutil.disk_usage(directory).free]
    child = subprocess.Popen(
        [sys.executable, __file__, directory, shape], env={**os.environ, "RUN": "1"}
    )
    while child.poll() is None:
        try:
            processes = [parent := psutil.Process(child.pid), *parent.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
        except psutil.Error:
            pass
        free_bytes.append(shutil.disk_usage(directory).free)
        time.sleep(0.05)
    seconds = time.perf_counter() - start_time
    sizes = f"{peak_bytes / 1e9:.1f} GB | {(free_bytes[0] - min(free_bytes)) / 1e9:.1f} GB of disk"
    print(
        f"| {shape} | {seconds:.1f} s | {sizes} |{' FAILED' * bool(child.returncode)}", flush=True
    )
    shutil.rmtree(directory)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        if os.environ.get("RUN"):
            run_job(name, Path(sys.argv[1]))
        else:
            measure_job(name, Path(sys.argv[1]) / f"scale-{name}")
