"""Stages that control how documents are read and written, without changing them."""

from typing import Annotated, cast

import polars as pl
from pydantic import Field, model_validator

from reshelve.options import LocalPath
from reshelve.options.base import Size
from reshelve.runtime.write_directives import DELAY_SECONDS
from reshelve.schema import FILE
from reshelve.stage import ColumnStage, Scope
from reshelve.storage import Storage
from reshelve.storage.buffered import BUFFER_SEPARATOR, BufferedStorage


class Pause(ColumnStage):
    """Writes documents one at a time, with a pause for each. Unchanged ones take no time."""

    #: The minimum interval between documents, in seconds.
    seconds: Annotated[float, Field(ge=0, le=86_400)]

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        previous_pause = [pl.col(DELAY_SECONDS)] if DELAY_SECONDS in scope.schema else []
        return {DELAY_SECONDS: pl.sum_horizontal(pl.lit(self.seconds, pl.Float64), *previous_pause)}


class Buffer(ColumnStage):
    """After this stage, each document is copied to an anonymous temporary file before use."""

    #: The timeout for reading one document, in seconds. A slower document fails.
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 10
    #: The directory for the files. By default, the system's temporary directory.
    folder: LocalPath | None = None
    #: The maximum total size of the files. Each worker has a share, and a larger document fails.
    space: Annotated[Size, Field(ge=1)] = 16_000_000_000

    @model_validator(mode="after")
    def _validate_directory(self) -> Buffer:
        if self.folder and not self.folder.is_dir():
            raise ValueError(f"folder: {self.folder} is not a directory; create it")
        return self

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        context = scope.context
        if not getattr(context.storage, "is_buffered", False):
            context.storage = cast(Storage, BufferedStorage(context.storage))
        capacity_bytes = self.space // context.workers.count
        scope.fail(
            (pl.col("size") > capacity_bytes).fill_null(False),
            f"the size exceeds the per-worker buffer capacity of {capacity_bytes:,} bytes; "
            "increase space",
        )
        location_prefix = BUFFER_SEPARATOR.join(
            ["", str(self.timeout), str(capacity_bytes), str(self.folder or ""), ""]
        )
        return {FILE: pl.lit(location_prefix) + pl.col(FILE)}
