"""The source for local and remote directories."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain, permutations
from pathlib import Path
from typing import Annotated

import polars as pl
from pydantic import BeforeValidator, Field, model_validator

from reshelve.connector import IN_SCOPE, Source
from reshelve.errors import ErrorCode, Failure, Refused, format_error
from reshelve.options.base import Globs, ensure_list
from reshelve.options.dates import DateOrAge, resolve_date
from reshelve.options.locations import PathOrUrl, RemoteOptions, to_location
from reshelve.paths import globs
from reshelve.runtime import crawler as crawl
from reshelve.runtime import permissions
from reshelve.runtime.context import Context
from reshelve.schema import EMPTY, IS_DIRECTORY
from reshelve.storage import Storage, acls
from reshelve.storage.local import LocalStorage, to_native_path
from reshelve.storage.spelling import decode_path, encode_path, location_of
from reshelve.storage.urls import is_url
from reshelve.table import Table
from reshelve.tasks.list_directory import DirectoryRequest, is_private


class Filesystem(RemoteOptions, Source):
    """Local or remote directories. Adds owner, group, mode, acl and inheritedAcl."""

    #: A directory, its smb://, s3:// or sftp:// URL, or a list. In a list, each gets its own
    #: top-level directory.
    path: Annotated[
        list[PathOrUrl],
        Field(min_length=1),
        BeforeValidator(ensure_list, json_schema_input_type=str | list[str]),
    ]
    #: Include only the files that match one of these patterns.
    include: Globs = []
    #: Exclude the files and directories that match one of these patterns.
    exclude: Globs = []
    #: Include only the files modified at or after this date or age.
    modified_after: DateOrAge | None = None
    #: Include only the files modified before this date or age.
    modified_before: DateOrAge | None = None
    #: Read access control lists. If false, a crawl is faster but does not see deny entries.
    acls: bool = True

    @model_validator(mode="after")
    def _validate_date_range(self) -> Filesystem:
        if self.modified_after and self.modified_before:
            now = datetime.now(UTC)
            if resolve_date(self.modified_after, now) >= resolve_date(self.modified_before, now):
                raise ValueError(
                    "modified_after must be earlier than modified_before; swap the values"
                )
        return self

    def locations(self) -> list[str]:
        """Return the sorted root locations, except those nested in another root."""
        roots = sorted({to_location(path) for path in self.path})
        return [
            root
            for root in roots
            if not any(root.startswith(other_root) and root != other_root for other_root in roots)
        ]

    def storage(self) -> Storage:
        if isinstance(self.path[0], str):
            return self._build_remote_storage(self.path[0], with_acls=self.acls)
        return LocalStorage(with_acls=self.acls)

    def for_comparing(self) -> Filesystem:
        return self.model_copy(update={"acls": False})

    def check(self) -> None:
        errors = []
        for path in self.path:
            if isinstance(path, str):
                self._check_remote(path, must_exist=True)
            elif error := self._get_root_error(path):
                errors.append(error)
        if errors:
            raise Refused(*errors)

    def _get_root_error(self, path: Path) -> str | Failure | None:
        return get_directory_error(path)

    def fields(self) -> pl.Schema | None:
        return permissions.FIELDS

    def covers(self, context: Context) -> pl.Expr:
        is_included = self._matches_any(self.include) if self.include else pl.lit(True)
        if self.modified_after is not None:
            is_included &= (
                pl.col("modified")
                .ge(resolve_date(self.modified_after, context.now))
                .fill_null(True)
            )
        if self.modified_before is not None:
            is_included &= (
                pl.col("modified")
                .lt(resolve_date(self.modified_before, context.now))
                .fill_null(True)
            )
        is_covered = IS_DIRECTORY | is_included
        return is_covered & ~self._matches_any(self.exclude) if self.exclude else is_covered

    def _build_regex(self, patterns: Sequence[str]) -> str:
        """Return a regex for `patterns`, which may be relative to a root or include its prefix."""
        prefixes = "|".join(map(globs.escape_regex, self._get_root_prefixes().values()))
        return globs.to_regex(map(self._make_relative, patterns), root=f"^(?:{prefixes}|)")

    def _make_relative(self, pattern: str) -> str:
        """Return `pattern` relative to a root, if it starts with that root's absolute path."""
        glob_path = globs.normalize_pattern(pattern) + "/"
        for path in self.path:
            root = to_location(path)
            configured_root = (
                globs.normalize_pattern(root) if isinstance(path, str) else path.as_posix()
            )
            for root_variant in (root, configured_root.rstrip("/") + "/"):
                for outer_root, prefix in self._get_root_prefixes().items():
                    if glob_path.lower().startswith(root_variant.lower()) and root.startswith(
                        outer_root
                    ):
                        return (
                            f"/{prefix}{root[len(outer_root) :]}{glob_path[len(root_variant) :]}**"
                        )
        return pattern

    def _matches_any(self, patterns: Sequence[str]) -> pl.Expr:
        return pl.col("source_path").str.contains(self._build_regex(patterns))

    def _get_root_prefixes(self) -> dict[str, str]:
        """Return each root's `source_path` prefix: the shortest unambiguous suffix of its path."""
        roots = self.locations()
        depths = dict.fromkeys(roots, 2 if len(roots) > 1 else 1)
        while True:
            prefixes = {
                location: "/".join(location.lstrip("/").split("/")[-depths[location] :])
                for location in roots
            }
            ambiguous_pairs = [
                (first_root, second_root)
                for first_root, second_root in permutations(roots, 2)
                if prefixes[first_root].startswith(prefixes[second_root])
            ]
            if not ambiguous_pairs:
                return prefixes
            depths |= {root: depths[root] + 1 for pair in ambiguous_pairs for root in pair}

    def crawl(self, context: Context, only: Table | None = None) -> Table:
        return self._mark_in_scope(
            self._list_entries(context, only), context, is_full_crawl=only is None
        )

    def _list_entries(self, context: Context, only: Table | None = None) -> Table:
        prefixes = self._get_root_prefixes()
        if only is not None:
            requests = self._build_retry_requests(only, prefixes, context)
        else:
            requests = [
                _build_root_request(root, prefix, context) for root, prefix in prefixes.items()
            ]
        excluded = self._build_regex(self.exclude) if self.exclude else None
        return crawl.crawl_directories(self.storage(), requests, context, excluded)

    def _mark_in_scope(self, table: Table, context: Context, *, is_full_crawl: bool) -> Table:
        """Add `IN_SCOPE` to `table` if any option filters it, and warn of unmatched patterns."""
        for option, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns if is_full_crawl else ():
                if not table.count(self._matches_any([pattern])):
                    context.warn(globs.format_unmatched_warning(option, pattern))
        if self.include:
            table = table.with_columns(pl.col(EMPTY) & self._matches_any(self.include))
        if self.include or self.exclude or self.modified_after or self.modified_before:
            # An entry whose stat failed may be a directory that contains documents in scope.
            is_kind_unknown = (pl.col("kind") == "other") & (pl.col("outcome") == "failed")
            if self.exclude:
                is_kind_unknown &= ~self._matches_any(self.exclude)
            table = table.with_columns(
                (self.covers(context) | is_kind_unknown.fill_null(False)).alias(IN_SCOPE)
            )
        return table

    def _build_retry_requests(
        self, rows: Table, prefixes: dict[str, str], context: Context
    ) -> list[DirectoryRequest]:
        """Return the listing requests for those `rows` that still exist."""
        names_by_directory = defaultdict(set)
        requests = []
        for location in chain.from_iterable(frame["id"] for frame in rows.iter_frames(["id"])):
            if location + "/" in prefixes:
                requests.append(
                    _build_root_request(location + "/", prefixes[location + "/"], context)
                )
            directory, _, name = location.rpartition("/")
            names_by_directory[directory + "/"].add(encode_path(name))
        for directory, names in names_by_directory.items():
            root = next((root for root in prefixes if directory.startswith(root)), None)
            if root is None or not _is_symlink_free(directory):
                continue
            try:
                names &= set(chain(*self.storage().names(directory)))
                is_restricted = has_private_ancestor(directory, context)
            except FileNotFoundError, NotADirectoryError:
                continue
            except OSError:
                is_restricted = True
            if names:
                requests.append(
                    DirectoryRequest(
                        directory,
                        prefixes[root] + directory[len(root) :],
                        is_restricted,
                        sorted(names),
                    )
                )
        return requests


