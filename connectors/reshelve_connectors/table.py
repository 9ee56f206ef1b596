"""The source for a table with a row per document; one column has its path or its content."""

from __future__ import annotations

import os
import posixpath
import tempfile
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

import polars as pl
from pydantic import model_validator

from reshelve.connector import Source
from reshelve.databases.blob_store import BLOB_LOCATION_PREFIX, BlobStorage
from reshelve.databases.querying import DatabaseMixin
from reshelve.errors import ErrorCode, Refused
from reshelve.options import LocalPath
from reshelve.options.base import NonEmptyStr
from reshelve.options.table_file import (
    LINE,
    find_column,
    format_header_hint,
    read_table,
    require_column,
)
from reshelve.paths.unique_names import fold_names
from reshelve.runtime import crawler as crawl
from reshelve.runtime import permissions
from reshelve.runtime.context import Context
from reshelve.schema import (
    EMPTY,
    FILE,
    set_outcome,
)
from reshelve.storage import Storage
from reshelve.storage.local import LocalStorage
from reshelve.storage.spelling import decode_path, encode_path, location_of
from reshelve.table import Table
from reshelve.table.fields import get_column_name
from reshelve.tasks.list_directory import DirectoryRequest
from reshelve_connectors.filesystem.source import get_directory_error, has_private_ancestor

if TYPE_CHECKING:
    from reshelve.databases.database import ResultSchema

_DEFAULT_FILE_COLUMNS = (
    "file",
    "filepath",
    "file path",
    "file_path",
    "path",
    "filename",
    "file name",
    "file_name",
)


