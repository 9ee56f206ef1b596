"""Time a small rerun when the history holds few runs, and when it holds many.

python benchmarks/long_history.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reshelve
from share import make_share

RUN_COUNT = 500


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        share, output_directory, history = (
            Path(name) / part for part in ("share", "out", "history")
        )
        make_share(share, 1_000, 4_000, 1)
        job = reshelve.Job(share, output_directory, name="migrate")
        command = [
            sys.executable,
            "-m",
            "reshelve",
            "migrate",
            share,
            output_directory,
            "--history",
            history,
        ]
        for run_index in range(RUN_COUNT):
            (share / "edited").write_text(str(run_index))
            job.run(history=history)
            if run_index in (0, RUN_COUNT - 1):
                times = []
                for _ in range(5):
                    start_time = time.perf_counter()
                    subprocess.run(command, check=True, capture_output=True)
                    times.append(time.perf_counter() - start_time)
                print(f"after {run_index + 1} runs: {statistics.median(times):.2f} s", flush=True)


if __name__ == "__main__":
    main()
