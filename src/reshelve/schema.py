"""The columns of the document table.

In addition, each field is a column with its own type. Names that start with an underscore are
internal to the engine.
"""

from collections.abc import Sequence

import polars as pl

from reshelve.errors import Failure

TIME = pl.Datetime("us", "UTC")

PUBLIC = pl.Schema(
    {
        "id": pl.String(),
        "parent_id": pl.String(),
        "kind": pl.String(),
        "source_path": pl.String(),
        "path": pl.String(),
        "name": pl.String(),
        "size": pl.Int64(),
        "created": TIME,
        "modified": TIME,
        "mime_type": pl.String(),
        "object_type": pl.String(),
        "version_id": pl.String(),
        "series_id": pl.String(),
        "content_hash": pl.String(),
        "outcome": pl.String(),
        "stage": pl.String(),
        "reason": pl.String(),
        "reason_code": pl.String(),
        "target": pl.String(),
        "delivered_as": pl.String(),
    }
)

#: The columns that `set_outcome` sets.
OUTCOME_COLUMNS = ("outcome", "stage", "reason", "reason_code")
#: The type of a column of `errors.Failure` values.
FAILURE = pl.Struct({"code": pl.String, "message": pl.String})

#: A row's index in the inventory.
ROW = "_row"
#: The location of the content in the source's storage.
FILE = "_file"
MTIME, CTIME, INODE = "_mtime", "_ctime", "_inode"
#: A file's content is assumed unchanged while these are.
STAT_COLUMNS = ("size", MTIME, CTIME, INODE)
#: The most permissive mode that a copy may have.
MODE = "_mode"
#: True for a directory that is empty at the source.
EMPTY = "_empty"
#: Under a legal hold.
PROTECTED = "_protected"

#: A checksum of the metadata that the source stores separately from the content.
METADATA = "_metadata"

#: The key shared by the members of a version series; null for an unversioned document.
SERIES = "_series"
#: A version's label at the source, its one-based index in the series, and the series length.
LABEL, NTH, VERSIONS = "_label", "_nth", "_versions"
IS_LATEST, IS_MAJOR = "_is_latest", "_is_major"
#: True for an earlier version of a directory.
IS_DIRECTORY_VERSION = "_of_folder"
#: The suffix of a version's target and of its sidecar's name, such as `.v2`.
SUFFIX = "_suffix"

#: Separates a container's id from the name of a sub-file. It cannot occur in a path.
SUBFILE_SEPARATOR = "//!"
#: True for a sub-file that is not delivered separately from its container.
UNWRITTEN = "_unwritten"
#: True for an archive that its sub-files replace; and for an incompletely listed container.
UNPACKED, PARTLY_LISTED = "_unpacked", "_partly_listed"
#: True if the document is delivered without content. In the plan, only `SOURCE_SIZE` has its size.
NO_CONTENT, SOURCE_SIZE = "_no_content", "_source_size"

#: The location in `Output.copies` of the content to deliver instead, and its hash.
COPY_FILE, COPY_HASH = "_copy_file", "_copy_hash"
#: True if a container's term list includes the terms of its members.
LISTS_MEMBERS = "_lists_members"
#: In a dry run, the stage whose omitted call determines the document's outcome.
PENDING_CALL_STAGE = "_awaits"

#: Present once a stage has set paths.
MOVED = "_moved"
#: Present once a stage has read content, after which no stage may replace the content.
CONTENT_READ = "_examined"
#: The size of stage-provided content minus the crawled size, in bytes.
SIZE_DELTA = "_growth"
#: The `INODE` of a document whose content came from a stage, and not from its source.
NO_INODE = -1

PRIVATE = pl.Schema(
    {
        FILE: pl.String(),
        MTIME: pl.Int64(),
        CTIME: pl.Int64(),
        INODE: pl.Int64(),
        METADATA: pl.Int64(),
        MODE: pl.UInt16(),
        EMPTY: pl.Boolean(),
        PROTECTED: pl.Boolean(),
    }
)

#: The columns that the history stores for every row, in addition to the fields.
RECORDED = pl.Schema({**PUBLIC, **{n: PRIVATE[n] for n in (MTIME, CTIME, INODE, METADATA)}})

