# shelf/shelf_documents.py
import polars as pl

from reshelve.stage import DocumentStage, Reader


def count_lines(storage, location, expect):
    return (sum(chunk.count(b"\n") for chunk in storage.read(location, expect)),)


class Lines(DocumentStage):
    """Adds `lines`."""

    def reader(self, schema):
        return Reader(key="lines 1", gives={"lines": pl.Int64()}, read=count_lines)
