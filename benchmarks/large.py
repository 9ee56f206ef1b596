"""The peak memory of any process for a 2 GB text file and a 5 GB zip.

    python benchmarks/large.py DIRECTORY

Each is unpacked, read and written to an index. The directory needs 30 GB.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

JOB = """
source = { type = "filesystem", path = "share" }
stage = [{ type = "subfiles" }, { type = "extract_text" }]
output = { type = "idx", path = "out" }
"""
MEGABYTE = 1_000_000


def generate_prose(rng: random.Random) -> bytes:
    words = ["".join(rng.choices("etaoinshrdlé", k=rng.randint(2, 9))) for _ in range(5000)]
    lines = (" ".join(rng.choices(words, k=12)) + "\n" for _ in range(MEGABYTE // 80))
    return "".join(lines).encode()


def write_text_file(share: Path, block: bytes) -> None:
    with (share / "large.txt").open("wb") as file:
        file.writelines([block] * (2_000 * MEGABYTE // len(block) + 1))


def write_zip_file(share: Path, block: bytes) -> None:
    with zipfile.ZipFile(share / "large.zip", "w") as archive:
        for number in range(50):
            with archive.open(f"{number}.txt", "w") as member:
                member.writelines([b"%d\n" % number, *[block] * (100 * MEGABYTE // len(block) + 1)])


for write_input in (write_text_file, write_zip_file):
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        directory = Path(name)
        (directory / "share").mkdir()
        (directory / "job.toml").write_text(JOB)
        write_input(directory / "share", generate_prose(random.Random(1)))
        command = [sys.executable, "-m", "reshelve", "run", "job.toml", "--history", "h", "--json"]
        start_time = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
            summary = json.load(process.stdout)
            # The peak of the process, or of any worker that it has waited for.
            peak_bytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
        seconds, size = time.perf_counter() - start_time, summary["found"]["bytes"]
        assert set(summary["outcomes"]) == {"written"}
        assert sum(path.stat().st_size for path in (directory / "out").rglob("*.idx")) > 0.99 * size
        print(
            f"{write_input.__name__}: {size / 1e9:.1f} GB in {seconds:.0f} s; peak "
            f"{peak_bytes / 1e6:.0f} MB"
        )