class Manifest(DatabaseMixin, Source):
    """A CSV, xlsx or Parquet table, or a query, with a row for each document.

    Its columns become fields. A row names a file, or has the content in a binary column.
    """

    #: The table file. Alternatively, set `url` and `query`.
    path: LocalPath | None = None
    #: The column that names each file. By default, one called file, path or filename.
    file_column: NonEmptyStr | None = None
    #: The directory that contains all the files. By default, the table's; a query requires it.
    root: LocalPath | None = None
    #: The workbook's sheet. Required if several are not empty.
    sheet: NonEmptyStr | None = None

    @model_validator(mode="after")
    def _validate_table_options(self) -> Manifest:
        if self.path is None and (self.url is None or self.query is None):
            raise ValueError("set either path, or url and query")
        for name in DatabaseMixin.model_fields if self.path else ["sheet"]:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} cannot be used with {'path' if self.path else 'url'}")
        return self

    @property
    def _root_directory(self) -> Path:
        if directory := self.root or (self.path and self.path.parent):
            return directory
        raise Refused(
            "the query has no binary column, so the rows must contain file paths; set root"
        )

    @cached_property
    def _root(self) -> str:
        return location_of(self._root_directory)

    @cached_property
    def _query_schemas(self) -> tuple[ResultSchema, pl.Schema]:
        from reshelve.databases import source_rows

        return source_rows.describe_query(self._database)

    @property
    def _has_content(self) -> bool:
        return self.path is None and self._query_schemas[0].content_column is not None

    def _find_file_column(self, result_schema: ResultSchema) -> str:
        names = pl.DataFrame(
            schema=[LINE, *(column.name for column in result_schema.columns.values())]
        )
        return result_schema.find_column(
            self.file_column or self._detect_file_column(names), "file_column"
        )

    def _fetch_query_rows(self, context: Context) -> pl.DataFrame:
        from reshelve.databases import source_rows

        result_schema, rows = source_rows.fetch_rows(self._database, context)
        return self._add_locations(rows.collect(), self._find_file_column(result_schema))

    @cached_property
    def _rows(self) -> pl.DataFrame:
        assert self.path is not None
        candidate_columns, hint = (
            [self.file_column] if self.file_column else _DEFAULT_FILE_COLUMNS,
            "",
        )
        try:
            table = read_table(self.path, self.sheet, candidate_columns)
            if self.path.suffix.lower() != ".parquet":
                hint = format_header_hint(table, candidate_columns)
            column = (
                require_column(self.file_column, table)
                if self.file_column
                else self._detect_file_column(table)
            )
        except Refused as error:
            raise Refused(*(f"{self.path}: {e.message}{hint}" for e in error.errors)) from None
        names = {name: get_column_name(name) for name in table.columns if name != LINE}
        return self._add_locations(table.rename(names), names[column])

    def _add_locations(self, table: pl.DataFrame, column: str) -> pl.DataFrame:
        """Replace `column` with each file's `_folder`, `_name` and, if in the root, `_location`."""
        provided_paths = table[column].cast(pl.String).str.replace_all("\\", "/", literal=True)
        parts = provided_paths.str.extract_groups(r"(?s)^(.*/|)([^/]+)$").struct.unnest()
        resolver = _PathResolver(self._root)
        directories = {
            directory_path: resolver.resolve_directory(directory_path)
            for directory_path in parts["1"].drop_nulls().unique()
            if "\0" not in directory_path
        }
        directory = parts["1"].replace_strict(directories, default=None, return_dtype=pl.String)
        rows = table.drop(column).with_columns(
            _provided_path=provided_paths,
            _folder=directory,
            _name=resolver.resolve_names(directory, parts["2"]),
        )
        is_inside_root = pl.col("_folder").str.starts_with(self._root) & ~pl.col(
            "_name"
        ).str.contains(r"^\.\.?$|\x00")
        return rows.with_columns(
            _location=pl.when(is_inside_root).then(pl.col("_folder") + pl.col("_name"))
        )

    @staticmethod
    def _detect_file_column(table: pl.DataFrame) -> str:
        matches = [
            column for name in _DEFAULT_FILE_COLUMNS if (column := find_column([name], table))
        ]
        if len(matches) != 1 and not (matches and matches[0].lower() == "file"):
            choices = ", ".join(matches or table.drop(LINE).columns)
            raise Refused(
                f"cannot detect the file path column; set file_column to one of {choices}"
            )
        return matches[0]

    def locations(self) -> list[str]:
        if self.path is not None:
            return [location_of(self.path)]
        try:
            # The files are unknown until the query runs, so the whole root counts as a source.
            return [self._database.location, *([self._root] if self.root else [])]
        except Refused:  # `check` reports the error.
            return []

    def file_below(self, directory: str) -> str | None:
        if self.path is None:
            return None
        files = self._rows["_location"]
        return next(iter(files.filter(files.str.starts_with(directory))), None)

    def file_of(self) -> pl.Expr:
        return pl.col("id").str.replace(r"//\d+$", "")

    def for_comparing(self) -> Manifest:
        return (
            self if self.path or self.root else _VerificationManifest.model_construct(**dict(self))
        )

    def storage(self) -> Storage:
        return LocalStorage()

    def check(self) -> None:
        self.fields()
        if self._has_content:
            if self.root or self.file_column:
                raise Refused("the query returns the content, so remove root and file_column")
        elif error := get_directory_error(self._root_directory):
            raise Refused(error)

    def fields(self) -> pl.Schema:
        if self.path is not None:
            schema, file_column = self._rows.schema, None
        else:
            result_schema, schema = self._query_schemas
            file_column = result_schema.content_column or self._find_file_column(result_schema)
        return pl.Schema(
            {
                name: dtype
                for name, dtype in schema.items()
                if name != file_column and not name.startswith("_")
            }
        )

    def crawl(self, context: Context, only: Table | None = None) -> Table:
        """Return a document per row. A retry reads all rows too, as the table may be corrected."""
        if self._has_content:
            from reshelve.databases import source_rows

            return source_rows.fetch_documents(self._database, context)
        location, line = pl.col("_location"), pl.col(LINE).cast(pl.String)
        # Rows may name the same file. Each is a document, and later ones get a numeric ID suffix.
        occurrence = pl.int_range(1, pl.len() + 1).over(location)
        numbered_location = (
            pl.when(occurrence == 1)
            .then(location)
            .otherwise(location + "//" + occurrence.cast(pl.String))
        )
        rows = (self._rows if self.path else self._fetch_query_rows(context)).with_columns(
            id=pl.coalesce(numbered_location, self.locations()[0][:-1] + "#" + line)
        )
        manifest_rows = Table.of([rows], context.scratch)

        requested_files = manifest_rows.filter(
            location.is_not_null(), ["_folder", "_name"]
        ).collect()
        requests = [
            DirectoryRequest(
                directory,
                directory[len(self._root) :],
                has_private_ancestor(directory, context),
                [*map(encode_path, names)],
            )
            for directory, names in requested_files.group_by("_folder")
            .agg(pl.col("_name").unique())
            .rows()
            if not directory.startswith(context.excluded_directory or "\0")
        ]
        inventory = crawl.crawl_directories(self.storage(), requests, context, excluded="")
        inventory = inventory.drop(*permissions.FIELDS)
        inventory = inventory.select(
            {("_location" if name == "id" else name): name for name in inventory.schema}
        )
        table = manifest_rows.join(inventory, ["_location"])
        row_prefix = "row " + line + ": "
        table = table.with_columns(reason=row_prefix + pl.col("reason"))
        failure_reason = (
            pl.when(pl.col("_provided_path").is_null())
            .then(row_prefix + "the file column is empty")
            .when(location.is_null())
            .then(row_prefix + "the path is not a file under root; correct the path or root")
            .when(pl.col("kind").is_null())
            .then(row_prefix + "the parent directory is missing or unreadable")
            .when(pl.col("kind") == "folder")
            .then(row_prefix + "the path is a directory, not a file")
        )
        table = table.with_columns(
            *set_outcome("failed", "crawl", failure_reason, ErrorCode.INVALID_ROW),
            pl.lit(False).alias(EMPTY),
            kind=pl.col("kind").replace("folder", "other").fill_null("other"),
            source_path=pl.coalesce(
                "source_path",
                location.str.strip_prefix(self._root),
                "_provided_path",
                "row " + line,
            ),
        )
        return table.drop("_provided_path", "_folder", "_name", "_location", LINE)


