"""Walks directory trees on workers, and converts the listings to rows."""

import stat
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import polars as pl

from reshelve.errors import ErrorCode, Failure, Stopped
from reshelve.paths.media_types import get_media_type
from reshelve.runtime import permissions
from reshelve.runtime.context import ERROR, Context
from reshelve.schema import (
    CTIME,
    EMPTY,
    FILE,
    INODE,
    IS_DIRECTORY,
    MTIME,
    OUTCOME_COLUMNS,
    TIME,
    build_failure_series,
    set_failure,
    set_outcome,
)
from reshelve.storage import HAS_CREATED, HAS_OWNER, SYNTHETIC_MODE, Storage
from reshelve.table import Table
from reshelve.tasks.list_directory import (
    WORD_OFFSETS,
    DirectoryRequest,
    ListingBatch,
    ListingTask,
    list_tree_entries,
)

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_SPECIAL_FILE_DESCRIPTIONS = {
    stat.S_IFIFO: "a named pipe",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
}
_MIN_TIMESTAMP_SECONDS, _MAX_TIMESTAMP_SECONDS = -62_135_510_400, 253_402_214_400
_CONVERSION_BATCH_ROWS = 50_000


def walk_directories(
    task: Callable[[ListingTask], ListingBatch],
    storage: Storage,
    requests: Sequence[DirectoryRequest],
    context: Context,
    label: str,
    excluded: str | None = None,
    excluded_directory: str | None = None,
) -> Iterator[ListingBatch]:
    """Yield the listings of all directories under `requests`.

    The first task runs in this process, so a small tree needs no worker.
    """
    pending_requests = list(requests)
    workers = context.workers

    def get_next_task(max_entries: int) -> tuple[ListingTask, None] | None:
        if not pending_requests:
            return None
        request_count = (
            1
            if pending_requests[-1].only
            else min(len(pending_requests) // (2 * workers.count) + 1, 2_000)
        )
        task_requests = pending_requests[-request_count:]
        del pending_requests[-request_count:]
        return ListingTask(storage, task_requests, max_entries, excluded, excluded_directory), None

    max_entries = context.sizes.crawl_entries
    with context.progress.track_step(label) as step:
        first_listing = task(
            ListingTask(storage, requests, max_entries // 4 + 1, excluded, excluded_directory)
        )
        pending_requests = first_listing.pending
        step.advance(sum(first_listing.counts))
        for _, listing in workers.run(task, lambda: get_next_task(max_entries)):
            pending_requests += listing.pending
            step.advance(sum(listing.counts))
            yield listing
        yield first_listing


def build_name_frame(listings: Sequence[ListingBatch]) -> pl.DataFrame:
    """Return each entry's `name`, and in `_folder` its directory's index across `listings`."""
    counts = pl.Series(
        [entry_count for listing in listings for entry_count in listing.counts], dtype=pl.UInt32
    )
    joined_names = pl.Series(
        "name", [listing.names for listing in listings if listing.names], pl.String
    )
    directory_index = pl.int_range(len(counts), dtype=pl.UInt32, eager=True).repeat_by(counts)
    return pl.DataFrame(
        {"name": joined_names.str.split("/").explode(), "_folder": directory_index.explode()}
    )


def batch_listings(listings: Iterator[ListingBatch]) -> Iterator[list[ListingBatch]]:
    """Group `listings` into batches, since each conversion to a frame has a fixed cost."""
    batch, row_count = [], 0
    for listing in listings:
        batch.append(listing)
        row_count += sum(listing.counts)
        if row_count >= _CONVERSION_BATCH_ROWS:
            yield batch
            batch, row_count = [], 0
    yield batch


def crawl_directories(
    storage: Storage,
    requests: Sequence[DirectoryRequest],
    context: Context,
    excluded: str | None = None,
) -> Table:
    """Return a row per entry under `requests`. Links, special files and errors get an outcome."""
    links: dict[str, str] = {}
    errors: dict[str, Failure] = {}
    empty_directories: list[str] = []

    def iter_frames() -> Iterator[pl.DataFrame]:
        listings = walk_directories(
            list_tree_entries,
            storage,
            requests,
            context,
            "crawl",
            excluded,
            context.excluded_directory,
        )
        for batch in batch_listings(listings):
            for listing in batch:
                links.update(listing.links)
                errors.update(listing.errors)
                empty_directories.extend(listing.empty_directories)
            yield _build_rows(batch)

    table = Table.of(iter_frames(), context.scratch)
    table = table.select({**{name: name for name in table.schema}, FILE: "id"})
    table = table.with_nulls(dict.fromkeys(OUTCOME_COLUMNS, pl.String()))
    # The result of listing a directory arrives after the directory's own row.
    table = table.with_columns(_is_directory_in(empty_directories).alias(EMPTY))
    for request in requests:
        if request.only is None and (error := errors.get(request.location[:-1])):
            raise Stopped(f"{request.location}: {error.message}", error.code)
    if errors:
        failures = build_failure_series(ERROR, list(errors.values()))
        table = table.join(pl.DataFrame({"id": list(errors), ERROR: failures}), ["id"])
        table = table.with_columns(*set_failure("crawl", pl.col(ERROR))).drop(ERROR)
    if table.count(~pl.col("_type").is_in([stat.S_IFREG, stat.S_IFDIR])):
        is_link = pl.when(pl.col("kind") == "link")
        code = is_link.then(pl.lit(ErrorCode.LINK.value)).otherwise(
            pl.lit(ErrorCode.SPECIAL_FILE.value)
        )
        table = table.with_columns(
            *set_outcome("skipped", "crawl", _build_special_file_reason(links), code)
        )
    if context.excluded_directory and any(
        context.excluded_directory.startswith(request.location) for request in requests
    ):
        reason = pl.when(_is_directory_in([context.excluded_directory[:-1]])).then(
            pl.lit("the directory is reshelve's history")
        )
        table = table.with_columns(
            *set_outcome("skipped", "crawl", reason, ErrorCode.HISTORY_DIRECTORY)
        )
    return table.drop("_type")


def _is_directory_in(ids: list[str]) -> pl.Expr:
    return IS_DIRECTORY & pl.col("id").is_in(ids) if ids else pl.lit(False)


def _build_special_file_reason(links: dict[str, str]) -> pl.Expr:
    """Return the skip reason for links and special files. `links` maps an id to its target."""
    target = pl.col("id").replace_strict(links, default="elsewhere", return_dtype=pl.String)
    description = pl.col("_type").replace_strict(
        _SPECIAL_FILE_DESCRIPTIONS, default="a special file"
    )
    return (
        pl.when(pl.col("kind") == "link")
        .then("a link to " + target + "; links are not followed")
        .when(pl.col("kind") == "other")
        .then(description + "; special files have no content to migrate")
    )


def _build_rows(batch: Sequence[ListingBatch]) -> pl.DataFrame:
    """Convert the listings in `batch` to rows of the document table."""
    frame = build_name_frame(batch)
    requests = [request for listing in batch for request in listing.directories]
    directories = pl.DataFrame(
        [(request.location, request.relative, request.private) for request in requests],
        {"_location": pl.String, "_relative": pl.String, "_private": pl.Boolean},
        orient="row",
    ).select(
        "_location",
        "_private",
        _start=pl.col("_location").str.len_chars(),
        _root=pl.col("_location").str.len_chars() - pl.col("_relative").str.len_chars(),
        path="/" + pl.col("_relative").str.strip_suffix("/"),
    )
    stat_columns = [
        _decode_int64_column(
            column_name, b"".join(listing.words[column_name] for listing in batch), frame.height
        )
        for column_name in WORD_OFFSETS
    ]
    frame = frame.hstack(directories[frame["_folder"]]).hstack(stat_columns)
    when_owner_known = pl.when(pl.col("known") & HAS_OWNER != 0)
    frame = frame.with_columns(
        id=pl.col("_location") + pl.col("name"),
        owner=when_owner_known.then(pl.col("owner").reinterpret(signed=False) // 2**32),
        group=when_owner_known.then(pl.col("mode") % 2**32),
        mode=(pl.col("mode") // 2**32).cast(pl.UInt16),
        _has_mode=pl.col("known") & SYNTHETIC_MODE == 0,
    )
    offsets = accumulate((sum(listing.counts) for listing in batch), initial=0)
    acls = {
        offset + column_name: acl
        for offset, listing in zip(offsets, batch, strict=False)
        for column_name, acl in listing.acls.items()
    }
    permission_columns = permissions.build_permission_columns(frame, acls)
    file_type = pl.col("mode") & 0o170000
    is_file = file_type == stat.S_IFREG

    return frame.select(
        "path",
        pl.col("id").str.slice("_start").alias("name"),
        (pl.col("mtime_s") * 10**9 + pl.col("mtime_ns")).alias(MTIME),
        (pl.col("ctime_s") * 10**9 + pl.col("ctime_ns")).alias(CTIME),
        pl.col("inode").alias(INODE),
        *permission_columns,
        _type=file_type,
        id="id",
        # A string slice shares the buffer of `id`.
        source_path=pl.col("id").str.slice("_root"),
        kind=file_type.replace_strict(_KINDS, default="other", return_dtype=pl.String),
        size=pl.when(is_file).then("size"),
        # File systems that store no creation time may return zero.
        created=_build_timestamp(
            "created", (pl.col("known") & HAS_CREATED != 0) & (pl.col("created_s") != 0)
        ),
        modified=_build_timestamp("mtime", pl.col("mode") != 0),
        mime_type=pl.when(is_file).then(get_media_type(pl.col("name"))),
    )


def _decode_int64_column(name: str, data: bytes, count: int) -> pl.Series:
    dtype = pl.Int64
    if not count:
        return pl.Series(name, [], dtype)
    return pl.Series(name, [data]).bin.reinterpret(dtype=pl.Array(dtype, count)).explode()


def _build_timestamp(name: str, is_valid: pl.Expr) -> pl.Expr:
    """Combine `{name}_s` and `{name}_ns` into a datetime; null if invalid or out of range."""
    seconds = pl.col(f"{name}_s")
    microseconds = seconds * 10**6 + pl.col(f"{name}_ns") // 1000
    return (
        pl.when(is_valid & seconds.is_between(_MIN_TIMESTAMP_SECONDS, _MAX_TIMESTAMP_SECONDS))
        .then(microseconds)
        .cast(TIME)
    )
