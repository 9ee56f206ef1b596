"""Large objects, which are written and copied in parts."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from xml.sax.saxutils import escape

from reshelve.storage.remote.client import ConnectionLostError, pipeline_requests
from reshelve.storage.remote.s3.wire import Wire

#: A part's headers and its bytes.
Part = tuple[Mapping[str, str], bytes]

_FIRST_PARTS = 8 << 20
_PARTS_AHEAD = 4
_PAUSES = (0.1, 1.0)


def part_sizes() -> Iterator[int]:
    """The size of the whole is not known, and it may have only 10,000 parts."""
    return (_FIRST_PARTS << number // 1000 for number in count())


def upload(wire: Wire, key: bytes, headers: Mapping[str, str], parts: Iterable[Part]) -> None:
    """The object appears only once `parts` has ended well."""
    started = wire.answer(wire.send("POST", key, {"uploads": ""}, headers))
    this = {"uploadId": started.findtext("UploadId") or ""}

    def put(number: int, part: Part) -> str:
        def once() -> str | None:
            response = wire.send("PUT", key, {"partNumber": str(number), **this}, *part)
            if part[1]:
                return wire.checked(response).headers.get("etag")
            return wire.answer(response).findtext("ETag")

        tag = escape(_again(once) or "")
        return f"<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>"

    try:
        with ThreadPoolExecutor(_PARTS_AHEAD) as threads:
            sent = pipeline_requests(
                lambda job: threads.submit(put, *job), enumerate(parts, 1), _PARTS_AHEAD
            )
            listed = "".join(future.result() for future in sent)
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        wire.answer(wire.send("POST", key, this, body=body))
    except BaseException:
        with suppress(ConnectionLostError):
            wire.send("DELETE", key, this)
        raise


def _again(request: Callable[[], str | None]) -> str | None:
    """One lost part should not cost all those before it."""
    for pause in _PAUSES:
        with suppress(ConnectionLostError):
            return request()
        time.sleep(pause)
    return request()
