"""Time each named query and the report, as commands, on a history of invented documents.

python benchmarks/queries.py HISTORY [DOCUMENTS]

The history is made if it is not there: two runs, between which one document in 100 is edited.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import reshelve
import reshelve_queries
from reshelve.stage import ColumnStage
from synthetic import Synthetic


class Findings(ColumnStage):
    """What reading the documents would add."""

    def columns(self, scope):
        bucket = pl.col("id").hash() % 100
        status = (
            pl.when(bucket < 6).then(pl.lit("found")).when(bucket < 15).then(pl.lit("unchecked"))
        )
        return {
            "hasPii": pl.when(bucket < 6).then(True).when(bucket >= 15).then(False),
            "piiStatus": status.otherwise(pl.lit("clean")),
            "piiReason": pl.when(bucket.is_between(6, 14)).then(
                pl.lit("the document is an image and requires OCR")
            ),
            "piiKinds": pl.when(bucket < 2)
            .then(["UsSsn", "PhoneNumber"])
            .when(bucket < 6)
            .then(["EmailAddress"]),
            "textStatus": pl.when(bucket.is_between(6, 14))
            .then(pl.lit("needs_ocr"))
            .otherwise(pl.lit("complete")),
        }


def create_history(history: Path, document_count: int) -> None:
    stages = [
        {"type": "duplicates"},
        {"type": "trivial", "extensions": "tmp"},
        {"type": "obsolete", "before": "7 years"},
        Findings(),
    ]
    for edited in (None, 100):
        source = Synthetic(documents=document_count, edited=edited)
        reshelve.Job(source, stages=stages, name="scan").run(history=history)


def measure_command(label: str, *arguments: str) -> None:
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "reshelve", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    print(
        f"| {label} | {seconds:.1f} | {usage.ru_maxrss / 1e6:.1f} |{' FAILED' * bool(status)}",
        flush=True,
    )


if __name__ == "__main__":
    history = Path(sys.argv[1])
    if not history.exists():
        create_history(history, int(sys.argv[2]) if sys.argv[2:] else 10_000_000)
        sys.exit("The history is made; run this again to time it.")
    print("| Query | Seconds | GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name in reshelve_queries.load_queries():
            measure_command(
                name, "query", name, "--history", str(history), "--out", f"{directory}/a.parquet"
            )
        measure_command(
            "report", "report", "--history", str(history), "--out", f"{directory}/a.html"
        )
