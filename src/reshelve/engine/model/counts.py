"""Counting items by kind."""

import polars as pl

from reshelve.history.run_records import Counts
from reshelve.schema import IS_DIRECTORY, IS_SUBFILE
from reshelve.table import Table

IS_FILE = pl.col("kind").is_in(["file", "version"])
COUNT_EXPRESSIONS = {
    "files": IS_FILE.sum(),
    "folders": IS_DIRECTORY.sum(),
    "subfiles": IS_SUBFILE.sum(),
    "other": (~IS_FILE & ~IS_DIRECTORY & ~IS_SUBFILE).sum(),
    "bytes": pl.col("size").filter(IS_FILE).sum(),
}


def count_items(table: Table) -> Counts:
    """Return the item counts by kind, and the total bytes, of `table`."""
    counts = pl.concat(
        frame.select(**COUNT_EXPRESSIONS) for frame in table.iter_frames(["kind", "size"])
    )
    return counts.cast(pl.Int64).sum().row(0, named=True)
