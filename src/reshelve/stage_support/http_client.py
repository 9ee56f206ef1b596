"""An HTTP client for stages, with connection pooling, rate limiting and safe retries."""

import logging
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx

from reshelve.errors import DocumentError, ErrorCode

logger = logging.getLogger(__name__)

#: A response with a longer Retry-After is not retried.
_MAX_RETRY_AFTER_SECONDS = 600
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_RESPONSE_BYTES = 16_000_000
_MAX_REDIRECTS = 10
#: These statuses mean that the server did not process the request.
_NOT_PROCESSED_STATUSES = (408, 429, 503)
_TRANSIENT_STATUSES = (500, 502, 504)
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class HttpResponse(NamedTuple):
    status: int
    text: str
    #: The Retry-After header, in seconds.
    retry_after_seconds: float = 0

    def format_status(self) -> str:
        """Return the status and any excessive Retry-After, without text from the server."""
        if self.retry_after_seconds <= _MAX_RETRY_AFTER_SECONDS:
            return str(self.status)
        return (
            f"{self.status} with a Retry-After of {self.retry_after_seconds:,.0f} s, "
            f"over the limit of {_MAX_RETRY_AFTER_SECONDS} s; run the job again later"
        )


class HttpRequestError(DocumentError):
    """A request got no usable response. The message contains no request data."""

    code = ErrorCode.CALL_FAILED


class HttpClient:
    """A thread-safe HTTP client."""

    def __init__(
        self,
        max_connections: int,
        timeout_seconds: float,
        requests_per_second: float | None,
        max_retries: int,
    ):
        self._client = httpx.Client(
            timeout=timeout_seconds,
            limits=httpx.Limits(
                max_connections=max_connections, max_keepalive_connections=max_connections
            ),
            # Unlike httpx's bundle, the system trust store includes corporate certificate
            # authorities.
            verify=ssl.create_default_context(),
        )
        self._timeout_seconds, self._max_retries = timeout_seconds, max_retries
        self._interval_seconds = 1 / requests_per_second if requests_per_second else 0.0
        self._rate_lock, self._closed = threading.Lock(), threading.Event()
        self._next_request_time = 0.0

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def send(
        self,
        method: str,
        url: str,
        *,
        idempotent: bool,
        headers: Mapping[str, str],
        basic_auth: tuple[str, str] | None = None,
        **request_options: Any,
    ) -> HttpResponse:
        """Send a request and follow redirects.

        Unless it is `idempotent`, a request that the server may have processed is not retried.
        """
        # httpx accepts only ASCII in str headers, and an API key read from a file may end in a
        # newline.
        encoded_headers = [
            (name.encode(), value.strip().encode()) for name, value in headers.items()
        ]
        try:
            request = self._client.build_request(
                method, url, headers=encoded_headers, **request_options
            )
        except httpx.InvalidURL as error:
            raise HttpRequestError(self._format_error(error)) from None
        if basic_auth:
            request = next(httpx.BasicAuth(*basic_auth).auth_flow(request))
        for _ in range(_MAX_REDIRECTS):
            response, text = self._send_with_retry(request, idempotent or request.method == "GET")
            if (redirect := response.next_request) is None:
                return HttpResponse(response.status_code, text, _parse_retry_after(response))
            is_cross_origin = _get_origin(redirect.url) != _get_origin(request.url)
            # A POST that is redirected to a GET was processed only if the status is 303 See Other.
            if request.method != "GET" and response.status_code != 303:
                if is_cross_origin or redirect.method != request.method:
                    return HttpResponse(response.status_code, "")
            elif is_cross_origin:
                # Drop all headers, since any of them may contain a credential.
                redirect = self._client.build_request("GET", redirect.url)
            request = redirect
        raise HttpRequestError(f"the server redirected {_MAX_REDIRECTS} times; check the URL")

    def _send_with_retry(
        self, request: httpx.Request, idempotent: bool
    ) -> tuple[httpx.Response, str]:
        for attempt in range(self._max_retries + 1):
            is_last, backoff_seconds = (
                attempt == self._max_retries,
                _INITIAL_BACKOFF_SECONDS * 2**attempt,
            )
            self._wait_for_rate_limit()
            try:
                response, text = self._send_once(request)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                if is_last or not (idempotent or isinstance(error, _CONNECT_ERRORS)):
                    raise HttpRequestError(self._format_error(error)) from None
                logger.warning("retrying an HTTP call after %s", type(error).__name__)
            else:
                status, retry_after = response.status_code, _parse_retry_after(response)
                is_retryable = status in _NOT_PROCESSED_STATUSES or (
                    idempotent and status in _TRANSIENT_STATUSES
                )
                if is_last or not is_retryable or retry_after > _MAX_RETRY_AFTER_SECONDS:
                    return response, text
                logger.warning("retrying an HTTP call after status %d", status)
                if retry_after or status == 429:
                    # The delay applies to the requests of all threads.
                    self._next_request_time = max(
                        self._next_request_time, time.monotonic() + (retry_after or backoff_seconds)
                    )
                    continue
            self._closed.wait(backoff_seconds)
        raise AssertionError

    def _wait_for_rate_limit(self) -> None:
        with self._rate_lock:
            while (
                delay := self._next_request_time - time.monotonic()
            ) > 0 and not self._closed.wait(delay):
                pass
            self._next_request_time = max(
                self._next_request_time, time.monotonic() + self._interval_seconds
            )
        if self._closed.is_set():
            raise HttpRequestError("the run was stopped")

    def _send_once(self, request: httpx.Request) -> tuple[httpx.Response, str]:
        deadline = time.monotonic() + self._timeout_seconds
        with closing(self._client.send(request, stream=True)) as response:
            return response, "" if response.next_request else _read_body(response, deadline)

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, httpx.TimeoutException):
            return f"the server did not respond within {self._timeout_seconds:g} s"
        if isinstance(error, httpx.ConnectError):
            return f"cannot reach the server: {error}"
        return f"the request was interrupted ({type(error).__name__})"


def _get_origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _read_body(response: httpx.Response, deadline: float) -> str:
    """Return the decoded body of `response`, within `_MAX_RESPONSE_BYTES` and `deadline`."""
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > _MAX_RESPONSE_BYTES:
            raise HttpRequestError(f"the response is larger than {_MAX_RESPONSE_BYTES // 10**6} MB")
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("")
    try:
        return data.decode(response.encoding or "utf-8", "replace")
    except LookupError, UnicodeError:
        return data.decode("utf-8", "replace")


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the Retry-After header of `response` in seconds, or 0 if it is absent or invalid."""
    header = response.headers.get("Retry-After", "").strip()
    try:
        if header.replace(".", "", 1).isdecimal():
            return float(header)
        return max((parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds(), 0)
    except TypeError, ValueError:
        return 0
