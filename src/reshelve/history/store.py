"""The history directory: its location, format version and locks."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from reshelve.errors import Refused, format_error
from reshelve.history import atomic_files
from reshelve.history.migration import migrate_format_1
from reshelve.table.spill import BATCH_ROWS, SpillStore

FORMAT = 2


def hash_key(*parts: object) -> str:
    """Return a 16-digit hexadecimal hash of `parts`."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _get_default_directory() -> Path:
    try:
        return platformdirs.user_data_path("reshelve", appauthor=False) / "history"
    except RuntimeError:
        raise Refused(
            "this user has no home directory; pass --history or set RESHELVE_HISTORY"
        ) from None


@dataclass
class JobState:
    """Persistent state of one job, which is identified by its name, source and output."""

    key: str
    name: str
    source: list[str]
    output: str | None
    #: The connectors' job file tables, used to reopen their storage.
    connectors: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: ID of the last complete run that was not a dry run.
    head: str | None = None
    #: Whether a later run began to write and did not finish.
    unfinished: bool = False
    #: For a consumed output: the number of run directories released to the importer.
    handed_over: int = 0


class Store:
    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        configured_directory = directory or os.environ.get("RESHELVE_HISTORY")
        self.directory = Path(
            os.path.realpath(os.path.expanduser(configured_directory or _get_default_directory()))
        )
        try:
            #: The format of the stored history, or None if there is no history yet.
            self.format = self._read_format()
        except OSError as error:
            raise self._build_access_error(error) from None

    @property
    def exists(self) -> bool:
        return self.format is not None

    def _read_format(self) -> int | None:
        try:
            marker = atomic_files.read_json(self.directory / "format.json")
            version = marker and int(marker["format"])
        except ValueError, KeyError, TypeError:
            raise Refused(
                f"{self.directory / 'format.json'} is damaged; restore it from a backup"
            ) from None
        if marker is None:
            file_names = os.listdir(self.directory) if self.directory.exists() else []
            if any(not name.startswith(("format.json", "lost+found")) for name in file_names):
                # A concurrent run may have created the history after the marker was read.
                if "format.json" in file_names:
                    return self._read_format()
                raise Refused(
                    f"{self.directory} contains other files and is not a history; "
                    "set --history to a new or empty directory"
                )
        elif version > FORMAT:
            raise Refused(
                f"the history at {self.directory} has format {version}, and this reshelve reads up "
                f"to format {FORMAT}; upgrade reshelve"
            )
        return None if marker is None else int(version)

    def _build_access_error(self, error: OSError) -> Refused:
        return Refused(
            f"cannot use {self.directory} for the history: {format_error(error)}; "
            "choose another directory with --history"
        )

    def create(self) -> None:
        """Make the history ready for a run: create it, or migrate it to `FORMAT`."""
        try:
            if not self.exists:
                atomic_files.ensure_directory(self.directory).chmod(0o700)
                atomic_files.write_json(self.directory / "format.json", {"format": FORMAT})
            elif self.format != FORMAT:
                with self.hold_lock(
                    "migration", "another run is migrating the history", timeout_seconds=60
                ):
                    if self._read_format() == 1:
                        migrate_format_1(self.directory)
                        atomic_files.write_json(self.directory / "format.json", {"format": FORMAT})
            self.format = FORMAT
        except OSError as error:
            raise self._build_access_error(error) from None

    def get_job_directory(self, key: str) -> Path:
        return self.directory / "jobs" / key

    def get_run_directory(self, run_id: str) -> Path:
        return self.directory / "runs" / run_id

    def get_layer_directory(self, layer: str) -> Path:
        return self.directory / "layers" / layer

    def get_cache_directory(self, source: list[str]) -> Path:
        return self.directory / "cache" / hash_key(source)

    @property
    def text_directory(self) -> Path:
        return self.directory / "text"

    def get_scratch_directory(self, key: str) -> Path:
        return self.directory / "scratch" / key

    @contextmanager
    def open_scratch(self, key: str, batch_rows: int = BATCH_ROWS) -> Iterator[SpillStore]:
        """Yield a spill store for large tables. The caller must hold the lock named `key`."""
        directory = self.get_scratch_directory(key)
        shutil.rmtree(directory, ignore_errors=True)
        # Use a unique name, because an earlier run's tables delete their files when they are
        # garbage collected.
        scratch = SpillStore(
            atomic_files.ensure_directory(directory / os.urandom(4).hex()), batch_rows
        )
        try:
            yield scratch
        finally:
            scratch.close()
            shutil.rmtree(directory, ignore_errors=True)

    def load_job(self, key: str) -> JobState | None:
        state = atomic_files.read_json(self.get_job_directory(key) / "job.json")
        return state and JobState(**state)

    def list_jobs(self) -> list[JobState]:
        states = (
            self.load_job(directory.name) for directory in sorted(self.directory.glob("jobs/*"))
        )
        return [state for state in states if state]

    def save_job(self, state: JobState) -> None:
        atomic_files.write_json(self.get_job_directory(state.key) / "job.json", asdict(state))

    @contextmanager
    def hold_lock(
        self, name: str, timeout_message: str, timeout_seconds: float = 0
    ) -> Iterator[None]:
        """Hold lock `name`; raise `Refused` with `timeout_message` after `timeout_seconds`.

        The operating system releases the lock if the process is killed.
        """
        try:
            lock = self._create_lock(name)
            lock.acquire(timeout=timeout_seconds)
        except filelock.Timeout:
            raise Refused(timeout_message) from None
        except OSError as error:
            raise self._build_access_error(error) from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self, name: str) -> bool:
        try:
            with self._create_lock(name).acquire(timeout=0.05):
                return False
        except filelock.Timeout:
            return True

    def delete_lock_file(self, name: str) -> None:
        """Delete the file of lock `name`, which must never be acquired again."""
        with suppress(OSError):
            (self.directory / "locks" / name).unlink()

    def _create_lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(
            atomic_files.ensure_directory(self.directory / "locks") / name, mode=0o600
        )
