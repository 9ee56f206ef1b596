# shelf/shelf_source.py
import json
from datetime import UTC, datetime

import polars as pl

from reshelve import Refused
from reshelve.connector import Source
from reshelve.options import LocalPath
from reshelve.schema import CTIME, FILE, MODE, MTIME, PRIVATE, PUBLIC
from reshelve.storage.local import LocalStorage
from reshelve.storage.spelling import location_of
from reshelve.table import Table


class Export(Source):
    """A folder of files, which its index.json lists."""

    #: The folder. A `LocalPath` is relative to the job file.
    path: LocalPath

    def locations(self):
        return [location_of(self.path)]

    def storage(self):
        return LocalStorage()

    def check(self):
        if not (self.path / "index.json").is_file():
            raise Refused(f"{self.path} has no index.json; check the path")

    def fields(self):
        return pl.Schema({"title": pl.String()})

    def crawl(self, context, only=None):
        rows = map(self._row, json.loads((self.path / "index.json").read_bytes()))
        frame = pl.DataFrame(list(rows), {**PUBLIC, **PRIVATE, **self.fields()})
        return Table.of([frame], context.scratch)

    def _row(self, entry):
        name, file = entry["file"], location_of(self.path) + entry["file"]
        row = {"id": file, "kind": "file", "source_path": name, "name": name}
        row |= {"path": entry["folder"], "title": entry["title"]}
        if (stamp := self.storage().stamp(file)) is None:
            return row | {"outcome": "failed", "stage": "crawl", "reason": "its file is missing"}
        size, mtime, ctime = stamp
        row["modified"] = datetime.fromtimestamp(mtime / 1e9, UTC)
        return row | {FILE: file, "size": size, MTIME: mtime, CTIME: ctime, MODE: 0o600}
