"""A source of any number of invented documents with precomputed hashes. It needs no disk."""

import polars as pl

from reshelve.connector import Source
from reshelve.paths.media_types import get_media_type
from reshelve.runtime import permissions
from reshelve.schema import CTIME, EMPTY, FILE, INODE, MODE, MTIME, TIME
from reshelve.storage.local import LocalStorage
from reshelve.table import Table

ROOT = "/mnt/invented/share/"
DEPARTMENTS = ["Finance", "Legal", "Personnel", "Sales", "Research", "Operations", "Board", "IT"]
EXTENSIONS = ["pdf", "pdf", "docx", "docx", "xlsx", "msg", "jpg", "pptx", "txt", "doc", "tmp"]
BATCH_ROWS, FILES_PER_DIRECTORY = 200_000, 40


def choose_value(choices, number):
    return pl.lit(pl.Series(choices)).gather(number % len(choices))


def build_directory_path(number):
    return pl.format(
        "{}/Team {}/Project {}",
        choose_value(DEPARTMENTS, (number // 100).hash(1)),
        number // 100,
        number,
    )


def add_crawl_columns(frame, kind):
    seconds = (1_790_000_000 - pl.col("n").hash(3) % (15 * 365 * 86_400)).cast(pl.Int64)
    return frame.select(
        "source_path",
        "size",
        "content_hash",
        "owner",
        pl.col("n").cast(pl.Int64).add(1).alias(INODE),
        *((seconds * 10**9).alias(name) for name in (MTIME, CTIME)),
        pl.lit(0o644, pl.UInt16).alias(MODE),
        pl.lit(False).alias(EMPTY),
        *((ROOT + pl.col("source_path")).alias(name) for name in ("id", FILE)),
        kind=pl.lit(kind),
        path="/" + pl.col("source_path").str.replace("/?[^/]*$", ""),
        name=pl.col("source_path").str.extract("[^/]*$", 0),
        created=(seconds * 10**6).cast(TIME),
        modified=(seconds * 10**6).cast(TIME),
        mime_type=get_media_type(pl.col("source_path")),
    )


class Synthetic(Source):
    documents: int
    #: The fraction of documents that are duplicates.
    copies: float = 0.2
    #: Every `edited`th document has other content.
    edited: int | None = None

    def locations(self):
        return [ROOT]

    def storage(self):
        return LocalStorage()

    def check(self):
        pass

    def fields(self):
        return pl.Schema({"owner": permissions.FIELDS["owner"]})

    def crawl(self, context, only=None):
        return Table.of(self.frames(), context.scratch)

    def frames(self):
        n = pl.col("n")
        is_copy = n.hash(4) % 1000 < self.copies * 1000
        content = (
            pl.when(is_copy)
            .then(n.hash(5) % (self.documents * (self.copies < 1) or 1))
            .otherwise(n)
        )
        if self.edited:
            content = pl.when(n % self.edited == 0).then(n + 2**40).otherwise(content)
        digits = (
            content.hash(seed).cast(pl.String).str.zfill(20).str.tail(16) for seed in range(4)
        )
        for start in range(0, self.documents, BATCH_ROWS):
            numbers = pl.int_range(start, min(start + BATCH_ROWS, self.documents), dtype=pl.UInt64)
            digest = pl.concat_str(digits := list(digits))
            files = pl.select(n=numbers).with_columns(
                source_path=pl.format(
                    "{}/Report {} final.{}",
                    build_directory_path(n // FILES_PER_DIRECTORY),
                    n,
                    choose_value(EXTENSIONS, content.hash(6)),
                ),
                size=(2 ** (8 + content.hash(7) % 1500 / 100)).cast(pl.Int64),
                content_hash=digest,
                owner=pl.format("user{}", (n // 4000).hash(8) % 900),
            )
            yield add_crawl_columns(files, "file")
        projects = pl.select(
            n=pl.int_range(-(-self.documents // FILES_PER_DIRECTORY), dtype=pl.UInt64)
        )
        paths = projects.select(source_path=build_directory_path(n))["source_path"]
        parents = paths.str.replace("/[^/]*$", "").unique()
        all_paths = pl.concat([paths, parents, parents.str.replace("/[^/]*$", "").unique()]).sort()
        directories = all_paths.to_frame().with_row_index("n")
        blank = {"size": pl.lit(None, pl.Int64), "content_hash": pl.lit(None, pl.String)}
        yield add_crawl_columns(directories.with_columns(**blank, owner=pl.lit("root")), "folder")
