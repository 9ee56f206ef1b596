"""Copying documents and their sidecars to a staging directory inside the output.

Nothing here writes to a target path; `commit_files` does that once the data is durable.
"""

import hashlib
import io
import os
import stat
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from reshelve.errors import DocumentError, ErrorCode, Failure, format_error, to_failure
from reshelve.storage import FileStat, Storage, is_remote, text_store
from reshelve.storage.local import to_native_path
from reshelve.storage.retry import call_with_retry, is_out_of_space, map_with_threads
from reshelve.storage.zip import Member, MemberBuffer, repack
from reshelve.tasks.commit_files import to_write_failure
from reshelve.tasks.read_content import compute_sha256

#: The kinds of item that have no content.
DIRECTORY_ITEM, METADATA_ONLY_ITEM = 1, 2

#: The placeholder for the document's text in a sidecar.
BODY_PLACEHOLDER = b"\0"

ItemResult = tuple[str | None, str | None, bool, bool, Failure | None]


class WriteItem(NamedTuple):
    """One document or directory to write."""

    #: The index of its directory in the task, and its name in that directory.
    directory_index: int
    name: str
    #: The location of its content. None for a directory, or if the delivered content is up to date.
    source: str | None
    size: int
    mtime: int
    ctime: int
    #: The hash of the content that the stages read, if they computed one.
    examined_hash: str | None
    #: The mode and mtime of the copy. `modified` is microseconds; `mtime` is used if it matches.
    mode: int
    modified: int | None
    #: None if the delivered sidecar is up to date.
    sidecar: bytes | None
    #: Whether the target or its sidecar exists, and the hashes under which they may be replaced.
    target_exists: bool
    recorded_content_hash: str | None
    recorded_sidecar_hash: str | None
    #: The version suffix of the name and the sidecar name. The items of a series share
    #: `directory_index` and `name`.
    suffix: str | None
    no_content_kind: int | None
    #: The path and size of its stored text.
    body: dict[str, Any] | None


class WriteTask(NamedTuple):
    source: Storage
    output: Storage
    root: str
    staging: str
    sidecar_suffix: str
    #: Target directories, relative to `root`: empty, or ending with a slash.
    directories: Sequence[str]
    modes: Sequence[int]
    #: The fields of `Item`, as columns.
    columns: Sequence[Sequence[Any]]
    #: Replace files that this job wrote, even if they are identical.
    rewrite: bool = False
    #: Only detect conflicts.
    dry_run: bool = False
    #: The zip that contains all `directories`, and whether this job wrote the existing zip.
    archive: str | None = None
    owns_archive: bool = False
    #: Escapes the text for sidecars that contain `BODY_PLACEHOLDER`.
    escape: Callable[[str], str] | None = None


@dataclass
class StagingResult:
    #: Contains a numbered subdirectory for each of the task's directories.
    location: str
    #: For each item: content hash, sidecar hash, whether each was staged, and any error.
    results: list[ItemResult] = field(default_factory=list)
    #: The files that staged ones may replace, by location.
    replaces: dict[str, FileStat] = field(default_factory=dict)
    #: The subset of those files that is deleted without replacement.
    removes: list[str] = field(default_factory=list)
    #: Instead of numbered subdirectories: a staged zip, and its path relative to the root.
    archive: tuple[str, str] | None = None


