"""Renaming staged files to their targets."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from reshelve.errors import DocumentError, ErrorCode, Failure, to_failure
from reshelve.storage import FileStat, Storage, is_remote
from reshelve.storage.retry import call_with_retry, is_out_of_space, map_with_threads
from reshelve.storage.spelling import decode_path


class StagedDirectory(NamedTuple):
    """A staging directory, its target directory, and the existing files that it may replace."""

    staging_location: str
    directory: str
    replaces: Mapping[str, FileStat]


_PendingMove = tuple[StagedDirectory, str, OSError | DocumentError | None]


@dataclass
class Publisher:
    """Moves staged files to their targets.

    Directories are relative to `root`, and are empty or end with a slash.
    """

    output: Storage
    root: str
    #: The mode of every planned directory.
    modes: Mapping[str, int]
    #: Directories that existed before the run.
    existing: Container[str]
    #: Directories verified not to be links, which could point outside the output.
    _verified_directories: set[str] = field(default_factory=lambda: {""})

    def make_directory(self, directory: str) -> None:
        """Create `directory` and any missing parents."""
        missing_directories = []
        while directory not in self._verified_directories:
            missing_directories.append(directory)
            directory = _get_parent(directory)
        for directory in reversed(missing_directories):
            call_with_retry(
                self.output.make_folder, self.root + directory, self.modes.get(directory, 0o700)
            )
            self._verified_directories.add(directory)

    def publish_archive(
        self, staging_location: str, name: str, replaces: Mapping[str, FileStat]
    ) -> Failure | None:
        """Rename the zip at `staging_location` to `name`. Return the failure, if any."""
        try:
            self.make_directory(_get_parent(name))
            target = self.root + name
            call_with_retry(self.output.publish, staging_location, target, replaces.get(target))
        except (OSError, DocumentError) as error:
            return to_write_failure(error)
        return None

    def publish(self, staged_directories: Sequence[StagedDirectory]) -> dict[str, Failure]:
        """Move the files of `staged_directories` to their targets. Return the failures by path."""
        failures: dict[str, Failure] = {}
        if not is_remote(self.output):
            for staged_directory in staged_directories:
                failures |= self._move_files(self._publish_directory(staged_directory))
            return failures
        # Publish concurrently, but parents before children, and to each target directory serially.
        rounds: dict[tuple[int, int], list[StagedDirectory]] = defaultdict(list)
        round_counts: Counter[str] = Counter()
        for staged_directory in staged_directories:
            rounds[
                staged_directory.directory.count("/"), round_counts[staged_directory.directory]
            ].append(staged_directory)
            round_counts[staged_directory.directory] += 1
        round_results = (
            map_with_threads(self._publish_directory, rounds[key], remote=True)
            for key in sorted(rounds)
        )
        return self._move_files(
            [file for file_lists in round_results for files in file_lists for file in files]
        )

    def _publish_directory(self, staged_directory: StagedDirectory) -> list[_PendingMove]:
        """Rename `staged_directory` as a whole if possible, or return its files to move singly."""
        staging_location, directory, _ = staged_directory
        directory_error: OSError | DocumentError | None = None
        try:
            # Renaming a new directory once is much cheaper than renaming each file.
            if directory and directory not in self.existing:
                self.make_directory(_get_parent(directory))
                if self.output.publish_folder(staging_location, self.root + directory):
                    self._verified_directories.add(directory)
                    return []
            self.make_directory(directory)
        except (OSError, DocumentError) as error:
            directory_error = error
        return [
            (staged_directory, decode_path(name), directory_error)
            for name in self.output.names(staging_location)[1]
        ]

    def _move_files(self, files: Sequence[_PendingMove]) -> dict[str, Failure]:
        def move_file(file: _PendingMove) -> Failure | None:
            (staging_location, directory, replaces), name, directory_error = file
            if directory_error is not None:
                return to_write_failure(directory_error)
            target = self.root + directory + name
            try:
                call_with_retry(
                    self.output.publish, staging_location + name, target, replaces.get(target)
                )
            except (OSError, DocumentError) as error:
                return to_write_failure(error)
            return None

        results = zip(
            files, map_with_threads(move_file, files, remote=is_remote(self.output)), strict=True
        )
        return {
            staged_directory.directory + name: failure
            for (staged_directory, name, _), failure in results
            if failure
        }


def to_write_failure(error: OSError | DocumentError) -> Failure:
    """Convert `error` to one item's failure. Re-raise a full disk, which affects all items."""
    if is_out_of_space(error):
        raise error
    return to_failure(error, ErrorCode.WRITE_FAILED, "cannot write the target: ")


def _get_parent(directory: str) -> str:
    return directory[: directory.rfind("/", 0, -1) + 1]