#: The columns by which inventories are compared, and which the history stores for each change.
COMPARISON_COLUMNS = (
    "id",
    "kind",
    "source_path",
    "modified",
    "content_hash",
    METADATA,
    *STAT_COLUMNS,
)
CHANGE = pl.Schema(
    {
        **{name: RECORDED[name] for name in COMPARISON_COLUMNS},
        **dict.fromkeys(("change", "moved_to", "left_in_output", "detail"), pl.String()),
        "pruned": pl.Boolean(),
    }
)

#: The columns that the history stores for an item that the source's options exclude.
EXCLUDED_COLUMNS = ("id", "kind", "source_path", "size", "modified")

IS_DIRECTORY = pl.col("kind") == "folder"
IS_VERSION = pl.col("kind") == "version"
IS_SUBFILE = pl.col("kind") == "subfile"
#: The id of the row's top-level container, or else its own.
ROOT_CONTAINER_ID = pl.col("id").str.splitn(SUBFILE_SEPARATOR, 2).struct[0].alias("id")
#: True for a readable document that has metadata but no content.
IS_METADATA_ONLY = pl.col("size").is_null() & ~IS_DIRECTORY
#: No stage has skipped or failed the row.
IS_UNDECIDED = pl.col("stage").is_null()
#: The object type where the source has one, else the MIME type.
DOC_TYPE = pl.coalesce("object_type", "mime_type")


def set_outcome(
    outcome: str | pl.Expr, stage: str | pl.Expr, reason: pl.Expr, code: str | pl.Expr
) -> list[pl.Expr]:
    """Return `OUTCOME_COLUMNS`, set on the rows that have a `reason` and no earlier outcome."""
    is_affected = pl.when(IS_UNDECIDED & reason.is_not_null())
    values = zip(OUTCOME_COLUMNS, (outcome, stage, reason, code), strict=True)
    return [is_affected.then(_to_expr(value)).otherwise(name).alias(name) for name, value in values]


def set_failure(stage: str, failure: pl.Expr) -> list[pl.Expr]:
    """Return `OUTCOME_COLUMNS`, with outcome "failed" where the `FAILURE` value is not null."""
    return set_outcome("failed", stage, get_message(failure), get_code(failure))


def build_failure(code: str | pl.Expr, message: pl.Expr) -> pl.Expr:
    """Return a `FAILURE` value, which is null where `message` is."""
    return pl.when(message.is_not_null()).then(
        pl.struct(code=_to_expr(code), message=message.cast(pl.String))
    )


def build_failure_series(name: str, failures: Sequence[Failure | None]) -> pl.Series:
    """Return `failures` as a column of type `FAILURE`."""
    if not any(failures):
        return pl.Series(name, [], FAILURE).clear(len(failures))
    rows = [
        failure and {"code": failure.code.value, "message": failure.message} for failure in failures
    ]
    return pl.Series(name, rows, FAILURE)


def get_code(failure: pl.Expr) -> pl.Expr:
    return failure.struct.field("code")


def get_message(failure: pl.Expr) -> pl.Expr:
    return failure.struct.field("message")


def _to_expr(value: str | pl.Expr) -> pl.Expr:
    return pl.lit(str(value)) if isinstance(value, str) else value


def get_sidecar_path(suffix: str, name: pl.Expr | None = None) -> pl.Expr:
    """Return the sidecar path for `name` (default: `target`), with `suffix` before `SUFFIX`."""
    version_suffix = pl.col(SUFFIX).fill_null("")
    return pl.concat_str(
        (pl.col("target") if name is None else name).str.strip_suffix(version_suffix),
        pl.lit(suffix),
        version_suffix,
    )


def build_full_path(directory_column: str = "path", name_column: str = "name") -> pl.Expr:
    """Join the two columns with a slash: `/a` and `b` give `/a/b`."""
    return pl.concat_str(pl.col(directory_column).str.strip_suffix("/"), pl.lit("/"), name_column)


def is_document(schema: pl.Schema) -> pl.Expr:
    """Return whether rules apply to a row: it is neither a directory nor a version of one."""
    return (
        ~IS_DIRECTORY & pl.col(IS_DIRECTORY_VERSION).ne_missing(True)
        if IS_DIRECTORY_VERSION in schema
        else ~IS_DIRECTORY
    )


def get_parent_path(path: pl.Expr) -> pl.Expr:
    """Return the parent directory of the absolute `path`."""
    return "/" + path.str.replace(r"/[^/]*$", "").str.slice(1)
