"""The files inside archives, mail and other documents."""

from typing import ClassVar, cast

import polars as pl
from pydantic import model_validator

from reshelve.errors import ErrorCode
from reshelve.paths.media_types import get_media_type
from reshelve.runtime.context import ERROR, READ_COLUMNS
from reshelve.schema import (
    CTIME,
    FILE,
    INODE,
    IS_VERSION,
    MODE,
    MTIME,
    PARTLY_LISTED,
    PROTECTED,
    SUBFILE_SEPARATOR,
    TIME,
    UNPACKED,
    UNWRITTEN,
    build_failure,
)
from reshelve.stage import FINDING, ROW, Action, Context, ExpandingStage, Reader
from reshelve.stage_support.parser_options import PARSE_COST, ParsingStage, build_cache_key, is_set
from reshelve.storage import Storage
from reshelve.table import Table
from reshelve.tasks.extract_text import ListSubfiles
from reshelve.tasks.subfile_storage import LEVEL_SEPARATOR, NestedStorage

STATUS, REASON, CHILD_COUNT = "subfilesStatus", "subfilesReason", "DRECHILDCOUNT"
_NO_EXTRACT = "AUTN_NO_EXTRACT"
_CONTAINER_SCHEMA = {
    "status": pl.String(),
    "why": pl.String(),
    "is_archive": pl.Boolean(),
    "children": pl.Int64(),
}
_MEMBER_DTYPE = pl.Struct(
    {
        "place": pl.List(pl.Int64),
        "names": pl.List(pl.String),
        # The names, numbered where they repeat. Unlike indexes, these are stable across edits.
        "keys": pl.List(pl.String),
        "modified": TIME,
        "size": pl.Int64,
        "hash": pl.String,
        "type": pl.String,
        **_CONTAINER_SCHEMA,
    }
)
_RESULT_SCHEMA = {f"_{name}": dtype for name, dtype in _CONTAINER_SCHEMA.items()} | {
    "_members": pl.List(_MEMBER_DTYPE)
}
_NON_INHERITED_FIELDS = (
    *("cm:name", "cm:created", "cm:modified", "DREPARENTREFERENCE", "DREROOTPARENTREFERENCE"),
    *(STATUS, REASON, CHILD_COUNT),
)
#: Distinguishes the directory of a container's sub-files from the container file.
_DIRECTORY_SUFFIX = "_files"


