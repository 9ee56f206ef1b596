"""Time each feature as a whole process, in each way that it is called, on two sizes of share.

    python benchmarks/features.py DATA DIRECTORY [FEATURE ...]

A job runs on a new history, and a query on that of a migration. Python's time includes getting
the documents as a frame. DIRECTORY keeps the shares between runs.
"""

import argparse
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import tomli_w

from mixed import make_mixed_share
from scale import MAPPINGS, STAGES
from scripts import SCRIPTS

BFS = {"type": "bfs", "path": "out"}
SQL = {"url": "sqlite:///names.db", "query": "SELECT n FROM names WHERE name = #{rd.filename}"}
FIELD = {"type": "set", "field": "field0", "expression": "'a'"}
TERMS = {"type": "redaction_terms", "codes": ["EMAIL", "DOB", "PHONE"]}
#: Stages and an output.
JOBS = {
    "migrate": ([], BFS),
    "ten stages": (STAGES, BFS),
    "zips": ([], BFS | {"zip": True, "batch_size": 1_000}),
    "hash": ([{"type": "hash"}], None),
    "duplicates": ([{"type": "duplicates"}], None),
    "subfiles": ([{"type": "subfiles"}], None),
    "extract_text": ([{"type": "extract_text"}], None),
    "pii": ([{"type": "pii"}], None),
    "near_duplicates": ([{"type": "near_duplicates"}], None),
    "idx": ([{"type": "extract_text"}], {"type": "idx", "path": "out"}),
    "redact": ([TERMS], {"type": "redact", "path": "out"}),
    "sql": ([{"type": "sql", **SQL}], None),
    **{name: ([FIELD, {"type": name, "script": text}], None) for name, text in SCRIPTS.items()},
}
FIRST_DIRECTORY = "Team 0/Project 0"
#: A command's arguments, and the equivalent Python.
COMMANDS = {
    "scan": ("scan share", "r.scan('share')"),
    "scan --pii": ("scan share --pii", "r.scan('share', pii=True)"),
    "migrate": ("migrate share out", None),
}
QUERIES = {
    "rerun": ("migrate share out", "r.Job('share', 'out', name='migrate').run().documents"),
    "verify --source": ("verify --source", "r.History().verify(source=True)"),
    "check": ("check out", "r.check('out')"),
    "explain": ("explain", f"r.History().explain({FIRST_DIRECTORY!r})"),
    "query": ("query by_type", "r.History().query('by_type')"),
    "report": ("report --out report.html", "r.History().report()"),
    "review": ("review --out review.xlsx", "r.review(out='review.xlsx')"),
    "fields": ("fields share", None),
    "runs": ("runs", "r.History().runs()"),
}


def time_python(*argv: str, fresh: bool) -> str:
    for path in ("out", "history") * fresh:
        shutil.rmtree(path, ignore_errors=True)
    for path in ("report.html", "review.xlsx"):
        Path(path).unlink(missing_ok=True)
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *argv], capture_output=True, text=True)
    # A few documents of the share are meant to fail.
    if result.returncode > 1 or "Traceback" in result.stderr:
        sys.exit(f"{argv} failed:\n{result.stderr}")
    return f"{time.perf_counter() - start_time:.1f}"


def time_interfaces(name: str) -> list[str]:
    """Return the seconds that feature `name` takes as a command, as a job file and in Python."""
    fresh = name not in QUERIES
    if not fresh and not Path("history/migrated").exists():
        time_python("-m", "reshelve", "migrate", "share", "out", fresh=True)
        Path("history/migrated").touch()
    command, python = (COMMANDS | QUERIES).get(name, (None, None))
    times = ["", "", ""]
    if command:
        argv = [*command.split(), *[FIRST_DIRECTORY] * (name == "explain")]
        times[0] = time_python("-m", "reshelve", *argv, fresh=fresh)
    if name in JOBS:
        stages, output = JOBS[name]
        mappings = MAPPINGS if stages is STAGES else []
        job = {"source": {"type": "filesystem", "path": "share"}, "stage": stages}
        job |= {"mapping": mappings, **({"output": output} if output else {})}
        Path("job.toml").write_text(tomli_w.dumps(job))
        times[1] = time_python("-m", "reshelve", "run", "job.toml", fresh=fresh)
        python = f"r.Job('share', {output}, stages={stages}, mappings={mappings}).run().documents"
    if python:
        times[2] = time_python("-c", f"import reshelve as r; {python}", fresh=fresh)
    return times


def create_inputs(directory: Path, file_count: int, data: Path, seed: int) -> None:
    make_mixed_share(directory / "share", file_count, data, seed, real=False)
    with closing(sqlite3.connect(directory / "names.db")) as database, database:
        database.execute("CREATE TABLE names (name TEXT PRIMARY KEY, n INTEGER)")
        rows = ((path.name, n) for n, path in enumerate(directory.glob("share/*/*/*")))
        database.executemany("INSERT INTO names VALUES (?, ?)", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "directory"):
        parser.add_argument(name, type=lambda arguments: Path(arguments).absolute())
    parser.add_argument("features", nargs="*")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 10_000])
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["RESHELVE_HISTORY"] = "history"
    print("| Feature |" + " Command | Job file | Python |" * len(arguments.sizes))
    for name in arguments.features or dict.fromkeys([*COMMANDS, *JOBS, *QUERIES]):
        times = []
        for file_count in arguments.sizes:
            if not (directory := arguments.directory / f"{file_count}-{arguments.seed}").exists():
                create_inputs(directory, file_count, arguments.data, arguments.seed)
            os.chdir(directory)
            times += time_interfaces(name)
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
