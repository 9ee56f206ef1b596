"""Listing a directory tree in bounded batches."""

import re
import stat
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from reshelve.errors import ErrorCode, Failure, to_failure
from reshelve.storage import RECORD, Listing, Storage, is_remote
from reshelve.storage.acls import Acl, RemoteAcl
from reshelve.storage.retry import call_with_retry, map_with_threads
from reshelve.storage.spelling import decode_path
from reshelve.storage.statx import find_indexes_by_type

#: The offset of each 64-bit word that is extracted from a record. Owner and mode are upper halves,
#: and the group is the lower half of the mode's word.
WORD_OFFSETS = {
    "known": 0,
    "owner": 16,
    "mode": 24,
    "inode": 32,
    "size": 40,
    "created_s": 80,
    "created_ns": 88,
    "ctime_s": 96,
    "ctime_ns": 104,
    "mtime_s": 112,
    "mtime_ns": 120,
}
_MAX_DIRECTORIES_PER_ROUND = 128
_SECONDS_PER_TASK = 0.5
_GROUP_AND_OTHER_EXECUTE = stat.S_IXGRP | stat.S_IXOTH


class DirectoryRequest(NamedTuple):
    """A directory to list."""

    location: str
    #: The suffix of `location` that is relative to the source root. It may be empty.
    relative: str
    #: Whether this directory or an ancestor denies access to some users.
    private: bool = False
    only: Sequence[bytes] | None = None


class ListingTask(NamedTuple):
    storage: Storage
    requests: Sequence[DirectoryRequest]
    #: The approximate number of entries to list before returning the pending requests.
    max_entries: int
    #: Directories to skip: a regex for relative paths, and one location.
    exclude_pattern: str | None = None
    excluded_directory: str | None = None


@dataclass
class ListingBatch:
    """Entries as columns. The first `counts[0]` entries belong to `directories[0]`, and so on."""

    directories: list[DirectoryRequest] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    #: Joined by slashes, which no name contains.
    names: str = ""
    words: dict[str, bytes] = field(default_factory=dict)
    #: These three are keyed by location.
    links: dict[str, str] = field(default_factory=dict)
    errors: dict[str, Failure] = field(default_factory=dict)
    empty_directories: list[str] = field(default_factory=list)
    #: Keyed by index among all the entries.
    acls: dict[int, Acl | RemoteAcl] = field(default_factory=dict)
    pending: list[DirectoryRequest] = field(default_factory=list)


def is_private(mode: int, acl: Acl | RemoteAcl | None) -> bool:
    """Return whether a directory with `mode` and `acl` denies traversal to any user."""
    return mode & _GROUP_AND_OTHER_EXECUTE != _GROUP_AND_OTHER_EXECUTE or (
        acl is not None and not acl.get_common_rights() & 1
    )


def list_tree_entries(task: ListingTask) -> ListingBatch:
    """List the names, sizes, dates and owners of the entries under `task.requests`."""
    batch = ListingBatch(pending=list(task.requests))
    names: list[bytes] = []
    words = array("q")
    for request, listing in _iter_listings(
        task, batch, lambda request: task.storage.list(request.location, request.only)
    ):
        if listing.names:
            batch.acls.update(
                {len(names) + entry_index: acl for entry_index, acl in listing.acls.items()}
            )
            names += listing.names
            words.frombytes(listing.records)
            _add_listing(listing, request, task, batch)
        elif not request.only:
            batch.empty_directories.append(request.location[:-1])
    batch.names = decode_path(b"/".join(names))
    for name, offset in WORD_OFFSETS.items():
        batch.words[name] = words[offset // 8 :: RECORD.size // 8].tobytes()
    return batch


def list_tree_names(task: ListingTask) -> ListingBatch:
    """List the directories under `task.requests`, and only the names of their other entries."""
    batch = ListingBatch(pending=list(task.requests))
    names: list[bytes] = []
    for request, (directories, others) in _iter_listings(
        task, batch, lambda request: task.storage.names(request.location)
    ):
        names += others
        batch.directories.append(request)
        batch.counts.append(len(others))
        for name in map(decode_path, directories):
            if (location := f"{request.location}{name}/") != task.excluded_directory:
                batch.pending.append(DirectoryRequest(location, f"{request.relative}{name}/"))
    batch.names = decode_path(b"/".join(names))
    return batch


def _iter_listings[Result](
    task: ListingTask, batch: ListingBatch, list_directory: Callable[[DirectoryRequest], Result]
) -> Iterator[tuple[DirectoryRequest, Result]]:
    """Yield the listings of `batch.pending`, which may grow, up to the size or time limit."""

    def try_list(request: DirectoryRequest) -> Result | OSError:
        try:
            return call_with_retry(list_directory, request)
        except OSError as error:
            return error

    deadline = time.monotonic() + _SECONDS_PER_TASK
    while batch.pending and (entry_count := sum(batch.counts)) < task.max_entries:
        # Estimate how many directories fill the batch, from the average entry count so far.
        estimated_count = (
            (task.max_entries - entry_count) * len(batch.counts) // entry_count + 1
            if entry_count
            else 4
        )
        requests = batch.pending[-min(estimated_count, _MAX_DIRECTORIES_PER_ROUND) :]
        del batch.pending[-len(requests) :]
        results = map_with_threads(try_list, requests, remote=is_remote(task.storage))
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, OSError):
                failure = to_failure(result, ErrorCode.LIST_FAILED, "cannot list the directory: ")
                batch.errors[request.location[:-1]] = failure
            else:
                yield request, result
        if time.monotonic() > deadline:
            break


def _add_listing(
    listing: Listing, request: DirectoryRequest, task: ListingTask, batch: ListingBatch
) -> None:
    """Add the links and errors of `listing` to `batch`, and queue its subdirectories."""
    batch.directories.append(request._replace(only=None) if request.only else request)
    batch.counts.append(len(listing.names))
    for index, target in listing.link_targets.items():
        batch.links[request.location + decode_path(listing.names[index])] = target
    for index, error in listing.errors.items():
        failure = Failure(ErrorCode.STAT_FAILED, f"cannot stat the entry: {error}")
        batch.errors[request.location + decode_path(listing.names[index])] = failure
    names_per_request = len(listing.names)
    for start in range(0, len(listing.remaining), names_per_request):
        batch.pending.append(
            request._replace(only=listing.remaining[start : start + names_per_request])
        )
    for index in find_indexes_by_type(stat.S_IFDIR, listing.records):
        name = decode_path(listing.names[index])
        location, relative_path = f"{request.location}{name}/", request.relative + name
        if location == task.excluded_directory or (
            task.exclude_pattern is not None and re.search(task.exclude_pattern, relative_path)
        ):
            continue
        mode = RECORD.unpack_from(listing.records, index * RECORD.size)[3]
        is_restricted = request.private or is_private(mode, listing.acls.get(index))
        batch.pending.append(DirectoryRequest(location, relative_path + "/", is_restricted))