class Subfiles(ParsingStage, ExpandingStage):
    """Adds a row for each file in an archive, a mail or a document, at any depth.

    Those get DREPARENTREFERENCE and DREROOTPARENTREFERENCE. Containers get DRECHILDCOUNT,
    subfilesStatus and subfilesReason.
    """

    #: Deliver each sub-file, in a directory named after its container. An index always gets them.
    write: bool = True
    #: With false, an archive is skipped if all of its members could be read.
    keep_container: bool = True

    requires_every_version: ClassVar[bool] = True
    allows_partial_result: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.CONTAINER_UNPACKED

    @model_validator(mode="after")
    def _validate_options(self) -> Subfiles:
        if not self.write and not self.keep_container:
            raise ValueError("write and keep_container are both false; set at least one to true")
        return self

    @property
    def action(self) -> Action:
        return "audit" if self.keep_container else "skip"

    def _get_inherited_columns(self, schema: pl.Schema, context: Context) -> list[str]:
        """Return the columns that a sub-file inherits from its container, except name and dates."""
        control_columns = [name for name in schema if name.upper().startswith("AUTN_")]
        inheritable_columns = {
            MTIME,
            CTIME,
            INODE,
            MODE,
            PROTECTED,
            "isProtected",
            *control_columns,
            *context.source_fields,
        }
        return [
            name
            for name in schema
            if name in inheritable_columns and name not in _NON_INHERITED_FIELDS
        ]

    def expand(self, documents: Table, context: Context) -> tuple[Table, Table]:
        extraction_options = self.build_extraction_options(context)
        if not isinstance(context.storage, NestedStorage):
            context.storage = cast(Storage, NestedStorage(context.storage, extraction_options))
        is_excluded = is_set(_NO_EXTRACT, documents.schema) | (pl.col("kind") == "subfile")
        if STATUS in documents.schema:
            is_excluded |= pl.col(STATUS).is_not_null()
        inherited_columns = self._get_inherited_columns(documents.schema, context)
        container_columns = ["kind", "source_path", "path", "name", "modified", "version_id"]
        containers = documents.filter(
            ~is_excluded, [*READ_COLUMNS, *container_columns, *inherited_columns]
        )
        reader = Reader(
            build_cache_key("subfiles", extraction_options),
            _RESULT_SCHEMA,
            ListSubfiles(extraction_options, self.build_resource_limits(context)),
            relative_cost=PARSE_COST,
        )
        containers = containers.join(
            context.read_documents(containers, reader, "open containers"), [ROW]
        )
        output = containers.with_columns(*self._build_container_columns("_"))
        non_empty_containers = containers.filter(pl.col("_children") > 0)
        subfile_rows = Table.of(
            (
                self._build_subfile_rows(frame, inherited_columns)
                for frame in non_empty_containers.iter_frames()
            ),
            context.scratch,
        )
        if incomplete_count := output.count(pl.col(PARTLY_LISTED)):
            message_prefix = "containers that could not be fully extracted"
            context.warn(
                f"{message_prefix}: {incomplete_count:,}; `reshelve query errors` lists them",
                message_prefix,
            )
        status_columns = [FINDING, ERROR, UNPACKED, PARTLY_LISTED]
        return output.select([ROW, STATUS, REASON, CHILD_COUNT, *status_columns]), subfile_rows

    def _build_container_columns(self, prefix: str) -> list[pl.Expr]:
        """Return a container's output columns, from the `_CONTAINER_SCHEMA` columns with
        `prefix`.
        """
        status, reason, is_archive, child_count = (
            pl.col(prefix + name) for name in _CONTAINER_SCHEMA
        )
        when_container = pl.when(
            (child_count > 0) | is_archive | (child_count.is_not_null() & (status != "complete"))
        )
        is_unpacked = is_archive & (status == "complete") & (child_count > 0)
        return [
            when_container.then(status).alias(STATUS),
            when_container.then(reason).alias(REASON),
            when_container.then(child_count).alias(CHILD_COUNT),
            pl.when(is_unpacked)
            .then(pl.lit("the container is replaced by its sub-files"))
            .alias(FINDING),
            (is_unpacked & (not self.keep_container)).alias(UNPACKED),
            when_container.then(status != "complete").alias(PARTLY_LISTED),
        ]

    def _build_subfile_rows(
        self, containers: pl.DataFrame, inherited_columns: list[str]
    ) -> pl.DataFrame:
        """Return one document row for each member of `containers`."""
        member_fields = pl.col("_members").struct.unnest().name.prefix("_m_")
        members = containers.explode("_members", empty_as_null=False).with_columns(member_fields)
        indexes, names = pl.col("_m_place").cast(pl.List(pl.String)), pl.col("_m_names")
        keys = pl.col("_m_keys")
        parent_keys = keys.list.head(keys.list.len() - 1)
        version_suffix = pl.when(IS_VERSION).then(".v" + pl.col("version_id")).fill_null("")
        relative_path = (
            pl.col("name")
            + version_suffix
            + f"{_DIRECTORY_SUFFIX}/"
            + names.list.join(f"{_DIRECTORY_SUFFIX}/")
        )
        path_parts = (
            (pl.col("path").str.strip_suffix("/") + "/" + relative_path)
            .str.extract_groups(r"(?s)^(.*)/([^/]*)$")
            .struct
        )
        is_read = pl.col("_m_hash").is_not_null()
        parent_id = (
            pl.when(parent_keys.list.len() > 0)
            .then(pl.col("id") + SUBFILE_SEPARATOR + parent_keys.list.join(SUBFILE_SEPARATOR))
            .otherwise("id")
        )
        location = pl.concat_str(
            FILE, "size", indexes.list.join(LEVEL_SEPARATOR), separator=LEVEL_SEPARATOR
        )
        return members.select(
            *inherited_columns,
            *self._build_container_columns("_m_"),
            pl.when(is_read).then(location).alias(FILE),
            pl.lit(not self.write).alias(UNWRITTEN),
            build_failure(ErrorCode.SUBFILE_UNREADABLE, pl.when(~is_read).then("_m_why")).alias(
                ERROR
            ),
            id=pl.col("id") + SUBFILE_SEPARATOR + keys.list.join(SUBFILE_SEPARATOR),
            parent_id=parent_id,
            kind=pl.lit("subfile"),
            source_path=pl.col("source_path") + "/" + names.list.join("/"),
            path=path_parts[0],
            name=path_parts[1],
            size="_m_size",
            modified=pl.coalesce("_m_modified", "modified"),
            mime_type=pl.coalesce(get_media_type(path_parts[1]), "_m_type"),
            content_hash="_m_hash",
            DREPARENTREFERENCE=parent_id,
            DREROOTPARENTREFERENCE="id",
        )
