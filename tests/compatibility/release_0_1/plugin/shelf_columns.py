# shelf/shelf_columns.py
import polars as pl

from reshelve.stage import FINDING, ColumnStage, Rule


class TooLong(Rule, ColumnStage):
    """Adds `isTooLong`."""

    #: The field to measure.
    field: str = "source_path"
    #: The most characters that it may have.
    limit: int = 200

    def columns(self, scope):
        long = pl.col(scope.field(self.field)).str.len_chars() > self.limit
        return {"isTooLong": long, FINDING: pl.when(long).then(pl.lit("it is too long"))}