def _is_symlink_free(directory: str) -> bool:
    """Return whether `directory` is remote, or has no symbolic link in its path."""
    return is_url(directory) or location_of(os.fsdecode(encode_path(directory))) == directory


def _build_root_request(root: str, prefix: str, context: Context) -> DirectoryRequest:
    """Return the request for `root`. With a `prefix`, list it in its parent, so it gets a row."""
    if not prefix:
        return DirectoryRequest(root, prefix, has_private_ancestor(root, context))
    parent, _, name = root[:-1].rpartition("/")
    parent_prefix = prefix[: -len(name) - 1]
    return DirectoryRequest(
        parent + "/",
        parent_prefix,
        has_private_ancestor(parent + "/", context),
        [encode_path(name)],
    )


def has_private_ancestor(directory: str, context: Context) -> bool:
    """Return whether `directory` or an ancestor is private and not also above every output."""
    if is_url(directory):
        return True  # Remote authentication restricts access too.
    ancestors = (
        directory[: index + 1] for index, character in enumerate(directory) if character == "/"
    )
    outputs = context.output_locations or [""]
    unshared_ancestors = (
        ancestor
        for ancestor in ancestors
        if not all(output.startswith(ancestor) for output in outputs)
    )
    try:
        return sys.platform != "win32" and any(
            is_private(os.stat(path).st_mode, acls.read_acl(path))
            for path in map(to_native_path, unshared_ancestors)
        )
    except NotADirectoryError:
        return False  # A zip; its listing already applies its permissions.
    except OSError:
        return True


def get_directory_error(path: Path) -> str | Failure | None:
    """Return the error that prevents listing the directory `path`, or None."""
    display_path = decode_path(os.fsencode(path))
    try:
        os.scandir(path).close()
    except FileNotFoundError:
        message = (
            f"the directory {display_path} does not exist; "
            "check the path, and that the share is mounted"
        )
        return Failure(ErrorCode.DIRECTORY_NOT_FOUND, message, location_of(path))
    except NotADirectoryError:
        return f"{display_path} is not a directory; use the directory that contains the documents"
    except OSError as error:
        return (
            f"cannot list {display_path}: {format_error(error)}; run as a user with read permission"
        )
    return None
