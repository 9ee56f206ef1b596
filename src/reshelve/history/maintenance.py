"""History compaction and purging. Ledgers, caches and each job's last run are always kept."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

from reshelve.history import atomic_files, cache, run_records
from reshelve.history.ledger import Ledger
from reshelve.history.store import Store
from reshelve.table.spill import SpillStore

_DIRECTORY_LABELS = {
    "runs": "run records",
    "layers": "documents",
    "jobs": "ledgers",
    "cache": "cache",
    "text": "text",
    "reviews": "reviews",
}


def measure_sizes(store: Store) -> dict[str, int]:
    """Return the size in bytes of each history subdirectory, by label."""
    return {
        label: sum(
            path.stat().st_size
            for path in (store.directory / subdirectory).rglob("*.*")
            if path.is_file()
        )
        for subdirectory, label in _DIRECTORY_LABELS.items()
    }


@contextmanager
def _lock_history(store: Store) -> Iterator[SpillStore]:
    """Hold the maintenance lock and every job's lock, and yield a spill store."""
    job_names = {run.job_key: run.job for run in run_records.list_runs(store)}
    with ExitStack() as stack:
        stack.enter_context(
            store.hold_lock("upkeep", "another compact or purge command is running")
        )
        for key, name in (job_names | {job.key: job.name for job in store.list_jobs()}).items():
            stack.enter_context(
                store.hold_lock(key, f'the job "{name}" is running; wait for it to end')
            )
            shutil.rmtree(store.get_scratch_directory(key), ignore_errors=True)
        yield stack.enter_context(store.open_scratch("upkeep"))


def compact_history(store: Store) -> None:
    """Merge small files and delete superseded data. Query results do not change."""
    if not store.exists:
        return
    with _lock_history(store) as scratch:
        for job in store.list_jobs():
            Ledger(store, job.key).compact(scratch)
        for cache_directory in store.directory.glob("cache/*"):
            cache.compact_cache(cache_directory, scratch)
        cache.compact_cache(store.text_directory / "index", scratch)
        _delete_orphaned_files(store)


def delete_text(store: Store) -> None:
    """Delete all stored text. A job that requires it extracts it again."""
    if store.exists:
        with _lock_history(store):
            # Delete the index first, so that it never refers to a deleted file.
            for directory in (store.text_directory / "index", store.text_directory):
                with suppress(FileNotFoundError):
                    shutil.rmtree(directory)


def purge_runs(store: Store, *, before: datetime | None, keep: int) -> list[str]:
    """Delete runs that started before `before`, except each job's latest `keep`; return their
    IDs.
    """
    if not store.exists:
        return []
    with _lock_history(store):
        head_run_ids = {job.head for job in store.list_jobs()}
        runs_by_job = defaultdict(list)
        for run in run_records.list_runs(store):
            runs_by_job[run.job_key].append(run)
        run_ids_to_delete = [
            run.run_id
            for runs in runs_by_job.values()
            for run in runs[: max(len(runs) - keep, 0)]
            if run.run_id not in head_run_ids
            and run.status != "running"
            and (before is None or datetime.fromisoformat(run.started) < before)
        ]
        for run_id in run_ids_to_delete:
            (store.get_run_directory(run_id) / "run.json").unlink()
            shutil.rmtree(store.get_run_directory(run_id))
        _delete_orphaned_files(store)
    return run_ids_to_delete


def _delete_orphaned_files(store: Store) -> None:
    """Delete layers that no run references, and temporary files left by killed runs."""
    layer_directories = list(store.directory.glob("layers/*"))
    runs = run_records.list_runs(store)
    running_run_ids = tuple(run.run_id for run in runs if run.status == "running")
    referenced_layers = {layer for run in runs for layer in run.layers}
    for directory in layer_directories:
        if directory.name not in referenced_layers and not directory.name.startswith(
            running_run_ids
        ):
            shutil.rmtree(directory)
    if not running_run_ids:
        for path in store.directory.rglob(f"*{atomic_files.TEMPORARY_SUFFIX}"):
            path.unlink()