class _VerificationManifest(Manifest):
    """Fetches a query's content again, for `verify` to read."""

    @cached_property
    def _spill_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="reshelve-")

    def storage(self) -> Storage:
        return cast(Storage, BlobStorage(LocalStorage(), self._spill_directory.name))

    def file_of(self) -> pl.Expr:
        current_files = (
            self.crawl(Context(spill_directory=self._spill_directory.name))
            .collect(["id", FILE])
            .drop_nulls()
        )
        return pl.col("id").replace_strict(
            current_files["id"], current_files[FILE], default=BLOB_LOCATION_PREFIX + "gone"
        )


class _PathResolver:
    """Resolves a table's paths on disk, ignoring case and Unicode normalization if unambiguous.

    Tables made on Windows or macOS often differ from the disk in those respects.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._listings: dict[str, pl.Series] = {}

    def _list_directory(self, directory: str) -> pl.Series:
        if directory not in self._listings:
            try:
                names = [decode_path(name) for name in chain(*LocalStorage().names(directory))]
            except OSError:
                names = []
            self._listings[directory] = pl.Series("name", names, pl.String)
        return self._listings[directory]

    def resolve_directory(self, provided_path: str) -> str:
        path = (
            posixpath.normpath(
                provided_path if os.path.isabs(provided_path) else self._root + provided_path
            )
            + "/"
        )
        if path.startswith(self._root) and not os.path.isdir(encode_path(path)):
            segments, path = path[len(self._root) : -1].split("/"), self._root
            for segment in segments:
                path += self.resolve_names(pl.Series([path]), pl.Series([segment])).item() + "/"
        return location_of(os.fsdecode(encode_path(path)))

    def resolve_names(self, directories: pl.Series, names: pl.Series) -> pl.Series:
        requested_names = pl.DataFrame(
            {"folder": directories, "name": names, "key": fold_names(names)}
        )
        root_directories = directories.filter(directories.str.starts_with(self._root)).unique()
        listings = (
            self._list_directory(directory).to_frame().with_columns(folder=pl.lit(directory))
            for directory in root_directories
        )
        existing_names = pl.concat([requested_names.select("name", "folder").clear(), *listings])
        unique_matches = existing_names.select(
            "folder", key=fold_names(existing_names["name"]), found="name"
        )
        unique_matches = unique_matches.unique(["folder", "key"], keep="none")
        resolved_names = requested_names.join(
            unique_matches, on=["folder", "key"], how="left", maintain_order="left"
        )
        return resolved_names.select(pl.coalesce("found", "name")).to_series()
