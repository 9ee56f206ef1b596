"""The locks, clock, spill store, caches and workers that the runs of one job share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import reshelve
from reshelve.console.progress import Progress
from reshelve.engine.state.run_state import JobSpec, RunContext, Settings
from reshelve.execution.pool import WorkerPool
from reshelve.history import run_records
from reshelve.history.cache import Cache, TextCache
from reshelve.history.ledger import Ledger
from reshelve.history.run_records import RunRecord
from reshelve.history.store import JobState, Store, hash_key
from reshelve.storage.spelling import location_of


@contextmanager
def open_runs(
    specs: Sequence[JobSpec], store: Store, settings: Settings
) -> Iterator[list[RunContext]]:
    """Yield a context for each of `specs`, which are one job with each of its outputs."""
    now = datetime.now(UTC)
    records = [_create_record(spec, index, now, settings) for index, spec in enumerate(specs)]
    first, main = records[0], records[-1]
    main.beside = [record.run_id for record in records[:-1]]
    store.create()
    with ExitStack() as stack:
        for record in records:
            _acquire_locks(record, store, stack)
        scratch = stack.enter_context(store.open_scratch(main.job_key, settings.sizes.batch_rows))
        assert scratch.directory is not None
        spill_directory = os.fspath(scratch.directory)
        workers = WorkerPool(settings.workers)
        if settings.cluster is not None:
            from reshelve.execution.dask_pool import DaskPool

            workers = DaskPool(settings.cluster, spill_directory, main.source)
        stack.callback(workers.shutdown)
        cache_directory = store.get_cache_directory(main.source)
        cache = Cache(cache_directory, first.run_id, scratch, ignore_existing=settings.full)
        content_cache = TextCache(
            store.text_directory / "index", first.run_id, scratch, ignore_existing=settings.full
        )

        def create_context(spec: JobSpec, record: RunRecord) -> RunContext:
            key = record.job_key
            state = store.load_job(key) or JobState(key, spec.name, record.source, record.output)
            previous_run = run_records.load_record(store, state.head) if state.head else None
            return RunContext(
                storage=spec.source.storage(),
                now=now,
                last_run=datetime.fromisoformat(previous_run.started) if previous_run else None,
                job_name=spec.name,
                run_label=record.run_id,
                chain=settings.chain,
                dry_run=settings.dry_run,
                sizes=settings.sizes,
                scratch=scratch,
                workers=workers,
                progress=Progress(settings.progress),
                cache=cache,
                content_cache=content_cache,
                text_directory=os.fspath(store.text_directory),
                spill_directory=spill_directory,
                excluded_directory=location_of(store.directory),
                output_locations=[other.output for other in records if other.output],
                mappings=spec.mappings,
                warnings=record.warnings,
                masks=record.masks,
                job=spec,
                settings=settings,
                store=store,
                state=state,
                record=record,
                ledger=Ledger(store, key),
                previous_run=previous_run,
            )

        yield list(map(create_context, specs, records, strict=True))


def _create_record(spec: JobSpec, index: int, now: datetime, settings: Settings) -> RunRecord:
    source = list(spec.source.locations())
    output = None if spec.output is None else spec.output.location()
    # Ids sort in the order in which the outputs are written.
    run_id = f"{now + timedelta(microseconds=index):%Y%m%d-%H%M%S-%f}-{os.urandom(2).hex()}"
    key, version = hash_key(spec.name, source, output), reshelve.__version__
    return RunRecord(
        run_id, spec.name, key, source, output, settings.dry_run, version, now.isoformat()
    )


def _acquire_locks(record: RunRecord, store: Store, stack: ExitStack) -> None:
    """Lock the job, the output and the run of `record` until `stack` closes."""
    message = f'the job "{record.job}" is already running; wait for it to end'
    stack.enter_context(store.hold_lock(record.job_key, message))
    if record.output and not record.dry_run:
        message = f"another job is writing to {record.output}; wait for it to end"
        stack.enter_context(store.hold_lock(hash_key(record.output), message))
    stack.callback(store.delete_lock_file, record.run_id)
    stack.enter_context(store.hold_lock(record.run_id, "", timeout_seconds=5))
