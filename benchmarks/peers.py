"""Time reshelve beside rclone, fclones, zip and Java, as whole processes on a generated share.

    python benchmarks/peers.py --directory /dev/shm/bench [CASE ...]

Runs alternate between the two sides, and the median of each is reported. Every run ends with
`sync`, inside the time. After each case, the two sides' results are checked against each other.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from share import make_share

RESHELVE = str(Path(sys.executable).with_name("reshelve"))
Command = list[str | Path]
_ENTRIES = {
    "aspects": "cm:titled,cm:author",
    "cm:title": "#{name}",
    "cm:description": "Moved from #{source_path}, where it had #{size} bytes.",
    "cm:author": "#{owner}",
    "ex:size": "#{size}",
    "ex:kind": "#{mime_type}",
}


@dataclass
class Bench:
    directory: Path
    scale: float
    seed: int
    repeats: int

    def __post_init__(self) -> None:
        self.history, self.log = self.directory / "history", self.directory / "stdout"
        self.own_output, self.peer_output = self.directory / "ours", self.directory / "theirs"

    def get_share(self, file_count: int, median_size: int) -> tuple[Path, int]:
        file_count = round(file_count * self.scale)
        root = self.directory / f"share-{file_count}-{median_size}-{self.seed}"
        if not root.exists():
            shutil.rmtree(self.directory / "unfinished", ignore_errors=True)
            make_share(self.directory / "unfinished", file_count, median_size, self.seed)
            (self.directory / "unfinished").rename(root)
        return root, file_count

    def build_job_command(
        self, share: Path, extra_tables: str = "", source: str = "filesystem"
    ) -> Command:
        file = self.directory / "job.toml"
        file.write_text(f"[source]\ntype = '{source}'\npath = '{share}'\n{extra_tables}")
        return [RESHELVE, "run", file, "--json"]

    def get_bfs_tree(self) -> tuple[Path, int]:
        """Return a BFS tree whose sidecars have ten entries, and its file count."""
        share, file_count = self.get_share(200_000, 4_000)
        tree = share.with_name(f"bfs-{share.name}")
        if not tree.exists():
            mappings = "".join(
                f"[[mapping]]\ntarget = '{target}'\nexpression = \"'{text}'\"\n"
                for target, text in _ENTRIES.items()
            )
            self.time_command(
                self.build_job_command(
                    share, f"{mappings}[output]\ntype = 'bfs'\npath = '{self.own_output}'"
                )
            )
            self.own_output.rename(tree)
        return tree, file_count

    def clear(self) -> None:
        for directory in (self.history, self.own_output, self.peer_output):
            shutil.rmtree(directory, ignore_errors=True)

    def time_command(self, command: Command) -> float:
        environment = {**os.environ, "RESHELVE_HISTORY": str(self.history), "RCLONE_CONFIG": ""}
        os.sync()
        start_time = time.perf_counter()
        with self.log.open("wb") as log:
            result = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, env=environment)
        os.sync()
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr.decode()}")
        return time.perf_counter() - start_time

    def time_both(
        self, own_command: Command, peer_command: Command, *, fresh: bool
    ) -> tuple[float, float, dict, str]:
        """Return the median seconds of both commands, and the last output of each."""
        times: tuple[list[float], list[float]] = ([], [])
        outputs = ["", ""]
        for _ in range(self.repeats):
            for side, command in enumerate((own_command, peer_command)):
                if fresh:
                    self.clear()
                times[side].append(self.time_command(command))
                outputs[side] = self.log.read_text()
        return (
            statistics.median(times[0]),
            statistics.median(times[1]),
            json.loads(outputs[0]),
            outputs[1],
        )

    def build_copy_commands(self, share: Path) -> tuple[Command, Command]:
        return [RESHELVE, "migrate", share, self.own_output, "--json"], [
            "rclone",
            "copy",
            share,
            self.peer_output,
        ]


def time_migration(bench: Bench) -> tuple[float, float]:
    share, file_count = bench.get_share(200_000, 4_000)
    own_seconds, peer_seconds, summary, _ = bench.time_both(
        *bench.build_copy_commands(share), fresh=True
    )
    assert summary["outcomes"]["written"]["files"] == file_count
    assert sum(len(names) for _, _, names in os.walk(bench.peer_output)) == file_count
    return own_seconds, peer_seconds


def time_crawl(bench: Bench) -> tuple[float, float]:
    share, file_count = bench.get_share(1_000_000, 100)
    own_seconds, peer_seconds, summary, listing = bench.time_both(
        bench.build_job_command(share), ["rclone", "lsjson", "-R", share], fresh=True
    )
    assert summary["found"]["files"] == file_count == listing.count('"IsDir":false')
    return own_seconds, peer_seconds


def time_duplicates(bench: Bench) -> tuple[float, float]:
    share, _ = bench.get_share(200_000, 4_000)
    job = bench.build_job_command(share, "[[stage]]\ntype = 'duplicates'\n")
    own_seconds, peer_seconds, summary, report = bench.time_both(
        job, ["fclones", "group", share], fresh=True
    )
    assert (
        f"in {summary['flags']['isDuplicate']['files']} files"
        in report.split("# Redundant")[1][:80]
    )
    return own_seconds, peer_seconds


def time_rerun(bench: Bench) -> tuple[float, float]:
    share, file_count = bench.get_share(1_000_000, 100)
    for command in bench.build_copy_commands(share):
        bench.time_command(command)
    before = _get_tree_size(bench.history)
    own_seconds, peer_seconds, summary, _ = bench.time_both(
        *bench.build_copy_commands(share), fresh=False
    )
    assert summary["outcomes"]["unchanged"]["files"] == file_count
    growth = (_get_tree_size(bench.history) - before) // bench.repeats
    print(f"  (the history holds {before:,} bytes, and each rerun adds {growth:,})")
    return own_seconds, peer_seconds


def time_verification(bench: Bench) -> tuple[float, float]:
    share, file_count = bench.get_share(200_000, 4_000)
    for command in bench.build_copy_commands(share):
        bench.time_command(command)
    checks = (
        [RESHELVE, "verify", "--source", "--json"],
        ["rclone", "check", share, bench.peer_output],
    )
    own_seconds, peer_seconds, report, _ = bench.time_both(*checks, fresh=False)
    assert report["counts"]["file"] == report["counts"]["source"] == {"intact": file_count}
    return own_seconds, peer_seconds


def _build_java_command(bench: Bench, tree: Path) -> Command:
    source = Path(__file__).with_name("LoadAll.java")
    subprocess.run(["javac", "-d", bench.directory, source], check=True)
    return ["java", "-cp", bench.directory, "LoadAll", tree]


def time_sidecars(bench: Bench) -> tuple[float, float]:
    tree, file_count = bench.get_bfs_tree()
    own_seconds, peer_seconds, summary, count = bench.time_both(
        bench.build_job_command(tree, source="bfs"), _build_java_command(bench, tree), fresh=True
    )
    assert summary["outcomes"]["scanned"]["files"] == file_count
    assert int(count) == 10 * file_count + 4 * summary["found"]["folders"]
    return own_seconds, peer_seconds


def time_check(bench: Bench) -> tuple[float, float]:
    tree, _ = bench.get_bfs_tree()
    own_seconds, peer_seconds, report, _ = bench.time_both(
        [RESHELVE, "check", tree, "--json"], _build_java_command(bench, tree), fresh=True
    )
    assert report["ok"]
    return own_seconds, peer_seconds


def time_zips(bench: Bench) -> tuple[float, float]:
    (share, file_count), (tree, _) = bench.get_share(200_000, 4_000), bench.get_bfs_tree()
    job = bench.build_job_command(
        share, f"[output]\ntype = 'bfs'\npath = '{bench.own_output}'\nzip = true\nbatch_size = 1000"
    )
    peer: Command = [
        "sh",
        "-c",
        'mkdir "$1" && zip -qr0 "$1/all.zip" "$2"',
        "sh",
        bench.peer_output,
        tree,
    ]
    own_seconds, peer_seconds, summary, _ = bench.time_both(job, peer, fresh=True)
    assert summary["outcomes"]["written"]["files"] == file_count
    return own_seconds, peer_seconds


def _get_tree_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


CASES: dict[str, tuple[Callable[[Bench], tuple[float, float]], str, float]] = {
    "migrate": (time_migration, "rclone copy", 2),  # 1.5 on a disk
    "crawl": (time_crawl, "rclone lsjson -R", 2),
    "duplicates": (time_duplicates, "fclones group", 1.5),
    "rerun": (time_rerun, "rclone copy", 2),
    "verify": (time_verification, "rclone check", 2),
    "sidecars": (time_sidecars, "Java's loadFromXML", 2),
    "check": (time_check, "Java's loadFromXML", 2),
    "zips": (time_zips, "zip -0 of a finished tree", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument(
        "--directory", type=Path, required=True, help="holds the shares between runs"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of files")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if missing := [
        peer for peer in ("rclone", "fclones", "zip", "javac") if not shutil.which(peer)
    ]:
        sys.exit(f"install {' and '.join(missing)} first")
    bench = Bench(
        arguments.directory.absolute() / "reshelve-bench",
        arguments.scale,
        arguments.seed,
        arguments.repeats,
    )
    for name in arguments.cases or CASES:
        case, peer, target = CASES[name]
        bench.clear()
        own_seconds, peer_seconds = case(bench)
        print(
            f"{name}: {own_seconds:.2f} s; {peer} {peer_seconds:.2f} s; "
            f"{peer_seconds / own_seconds:.2f}x (target {target}x)",
            flush=True,
        )
    bench.clear()


if __name__ == "__main__":
    main()
