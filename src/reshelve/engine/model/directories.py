"""Determines which directories the output requires, and their paths."""

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.expressions.conversion import normalize_path_expr
from reshelve.expressions.scope import Scope
from reshelve.schema import (
    EMPTY,
    IS_DIRECTORY,
    IS_UNDECIDED,
    IS_VERSION,
    MODE,
    MOVED,
    ROW,
    build_full_path,
    get_parent_path,
)
from reshelve.table import Table

FILE_NAME = "_file_name"
#: An item's target directory: empty, or ending with a slash.
PARENT = "_parent"
# Versions use the path of their series.
_IS_PLANNED = IS_UNDECIDED & ~IS_DIRECTORY & ~IS_VERSION
_UNNORMALIZED_PATH_PATTERN = r"^$|^[^/]|//|./$"


def normalize_paths(documents: Table) -> Table:
    """Normalize each `path` to `/` or `/a/b`, and each `name` to one path component."""
    path, name = pl.col("path"), pl.col("name")
    if any(_needs_normalization(frame) for frame in documents.iter_frames(["path", "name"])):
        component = name.fill_null("").str.replace_all("/", "_", literal=True)
        documents = documents.with_columns(
            path=normalize_path_expr(path.fill_null("")),
            name=pl.when(IS_DIRECTORY & (component == ""))
            .then(pl.lit("_"))
            .when(IS_DIRECTORY)
            .then(component)
            .otherwise(name.fill_null("")),
        )
    return documents


def _needs_normalization(frame: pl.DataFrame) -> bool:
    paths = frame["path"].rle().struct.field("value")
    return (
        frame["name"].has_nulls()
        or paths.has_nulls()
        or bool(paths.str.contains(_UNNORMALIZED_PATH_PATTERN).any())
    )


def _split_paths(paths: pl.DataFrame) -> pl.DataFrame:
    """Split `_full` into `path` and `name`, and drop the root."""
    full_paths = pl.col("_full")
    return paths.filter(full_paths != "/").with_columns(
        path=get_parent_path(full_paths), name=full_paths.str.extract(r"[^/]*$", 0)
    )


def _collect_ancestors(items: Table, extra_paths: pl.Series) -> pl.DataFrame:
    """Return the parent directories of `items`, the `extra_paths`, and all their ancestors."""
    parent_paths = [
        frame["path"].rle().struct.field("value").unique() for frame in items.iter_frames()
    ]
    pending_paths = (
        pl.concat([*parent_paths, extra_paths.rename("value")]).unique().to_frame("_full")
    )
    ancestors = _split_paths(pending_paths.clear())
    while pending_paths.height:
        level = _split_paths(pending_paths)
        ancestors = pl.concat([ancestors, level])
        pending_paths = level.select(_full=pl.col("path").unique()).join(
            ancestors, on="_full", how="anti"
        )
    return ancestors


def select_required_directories(documents: Table) -> tuple[Table, pl.DataFrame]:
    """Return `documents` with unused directories skipped, and required ones the source lacks.

    A directory is required if it has planned descendants or is empty at the source.
    """
    rows = documents.filter(
        IS_DIRECTORY & IS_UNDECIDED, [ROW, "source_path", "path", "name", EMPTY]
    )
    directories = rows.collect().with_columns(_full=build_full_path())
    parent_paths = documents.filter(_IS_PLANNED, ["path"])
    required_directories = _collect_ancestors(parent_paths, directories.filter(EMPTY)["_full"])
    # When directories merge, the one that did not move provides the metadata.
    is_moved = pl.col("_full") != "/" + pl.col("source_path")
    retained_directories = directories.sort(is_moved, "source_path").unique("_full", keep="first")
    retained_directories = retained_directories.join(
        required_directories, on="_full", how="semi"
    ).select("_full", _kept="source_path")
    unused_directories = (
        directories.join(retained_directories, on="_full", how="left")
        .filter(pl.col("_kept").ne_missing(pl.col("source_path")))
        .select(
            ROW,
            outcome=pl.lit("skipped"),
            stage=pl.lit("plan"),
            reason=pl.coalesce(
                "merged with the directory " + pl.col("_kept") + ", whose metadata is kept",
                pl.lit("no item is delivered to the directory"),
            ),
            reason_code=pl.when(pl.col("_kept").is_null())
            .then(pl.lit(ErrorCode.DIRECTORY_UNUSED.value))
            .otherwise(pl.lit(ErrorCode.DIRECTORY_MERGED.value)),
        )
    )
    implied_directories = required_directories.join(retained_directories, on="_full", how="anti")
    # A new or moved directory is accessible to other users only if a descendant is.
    moved_directories = directories.filter(is_moved, ~pl.col(EMPTY))
    is_shared = (pl.col(MODE) & 0o77 != 0) & (_IS_PLANNED | (IS_UNDECIDED & pl.col(EMPTY)))
    public_documents = documents.filter(
        is_shared & (implied_directories.height + moved_directories.height > 0), ["path"]
    )
    is_public = pl.col("_full").is_in(
        _collect_ancestors(public_documents, implied_directories["_full"].clear())[
            "_full"
        ].implode()
    )
    if (private := moved_directories.filter(~is_public)).height:
        documents = documents.update_from(
            private.select(ROW, pl.lit(0o700, pl.UInt16).alias(MODE)), [ROW]
        )
    mode = pl.when(is_public).then(0o755).otherwise(0o700).cast(pl.UInt16)
    implied_directories = implied_directories.select(
        "path", "name", mode.alias(MODE), kind=pl.lit("folder")
    )
    return documents.update_from(
        unused_directories, [ROW]
    ) if unused_directories.height else documents, implied_directories


