"""One full job, beside fclones, Tika, Presidio and rclone run one after another.

    python benchmarks/chain.py DATA tika-app.jar NEW_DIRECTORY [--files N]

Each peer has all cores and starts once. Presidio has no language model, and gets short chunks, on
which it is quickest. The chain writes no sub-files, sidecars or history.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from multiprocessing import Pool
from pathlib import Path

from mixed import make_mixed_share

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

JOB = """
source = { type = "filesystem", path = "share" }
stage = [
  { type = "subfiles" },
  { type = "duplicates", action = "skip" },
  { type = "trivial", extensions = "tmp", action = "skip" },
  { type = "obsolete", before = "7 years" },
  { type = "extract_text", fail_on_error = false },
  { type = "pii" },
]
mapping = [
  { source = "docAuthor", target = "cm:author" },
  { source = "piiStatus", target = "cm:description" },
]
output = { type = "bfs", path = "ours" }
"""
CHUNK_CHARACTERS = 3_000


@cache
def get_analyzer():
    from fixtures import presidio_baseline

    return presidio_baseline.build_analyzer()


def count_findings(path: Path) -> int:
    with path.open(encoding="utf-8", errors="replace") as file:
        chunks = iter(lambda: file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS), "")
        return sum(len(get_analyzer().analyze(chunk, "en")) for chunk in chunks)


@contextmanager
def measure_seconds(seconds: dict[str, float], name: str):
    os.sync()
    start_time = time.perf_counter()
    yield
    os.sync()
    seconds[name] = time.perf_counter() - start_time


def run_command(*command: object, standard_input: str = "") -> str:
    result = subprocess.run(
        list(map(str, command)), input=standard_input, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return result.stdout


def run_peer_chain(jar: Path) -> dict[str, float]:
    seconds: dict[str, float] = {}
    share = Path("share").absolute()
    run_command("javac", "-cp", jar, "-d", "classes", Path(__file__).with_name("TikaAll.java"))
    with measure_seconds(seconds, "fclones"):
        groups = json.loads(run_command("fclones", "group", "--format", "json", share))["groups"]
        copies = {path for group in groups for path in group["files"][1:]}
        all_paths = run_command("find", share, "-type", "f", "!", "-name", "*.tmp").splitlines()
        unique_paths = [path for path in all_paths if path not in copies]
    with measure_seconds(seconds, "Tika"):
        os.mkdir("texts")
        run_command(
            "java",
            "-cp",
            f"{jar}:classes",
            "TikaAll",
            "texts",
            standard_input="\n".join(unique_paths),
        )
    with measure_seconds(seconds, "Presidio"), Pool() as pool:
        assert sum(pool.imap_unordered(count_findings, Path("texts").iterdir(), 8))
    with measure_seconds(seconds, "rclone"):
        names = "\n".join(os.path.relpath(path, share) for path in unique_paths)
        run_command(
            "rclone", "copy", "--files-from-raw", "-", share, "theirs", standard_input=names
        )
    assert sum(len(names) for _, _, names in os.walk("theirs")) == len(unique_paths)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "jar", "directory"):
        parser.add_argument(name, type=lambda arguments: Path(arguments).absolute())
    parser.add_argument("--files", type=int, default=5_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    arguments.directory.mkdir()
    make_mixed_share(arguments.directory / "share", arguments.files, arguments.data, arguments.seed)
    os.chdir(arguments.directory)
    Path("job.toml").write_text(JOB)
    own_seconds: dict[str, float] = {}
    with measure_seconds(own_seconds, "all"):
        command = (sys.executable, "-m", "reshelve", "run", "job.toml", "--history", "h", "--json")
        summary = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert summary["status"] == "complete"
    print(summary["found"], {name: n["items"] for name, n in summary["outcomes"].items()})
    peer_seconds = run_peer_chain(arguments.jar)
    for steps in (summary["seconds"], peer_seconds):
        print(", ".join(f"{name} {n:.1f} s" for name, n in steps.items() if n >= 0.05))
    total = sum(peer_seconds.values())
    print(
        f"{own_seconds['all']:.1f} s; the chain {total:.1f} s; "
        f"{total / own_seconds['all']:.1f}x (target 10x)"
    )
    shutil.rmtree(arguments.directory)


if __name__ == "__main__":
    main()
