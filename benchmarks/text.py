"""Time text extraction beside a warm JVM Tika, each on one core, by format.

    python benchmarks/text.py DOCUMENTS tika-app.jar

Both sides read embedded files, and neither runs OCR. Each makes several passes in one process, and
its quickest pass counts. A document's format is its extension.
"""

import argparse
import io
import os
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from reshelve.content import ExtractionOptions
from reshelve.content.extraction import extract_document


def time_reshelve(paths: list[Path], passes: int) -> list[float]:
    def time_document(path: Path) -> float:
        start_time = time.perf_counter()
        extract_document(io.BytesIO(path.read_bytes()), io.StringIO().write, ExtractionOptions())
        return time.perf_counter() - start_time

    return min(([time_document(path) for path in paths] for _ in range(passes)), key=sum)


def time_tika(paths: list[Path], passes: int, jar: Path) -> list[float]:
    command = ["java", "-cp", jar, Path(__file__).with_name("TikaLoop.java"), str(passes)]
    path_lines = "\n".join(map(str, paths))
    result = subprocess.run(command, input=path_lines, capture_output=True, text=True, check=True)
    lines = (line.split()[1:] for line in result.stdout.splitlines() if line.startswith("pass "))
    return min(([float(word) for word in line] for line in lines), key=sum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("jar", type=Path)
    parser.add_argument("--passes", type=int, default=15)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    paths = sorted(path for path in arguments.documents.rglob("*") if path.is_file())
    times = zip(
        paths,
        time_reshelve(paths, arguments.passes),
        time_tika(paths, arguments.passes, arguments.jar),
        strict=True,
    )
    formats = defaultdict(list)
    for path, *timings in times:
        for name in (path.suffix.lower().lstrip("."), "all"):
            formats[name].append((path.stat().st_size, *timings))
    print("| Format | Files | MB/s | Files/s | Times Tika |\n|---|---|---|---|---|")
    for name, rows in sorted(formats.items(), key=lambda pair: -len(pair[1])):
        size, own_seconds, peer_seconds = map(sum, zip(*rows, strict=True))
        rates = f"{size / own_seconds / 1e6:.0f} | {len(rows) / own_seconds:.0f}"
        print(f"| {name} | {len(rows)} | {rates} | {peer_seconds / own_seconds:.1f}x |")
        if name == "all":
            total = f"reshelve {own_seconds:.2f} s; Tika {peer_seconds:.2f} s (target 2.5x)"
    print(total)


if __name__ == "__main__":
    main()