def resolve_parent_targets(
    items: Table, prefix: str = "", name_column: str = FILE_NAME
) -> pl.DataFrame:
    """Return `PARENT` for each `path`, built from `prefix` and the directories' `name_column`."""
    directories = items.filter(IS_DIRECTORY, ["path", "name", name_column]).collect().unique()
    level = pl.DataFrame({"path": ["/"], PARENT: [prefix]})
    levels = []
    while level.height:
        levels.append(level)
        level = (
            directories.join(level, on="path")
            .select(
                (pl.col(PARENT) + pl.col(name_column) + "/").alias(PARENT), path=build_full_path()
            )
            .select("path", PARENT)
        )
    return pl.concat(levels)


def apply_path_rule_to_directories(
    table: Table, scope: Scope, path: pl.Expr, active_column: str
) -> Table:
    """Move each directory to where `path`, which reads only the path, moves its documents."""
    rows = table.filter(IS_DIRECTORY & IS_UNDECIDED, [ROW, "path", "name"])
    rows = rows.with_columns(pl.lit(True).alias(active_column), path=build_full_path())
    moves = scope.apply(rows, {"_full": path}, quiet=True).collect([ROW, "path", "_full"])
    # A directory whose documents move into a new subdirectory keeps its path.
    moves = moves.filter(~(pl.col("_full") + "/").str.starts_with(pl.col("path") + "/"))
    merged_into_root = moves.filter(pl.col("_full") == "/").select(ROW, pl.lit(False).alias(EMPTY))
    moves = _split_paths(
        moves.with_columns(normalize_path_expr(pl.col("_full")).alias("_full"))
    ).select(ROW, "path", "name")
    return (
        table.update_from(pl.concat([moves, merged_into_root], how="diagonal"), [ROW])
        if rows.height
        else table
    )


def relocate_directories(documents: Table) -> Table:
    """Move each unused directory to the path to which all of its documents were moved.

    The move propagates up to parents of such directories, and down to empty subdirectories.
    """
    rows = documents.filter(
        IS_DIRECTORY & IS_UNDECIDED, [ROW, "source_path", "path", "name", EMPTY]
    )
    if MOVED not in documents.schema or not rows.height:
        return documents
    source_parent = (
        pl.col("source_path").str.extract(r"(?s)^.*/", 0).str.strip_suffix("/").fill_null("")
    )
    planned_documents = documents.filter(_IS_PLANNED, ["source_path", "path"])
    directories = rows.collect().with_columns(
        _full=build_full_path(), _source_directory=source_parent
    )
    required_directories = _collect_ancestors(
        planned_documents.select(["path"]), directories["_full"].clear()
    )
    unused_directories = directories.join(required_directories, on="_full", how="anti")
    destinations = pl.concat(
        frame.select(source_path=source_parent, _to="path").unique()
        for frame in planned_documents.iter_frames()
    ).unique()
    relocated_directories = unused_directories.clear().with_columns(_to=pl.col("path"))
    direct_destinations = destinations
    while destinations.height:
        unique_destinations = destinations.filter(
            pl.col("source_path").is_unique(), pl.col("_to") != "/"
        )
        level = unused_directories.join(unique_destinations, on="source_path").join(
            relocated_directories, on=ROW, how="anti"
        )
        relocated_directories = pl.concat([relocated_directories, level])
        same_name = level.filter(pl.col("_to").str.ends_with("/" + pl.col("name")))
        destination_parent = pl.col("_to").str.head(
            -pl.col("name").str.len_chars().cast(pl.Int64) - 1
        )
        destinations = (
            same_name.select(source_path="_source_directory", _to=destination_parent)
            .filter(pl.col("_to") != "")
            .unique()
        )
        destinations = destinations.join(direct_destinations, on="source_path", how="anti")
    is_unmoved = pl.col("_full") == "/" + pl.col("source_path")
    is_source_unused = ~("/" + pl.col("source_path")).is_in(required_directories["_full"].implode())
    already_moved = directories.filter(~is_unmoved, is_source_unused).join(
        relocated_directories, on=ROW, how="anti"
    )
    level = moves = pl.concat([relocated_directories, already_moved.with_columns(_to="_full")])
    while level.height:
        parents = level.select(_source_directory="source_path", _to=pl.col("_to") + "/")
        level = (
            unused_directories.filter(is_unmoved)
            .join(parents, on="_source_directory")
            .join(moves, on=ROW, how="anti")
        )
        level = level.with_columns(_to=pl.col("_to") + pl.col("name"))
        moves = pl.concat([moves, level])
    return documents.update_from(_split_paths(moves.select(ROW, _full="_to")).drop("_full"), [ROW])
