"""The plug-in interface that the documentation of 0.1 describes in prose, without an example."""

import polars as pl

from reshelve import Refused, Stopped
from reshelve.stage import ROW, ColumnStage, WholeSetStage
from reshelve.storage.local import LocalStorage

from .shelf_output import JsonOutput
from .shelf_source import Export


class FailTitle(ColumnStage):
    """Fails the documents whose title is `title`."""

    title: str

    def columns(self, scope):
        if not self.title:
            raise Refused("title must not be empty")
        scope.fail(pl.col(scope.field("TITLE")) == self.title, "the title is reserved")
        return {"isChecked": pl.lit(True)}


class RecordContext(WholeSetStage):
    """Adds `runTime` and `isDryRun` from the context."""

    def needs(self, schema):
        return ["path"]

    def decide(self, documents, context):
        context.warn("a warning from the plug-in")
        values = {"runTime": pl.lit(context.now), "isDryRun": pl.lit(context.dry_run)}
        return documents.across(["path"], lambda frame: frame.select(ROW, **values))


class CustomStorage:
    """Has exactly the methods of `reshelve.storage.Storage` in 0.1, and their parameter names.

    Reading a location that ends with `failing_name` raises `error`.
    """

    def __init__(self, failing_name=None, error=None):
        self._failing_name, self._error = failing_name, error

    def list(self, folder, only=None):
        return LocalStorage().list(folder, only)

    def names(self, folder):
        return LocalStorage().names(folder)

    def stamp(self, location):
        return LocalStorage().stamp(location)

    def read(self, location, expect=None, limit=None):
        if self._failing_name and location.endswith(self._failing_name):
            raise self._error
        return LocalStorage().read(location, expect, limit)

    def write(self, location, chunks, mode, mtime=None):
        LocalStorage().write(location, chunks, mode, mtime)

    def restamp(self, location, mode, mtime=None):
        LocalStorage().restamp(location, mode, mtime)

    def make_folder(self, folder, mode):
        LocalStorage().make_folder(folder, mode)

    def publish(self, staged, location, replace=None):
        LocalStorage().publish(staged, location, replace)

    def publish_folder(self, staged, folder):
        return LocalStorage().publish_folder(staged, folder)

    def remove(self, location):
        LocalStorage().remove(location)

    def discard(self, folder):
        LocalStorage().discard(folder)

    def flush(self, folder):
        LocalStorage().flush(folder)


class CustomExport(Export):
    """An export with custom storage, whose `id` is not its `FILE`."""

    unreadable: str | None = None
    disconnected: bool = False

    def storage(self):
        if self.disconnected:
            return CustomStorage(".txt", Stopped("the server is unreachable"))
        return CustomStorage(self.unreadable, PermissionError(13, "Permission denied"))

    def file_of(self):
        return self.locations()[0] + pl.col("source_path")

    def _row(self, entry):
        row = super()._row(entry)
        return row | {"id": f"record:{entry['file']}"}


class CustomOutput(JsonOutput):
    """An output with custom storage."""

    def storage(self):
        return CustomStorage()
