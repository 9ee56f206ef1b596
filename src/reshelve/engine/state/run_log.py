"""The log records that describe a run. None has a document's path, which can be personal data."""

import logging
import sys
from collections.abc import Mapping

import polars as pl

from reshelve.console.progress import format_size
from reshelve.errors import ErrorCode, Failure
from reshelve.history.run_records import RunRecord
from reshelve.logs.sanitizer import format_exception
from reshelve.table import Table

logger = logging.getLogger("reshelve.run")

#: Messages with these codes name only the job's own options and locations.
_CODES_WITH_SAFE_MESSAGES = {
    ErrorCode.CALL_FAILED,
    ErrorCode.DISK_FULL,
    ErrorCode.INTERRUPTED,
    ErrorCode.LIST_FAILED,
    ErrorCode.MAX_ERRORS,
    ErrorCode.SERVER_UNAVAILABLE,
    ErrorCode.SOURCE_VANISHED,
    ErrorCode.WORKER_CRASHED,
    ErrorCode.WORKERS_UNAVAILABLE,
}


def log_start(record: RunRecord, **settings: object) -> None:
    logger.info(
        'run %s of job "%s" started: source=%s output=%s %s',
        record.run_id,
        record.job,
        ",".join(record.source),
        record.output,
        _format_pairs(settings),
    )


def log_step_start(step: str) -> None:
    logger.info('step "%s" started', step)


def log_step_end(step: str, seconds: float) -> None:
    logger.info('step "%s" finished in %.1f s%s', step, seconds, _format_peak_memory())


def log_outcomes(documents: Table) -> None:
    """Log how many of `documents` were skipped or failed, for each stage and reason code."""
    if not logger.isEnabledFor(logging.INFO):
        return
    keys = ["outcome", "stage", "reason_code"]
    decided = documents.filter(pl.col("stage").is_not_null(), keys)
    counts = pl.concat(frame.group_by(keys).len() for frame in decided.iter_frames())
    for outcome, stage, code, count in counts.group_by(keys).sum().sort(keys).iter_rows():
        level = logging.WARNING if outcome == "failed" else logging.INFO
        logger.log(level, '%d %s in stage "%s": %s', count, outcome, stage, code)


def log_completion(record: RunRecord) -> None:
    if record.warnings:
        logger.warning("warnings: %d; the run's summary has their values", len(record.warnings))
    for outcome, counts in record.outcomes.items():
        logger.info("%s: %s", outcome, _format_pairs(counts))
    logger.info("run %s is complete", record.run_id)


def log_early_end(record: RunRecord, failure: Failure, error: BaseException) -> None:
    """Log why a run ended early. Its masks may be incomplete, so they are not relied on."""
    if failure.code in _CODES_WITH_SAFE_MESSAGES:
        detail = f": {failure.message}"
    else:
        detail = f"; `reshelve runs --json` has the message\n{format_exception(error)}"
    logger.error("run %s ended early (%s)%s", record.run_id, failure.code, detail)


def _format_pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _format_peak_memory() -> str:
    if sys.platform == "win32":
        return ""
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return f"; peak memory {format_size(peak_bytes)}"
