"""Shared code of the stages that call a server for each document."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import polars as pl
from pydantic import Field, model_validator

from reshelve.errors import ErrorCode, Failure, Stopped
from reshelve.options.credentials import Url
from reshelve.runtime.context import ERROR
from reshelve.runtime.protocols import ResultCache
from reshelve.schema import (
    PENDING_CALL_STAGE,
    STAT_COLUMNS,
    build_failure_series,
)
from reshelve.stage import ROW, Context, WholeSetStage
from reshelve.stage_support.http_client import HttpClient, HttpRequestError
from reshelve.table import Table, text_columns

#: The column for the reason that a call failed.
CALL_ERROR = "_call_error"
#: After this many consecutive calls without a reply, the remaining calls are not attempted.
_MAX_CONSECUTIVE_NO_REPLIES = 100
_SAVE_INTERVAL_SECONDS = 1.0


class CallFailure(NamedTuple):
    """The `reason` that a call failed, with any result `values` that it still produced."""

    reason: str
    values: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class CallSpec:
    """How a stage builds, sends and caches its requests."""

    label: str
    #: Stores successful results, by `cache_key` and request hash.
    cache: ResultCache | None
    cache_key: str
    result_schema: Mapping[str, pl.DataType]
    #: Returns each document's request as plain data, or a `Failure`, for a batch of documents.
    build_requests: Callable[[pl.DataFrame], list[Any | Failure]]
    send_request: Callable[[HttpClient, Any], tuple[Any, ...] | CallFailure]
    timeout_seconds: float
    #: Whether the run stops after `_MAX_CONSECUTIVE_NO_REPLIES`.
    stop_if_unresponsive: bool = True
    #: Returns the string that identifies a request, for deduplication and caching.
    get_request_key: Callable[[Any], str] = json.dumps


class RemoteCallStage(WholeSetStage):
    #: The URL. `${NAME}` in it is read from the environment.
    url: Url
    #: The maximum number of concurrent calls.
    concurrency: Annotated[int, Field(ge=1, le=256)] = 8
    #: The maximum number of calls per second. By default, there is no limit.
    rate_limit: Annotated[float, Field(gt=0)] | None = None
    #: The maximum number of retries of a call, where retrying is safe.
    retries: Annotated[int, Field(ge=0, le=10)] = 3

    @model_validator(mode="after")
    def _validate_url(self) -> RemoteCallStage:
        if not re.fullmatch(r"(?i)https?://[^\s/]+(/.*)?", self.url.reveal()):
            raise ValueError("url: must start with http:// or https://, followed by a host")
        return self

    def _execute_calls(self, documents: Table, call_spec: CallSpec, context: Context) -> Table:
        """Return `ROW`, the `call_spec.result_schema` columns, `CALL_ERROR` and `ERROR`.

        Identical requests are sent once. A dry run sends none, and adds `PENDING_CALL_STAGE`.
        """

        def hash_requests(frame: pl.DataFrame) -> pl.DataFrame:
            requests = call_spec.build_requests(frame)
            keys = [
                None
                if isinstance(request, Failure)
                else _hash_request(call_spec.get_request_key(request))
                for request in requests
            ]
            failures = [request if isinstance(request, Failure) else None for request in requests]
            return pl.DataFrame(
                [pl.Series("_request", keys, pl.String), build_failure_series(ERROR, failures)]
            )

        hashed_documents = documents.update(hash_requests, documents.schema)
        result_schema = pl.Schema(
            {"_request": pl.String(), **call_spec.result_schema, CALL_ERROR: pl.String()}
        )
        results = Table.of([result_schema.to_frame()], context.scratch)
        if (
            hashed_documents.height
            and call_spec.cache
            and (cached_results := call_spec.cache.load(call_spec.cache_key))
        ):
            results = results.append(
                cached_results.select(
                    {"_request": "id", **{name: name for name in call_spec.result_schema}}
                )
            )
        pending_documents = hashed_documents.filter(pl.col("_request").is_not_null()).anti_join(
            results, ["_request"]
        )
        output = hashed_documents.select([ROW, "_request", ERROR])
        if context.dry_run:
            output = output.with_membership_flag(PENDING_CALL_STAGE, pending_documents, [ROW])
            if pending_documents.height:
                context.warn(
                    f"documents that depend on a call by {call_spec.label}, which a dry run "
                    f"does not make: {pending_documents.height:,}; see their reason"
                )
        elif pending_documents.height:
            distinct_requests = pending_documents.across(
                ["_request"], lambda partition: partition.sort(ROW).unique("_request", keep="first")
            )
            result_frames = self._iter_result_frames(
                distinct_requests, call_spec, result_schema, context
            )
            results = results.append(Table.of(result_frames, context.scratch))
        return output.join(results, ["_request"]).drop("_request")

    def _iter_result_frames(
        self, pending: Table, call_spec: CallSpec, result_schema: pl.Schema, context: Context
    ) -> Iterator[pl.DataFrame]:
        """Send the `pending` requests and yield their results, caching the successes
        periodically.
        """
        rows: list[tuple[Any, ...]] = []

        def flush_rows() -> pl.DataFrame:
            frame = pl.DataFrame(rows, result_schema, orient="row")
            rows.clear()
            if call_spec.cache:
                successes = (
                    frame.filter(pl.col(CALL_ERROR).is_null())
                    .drop(CALL_ERROR)
                    .rename({"_request": "id"})
                )
                call_spec.cache.add(
                    call_spec.cache_key,
                    successes.with_columns(**dict.fromkeys(STAT_COLUMNS, pl.lit(0))),
                )
            return frame

        saved_at = time.monotonic()
        try:
            with context.progress.track_step(call_spec.label, pending.height) as step:
                for _ in self._send_requests(pending, call_spec, rows):
                    step.advance(1)
                    if time.monotonic() - saved_at > _SAVE_INTERVAL_SECONDS:
                        yield flush_rows()
                        saved_at = time.monotonic()
        finally:
            last_frame = flush_rows()
        yield last_frame

    def _send_requests(
        self, pending: Table, call_spec: CallSpec, rows: list[tuple[Any, ...]]
    ) -> Iterator[None]:
        """Append a result to `rows` and yield as each call completes.

        Completed calls are appended even when the run is interrupted.
        """
        client = HttpClient(
            self.concurrency, call_spec.timeout_seconds, self.rate_limit, self.retries
        )
        null_values, no_reply_count = (None,) * len(call_spec.result_schema), 0

        def send_request(digest: str, request: Any) -> tuple[Any, ...]:
            nonlocal no_reply_count
            try:
                result, no_reply_count = call_spec.send_request(client, request), 0
            except HttpRequestError as error:
                result, no_reply_count = (
                    CallFailure(self.url.mask_in(str(error))),
                    no_reply_count + 1,
                )
            if isinstance(result, CallFailure):
                return digest, *(result.values or null_values), result.reason
            return digest, *result, None

        requests = (
            pair
            for frame in pending.iter_frames()
            for batch in text_columns.slice_by_text_size(frame.sort(ROW))
            for pair in zip(batch["_request"], call_spec.build_requests(batch), strict=True)
        )
        in_flight: set[Future[tuple[Any, ...]]] = set()
        try:
            with ThreadPoolExecutor(self.concurrency) as executor, closing(client):
                while True:
                    while len(in_flight) < 2 * self.concurrency and (pair := next(requests, None)):
                        in_flight.add(executor.submit(send_request, *pair))
                    if not in_flight:
                        return
                    for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                        in_flight.remove(future)
                        rows.append(future.result())
                        yield
                    if (
                        call_spec.stop_if_unresponsive
                        and no_reply_count >= _MAX_CONSECUTIVE_NO_REPLIES
                    ):
                        raise Stopped(
                            f"{call_spec.label}: {no_reply_count} consecutive calls had no reply "
                            f"({rows[-1][-1]}); run the job again when the server is available",
                            ErrorCode.SERVER_UNAVAILABLE,
                        )
        finally:
            rows += (
                future.result() for future in in_flight if future.done() and not future.exception()
            )


def _hash_request(request: str) -> str:
    return hashlib.sha256(request.encode()).hexdigest()
