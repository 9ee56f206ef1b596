"""Opening and closing a run's record, however the run ends."""

import functools
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from reshelve.engine.record import outcomes
from reshelve.engine.state import run_log
from reshelve.engine.state.run_state import (
    RunContext,
)
from reshelve.errors import (
    DocumentError,
    ErrorCode,
    Failure,
    Refused,
    Stopped,
    format_error,
    to_failure,
)
from reshelve.history import run_records
from reshelve.query.masking import mask_pii
from reshelve.query.run import Run
from reshelve.storage.retry import is_out_of_space
from reshelve.table.spill import release_memory_maps


@contextmanager
def open_record(context: RunContext) -> Iterator[None]:
    """Record the block as the run of `context`. Raise `Stopped` if an expected error ends it."""
    settings = context.settings
    run_log.log_start(
        context.record,
        history=context.store.directory,
        workers=context.workers.count,
        cluster=settings.cluster is not None,
        dry_run=settings.dry_run,
        full=settings.full,
        retry_failed=settings.retry_failed,
        prune=settings.prune,
    )
    try:
        run_records.save_record(context.store, context.record)
        yield
        outcomes.close_record(context, "complete")
        if not context.dry_run:
            context.store.save_job(context.state)
    except BaseException as error:
        context.workers.close()
        failure = _classify_error(error)
        run_log.log_early_end(context.record, failure, error)
        _record_early_end(context, failure)
        if not isinstance(error, Stopped | OSError | DocumentError):
            raise
        stopped = Stopped(mask_pii(context.record, [failure.message])[0], failure.code)
        stopped.run = Run(context.store, context.record)
        raise stopped from (None if context.masks else error)
    run_log.log_completion(context.record)


def release_tables_on_exit[**Parameters](
    function: Callable[Parameters, Run],
) -> Callable[Parameters, Run]:
    """Decorate a run so that no table outlives it, and an `OSError` becomes `Stopped`."""

    @functools.wraps(function)
    def run_and_release(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Run:
        try:
            try:
                return function(*arguments, **keywords)
            except OSError as error:
                failure = _classify_error(error)
                raise Stopped(failure.message, failure.code) from error
        except Stopped as stop:
            # A notebook retains the last exception, whose frames hold memory and spill files.
            cause: BaseException | None = stop
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            release_memory_maps()

    return run_and_release


def _classify_error(error: BaseException) -> Failure:
    """Return the code and the message to record for a run that `error` has ended."""
    if isinstance(error, KeyboardInterrupt):
        return Failure(ErrorCode.INTERRUPTED, "interrupted; run the job again to finish it")
    if is_out_of_space(error):
        message = f"{format_error(error)}; free disk space, then run the job again to finish it"
        return Failure(ErrorCode.DISK_FULL, message)
    if isinstance(error, OSError):
        suffix = f": {os.fsdecode(error.filename)}" if error.filename else ""
        return Failure(ErrorCode.IO_ERROR, format_error(error) + suffix)
    is_refusal = isinstance(error, Refused)
    return to_failure(error, ErrorCode.INVALID_INPUT if is_refusal else ErrorCode.INTERNAL_ERROR)


def _record_early_end(context: RunContext, failure: Failure) -> None:
    # The history may be on the full disk. Its last saved record then remains.
    with suppress(OSError):
        if context.documents is not None:
            reported = context.load_reported_outcomes()
            rows = outcomes.finalize_outcomes(context.documents, reported, "pending")
            outcomes.record_rows(context, rows, provisional=False)
    with suppress(OSError):
        is_interrupted = failure.code == ErrorCode.INTERRUPTED
        outcomes.close_record(context, "interrupted" if is_interrupted else "stopped", failure)
