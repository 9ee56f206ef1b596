"""Time the javascript and lua stages, with the stage and its one worker on one core.

    python benchmarks/scripts.py [--documents N] [--fields N]

The time is the whole stage's: starting the worker, serialization, and setting the columns.
"""

import argparse
import os
import time
from datetime import UTC, datetime

SCRIPTS = {
    "javascript": """
        var name = rd.getFileName();
        rd.setFileName(name.toUpperCase());
        rd.addSingleField('label', rd.getSingleField('field0') + '-' + name.split('.').pop());
        result = rd.getFileLength() % 10 != 0;
    """,
    "lua": """
        function handler(document)
          local name = document:getFileName()
          document:setFileName(name:upper())
          local extension = name:match('[^.]*$')
          document:setFieldValue('label', document:getFieldValue('field0') .. '-' .. extension)
          return document:getFileLength() % 10 ~= 0
        end
    """,
}
PASS_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000)
    parser.add_argument("--fields", type=int, default=8)
    options = parser.parse_args()
    # Before Polars counts the cores.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    import polars as pl

    from reshelve import plugins

    n = pl.int_range(options.documents)
    frame = pl.select(
        id=pl.format("/share/Finance/{}/report {}.pdf", n // 100, n),
        source_path=pl.format("Finance/{}/report {}.pdf", n // 100, n),
        path=pl.format("/Finance/{}", n // 100),
        name=pl.format("report {}.pdf", n),
        size=n,
        mime_type=pl.lit("application/pdf"),
        created=datetime(2019, 1, 1, tzinfo=UTC),
        modified=datetime(2020, 1, 1, tzinfo=UTC),
        **{f"field{k}": pl.format("value {}", n % 997) for k in range(options.fields)},
    )
    for language, script in SCRIPTS.items():
        stage, times = plugins.build_plugin("stage", {"type": language, "script": script}), []
        for _ in range(PASS_COUNT):
            start_time = time.perf_counter()
            result = frame.pipe(stage)
            times.append(time.perf_counter() - start_time)
        assert result["label"].equals(frame["field0"] + "-pdf")
        assert result["name"].equals(frame["name"].str.to_uppercase())
        assert (result["outcome"] == "skipped").sum() == (frame["size"] % 10 == 0).sum()
        print(f"{language:<10} {frame.height / min(times):>9,.0f} documents/s")


if __name__ == "__main__":
    main()