class _Stager:
    def __init__(self, task: WriteTask) -> None:
        self.task = task
        # A random name, so that files left by a killed worker never conflict.
        self.staged = StagingResult(f"{task.staging}{os.urandom(6).hex()}/")
        self.staging_directories = [
            f"{self.staged.location}{i}/" for i in range(len(task.directories))
        ]
        self.sink: Storage | MemberBuffer = task.output
        #: Files that this job wrote, at the targets of items that no longer have content.
        self.obsolete_targets: dict[tuple[object, str], str] = {}
        if not task.dry_run:
            call_with_retry(task.output.make_folder, self.staged.location, 0o700)
        if task.archive is not None:
            self.staging_directories = [
                directory.removeprefix(task.archive) for directory in task.directories
            ]
        elif not task.dry_run:
            map_with_threads(
                lambda arguments: call_with_retry(task.output.make_folder, *arguments),
                list(zip(self.staging_directories, task.modes, strict=True)),
                remote=is_remote(task.output),
            )

    def write_items(self, items: Sequence[WriteItem]) -> None:
        remote = is_remote(self.task.source, self.task.output)
        self.staged.results = map_with_threads(self._try_write_item, items, remote=remote)
        self._discard_failed_series(items)
        for item, result in (
            zip(items, self.staged.results, strict=True) if self.obsolete_targets else ()
        ):
            if (
                target := self.obsolete_targets.get((item[:2], self._get_file_names(item)[0]))
            ) and not result[4]:
                self.staged.removes.append(target)

    def _try_write_item(self, item: WriteItem) -> ItemResult:
        try:
            return call_with_retry(self._write_item, item)
        except (OSError, DocumentError) as error:
            if is_out_of_space(error):
                raise
            return _build_failed_result(
                to_failure(error, ErrorCode.COPY_FAILED, "cannot copy the file: ")
            )

    def _get_file_names(self, item: WriteItem) -> tuple[str, str]:
        suffix = item.suffix or ""
        return item.name + suffix, item.name + self.task.sidecar_suffix + suffix

    def _write_item(self, item: WriteItem) -> ItemResult:
        """Stage the content and the sidecar of `item`, where they differ from its target."""
        task = self.task
        name, sidecar_name = self._get_file_names(item)
        content_hash = item.examined_hash
        sidecar_hash = None
        if item.sidecar is not None:
            digest = hashlib.sha256()
            for chunk in self._iter_sidecar_chunks(item):
                digest.update(chunk)
            sidecar_hash = digest.hexdigest()
        write_content, write_sidecar = item.source is not None, item.sidecar is not None
        if item.target_exists:
            directory = task.root + task.directories[item.directory_index]
            if item.no_content_kind == METADATA_ONLY_ITEM and (
                file_stat := task.output.stamp(directory + name)
            ):
                existing_hash = self._hash_target(directory + name)
                self._check_replacement(
                    directory + name,
                    file_stat,
                    existing_hash,
                    None,
                    item.recorded_content_hash,
                    "file",
                )
                self.obsolete_targets[item[:2], name] = directory + name
            if write_sidecar:
                write_sidecar = self._check_sidecar_target(
                    item, directory + sidecar_name, sidecar_hash
                )
            if write_content:
                write_content, content_hash = self._check_content_target(item, directory + name)
        if task.dry_run:
            if write_content and item.source is not None:
                deque(task.source.read(item.source, item[3:6], 0), 0)
            return content_hash, sidecar_hash, write_content, write_sidecar, None
        staging_directory = self.staging_directories[item.directory_index]
        if write_content:
            digest = hashlib.sha256()
            self.sink.write(
                staging_directory + name,
                self._iter_content_chunks(item, digest),
                item.mode,
                _get_target_mtime(item),
            )
            content_hash = digest.hexdigest()
        if write_sidecar and item.sidecar is not None:
            try:
                self.sink.write(
                    staging_directory + sidecar_name,
                    self._iter_sidecar_chunks(item),
                    item.mode & 0o666,
                )
            except OSError:
                self.sink.remove(staging_directory + name)
                raise
        removes_content = bool(self.obsolete_targets) and (item[:2], name) in self.obsolete_targets
        return content_hash, sidecar_hash, write_content or removes_content, write_sidecar, None

    def _iter_sidecar_chunks(self, item: WriteItem) -> Iterable[bytes]:
        assert item.sidecar is not None
        if (escape := self.task.escape) is None:
            return (item.sidecar,)
        head, _, tail = item.sidecar.partition(BODY_PLACEHOLDER)
        text = text_store.iter_text_chunks(*item.body.values()) if item.body else ()
        return chain([head], (escape(chunk).encode() for chunk in text), [tail])

    def _discard_failed_series(self, items: Sequence[WriteItem]) -> None:
        """Fail and unstage every item whose version series has a failed item."""
        results = self.staged.results
        failures_by_series = {
            item[:2]: (item, result[4])
            for item, result in zip(items, results, strict=True)
            if result[4]
        }
        for index, item in enumerate(items if failures_by_series else ()):
            failed_item, failure = failures_by_series.get(item[:2], (None, None))
            if (
                failed_item is None
                or failure is None
                or results[index][4]
                or item.no_content_kind == DIRECTORY_ITEM
            ):
                continue
            message = f"it goes with {self._get_file_names(failed_item)[0]}: {failure.message}"
            results[index] = _build_failed_result(Failure(ErrorCode.VERSION_SERIES, message))
            for name in () if self.task.dry_run else self._get_file_names(item):
                self.sink.remove(self.staging_directories[item.directory_index] + name)

    def pack_archive(
        self, items: Sequence[WriteItem], archive: str, member_buffer: MemberBuffer
    ) -> None:
        """Stage a zip with the staged members and the remaining members of `archive`."""
        task, results = self.task, self.staged.results
        removed_members = {
            target.removeprefix(task.root + archive) for target in self.staged.removes
        }
        if not removed_members and not any(result[2] or result[3] for result in results):
            return
        members = dict(member_buffer.members)
        for item, result in zip(items, results, strict=True):
            if item.no_content_kind == DIRECTORY_ITEM and not result[4]:
                members[f"{self.staging_directories[item.directory_index]}{item.name}/"] = Member(
                    stat.S_IFDIR | item.mode
                )
        archive_location, staging_location = (
            task.root + archive[:-1],
            self.staged.location + "packed",
        )
        try:
            file_stat = task.output.stamp(archive_location)
            if file_stat and not task.owns_archive:
                raise DocumentError(
                    "the target zip exists and was not written by this job; move or delete it",
                    ErrorCode.TARGET_CONFLICT,
                )
            if not task.dry_run:
                repack(
                    archive_location if file_stat else None,
                    staging_location,
                    members,
                    removed_members,
                )
                self.staged.archive = staging_location, archive[:-1]
                self.staged.replaces = {archive_location: file_stat} if file_stat else {}
        except (OSError, DocumentError) as error:
            results[:] = [
                item_result if item_result[4] else _build_failed_result(to_write_failure(error))
                for item_result in results
            ]

    def _iter_content_chunks(self, item: WriteItem, digest: hashlib._Hash) -> Iterator[bytes]:
        assert item.source is not None
        for chunk in self.task.source.read(item.source, item[3:6]):
            digest.update(chunk)
            yield chunk
        if item.examined_hash is not None and item.examined_hash != digest.hexdigest():
            raise DocumentError(
                "the file changed after it was examined; run the job with --full",
                ErrorCode.SOURCE_CHANGED,
            )

    def _check_content_target(self, item: WriteItem, target: str) -> tuple[bool, str | None]:
        """Return whether the content must be written to `target`, and its hash if known."""
        assert item.source is not None
        file_stat = self.task.output.stamp(target)
        if file_stat is None:
            return True, item.examined_hash
        existing_hash = self._hash_target(target)
        expected_hash = item.examined_hash
        if expected_hash is None and file_stat.size == item.size:
            expected_hash = compute_sha256(self.task.source, item.source, item[3:6])
        write_content = self._check_replacement(
            target, file_stat, existing_hash, expected_hash, item.recorded_content_hash, "file"
        )
        if (
            not write_content
            and existing_hash == item.recorded_content_hash
            and not self.task.dry_run
        ):
            self.task.output.restamp(target, item.mode, _get_target_mtime(item))
        return write_content, expected_hash

    def _check_sidecar_target(
        self, item: WriteItem, target: str, expected_hash: str | None
    ) -> bool:
        """Return whether the sidecar must be written to `target`."""
        file_stat = self.task.output.stamp(target)
        if file_stat is None:
            return True
        existing_hash = self._hash_target(target)
        should_write = self._check_replacement(
            target, file_stat, existing_hash, expected_hash, item.recorded_sidecar_hash, "sidecar"
        )
        if (
            not should_write
            and existing_hash == item.recorded_sidecar_hash
            and not self.task.dry_run
        ):
            self.task.output.restamp(target, item.mode & 0o666)
        return should_write

    def _hash_target(self, target: str) -> str:
        try:
            return compute_sha256(self.task.output, target)
        except (DocumentError, PermissionError, IsADirectoryError) as error:
            raise DocumentError(
                f"the target exists and cannot be compared ({format_error(error)}); "
                "move or delete it, then rerun",
                ErrorCode.TARGET_CONFLICT,
            ) from None

    def _check_replacement(
        self,
        target: str,
        file_stat: FileStat,
        existing_hash: str,
        expected_hash: str | None,
        recorded_hash: str | None,
        kind: str,
    ) -> bool:
        """Return whether to replace the existing `target`.

        Raises `DocumentError` if `existing_hash` is neither `expected_hash` nor `recorded_hash`.
        """
        if existing_hash == expected_hash and not (
            self.task.rewrite and existing_hash == recorded_hash
        ):
            return False
        if existing_hash != recorded_hash:
            cause = (
                "was modified after this job wrote it"
                if recorded_hash
                else "was not written by this job"
            )
            raise DocumentError(
                f"the {kind} at the target differs and {cause}; move or delete it, then rerun",
                ErrorCode.TARGET_CONFLICT,
            )
        self.staged.replaces[target] = file_stat
        return True


def _build_failed_result(failure: Failure) -> ItemResult:
    return None, None, False, False, failure


def _get_target_mtime(item: WriteItem) -> int | None:
    if item.modified is None:
        return None
    return item.mtime if item.mtime // 1000 == item.modified else item.modified * 1000


def write_staging_files(task: WriteTask) -> StagingResult:
    stager = _Stager(task)
    items = list(map(WriteItem._make, zip(*task.columns, strict=True)))
    if task.archive is None:
        stager.write_items(items)
        return stager.staged
    directory = os.fsdecode(to_native_path(stager.staged.location))
    with io.BytesIO() if task.dry_run else tempfile.TemporaryFile(dir=directory) as file:
        stager.sink = member_buffer = MemberBuffer(file)
        stager.write_items(items)
        stager.pack_archive(items, task.archive, member_buffer)
    return stager.staged
