# shelf/shelf_sets.py
import polars as pl

from reshelve.stage import ROW, WholeSetStage


class Newest(WholeSetStage):
    """Adds `isNewest`, which is true for the last modified documents of each folder."""

    def needs(self, schema):
        return ["path", "modified"]

    def decide(self, documents, context):
        newest = pl.col("modified") == pl.col("modified").max().over("path")
        return documents.across(["path"], lambda part: part.select(ROW, isNewest=newest))
