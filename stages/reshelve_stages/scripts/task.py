"""A worker's task: one script over a batch of documents."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from reshelve.errors import DocumentError
from reshelve.execution.resource_limits import PARSER_LOCK
from reshelve.storage import text_store
from reshelve_stages.scripts.document_api import (
    ERROR_KEY,
    ERROR_MESSAGES,
    TEXT_REQUEST_KEY,
    Program,
    Reply,
    ScriptError,
)
from reshelve_stages.scripts.watchdog import Watchdog

_MAX_MESSAGE_LENGTH = 300
_BUILT_IN_ERROR = re.compile(r"(Range|Reference|Syntax|Type)Error|attempt to [a-z]+ a nil value")


class Engine(Protocol):
    @staticmethod
    def strip_comments(source: str) -> str:
        """Return `source` without its comments."""

    @classmethod
    def find_static_errors(cls, source: str) -> list[str]:
        """Return the errors in `source` that can be detected without running it."""

    def __init__(self, program: Program) -> None: ...

    def run(self, document: str, texts: Mapping[str, str]) -> Reply:
        """Run the script on the JSON `document` and return its reply, or raise `ScriptError`."""


@dataclass(frozen=True)
class Batch:
    engine: type[Engine]
    program: Program
    #: One line of JSON for each document.
    documents: bytes
    #: By a field's key, each document's text, or else its file and size.
    texts: Mapping[str, Sequence[str | tuple[str, int]]]
    #: The path of the watchdog's crash report.
    report_path: str


def run_batch(batch: Batch) -> tuple[list[int], Reply, Reply]:
    """Run the script on `batch`; return parallel lists of document index, key and value."""
    indexes: list[int] = []
    replies: Reply = []
    with PARSER_LOCK, closing(Watchdog(batch.report_path, batch.program.seconds)) as watchdog:
        runner = _Runner(batch, watchdog)
        for index, document in enumerate(batch.documents.decode().split("\n")[:-1]):
            reply = runner.run_document(index, document)
            indexes += [index] * (len(reply) // 2)
            replies += reply
    return indexes, replies[::2], replies[1::2]


class _Runner:
    def __init__(self, batch: Batch, watchdog: Watchdog) -> None:
        self._batch, self._watchdog = batch, watchdog
        self._engine = batch.engine(batch.program)

    def run_document(self, index: int, document: str) -> Reply:
        """Return the reply for `document`, rerunning the script with each text that it requests."""
        texts: dict[str, str] = {}
        is_restarted = False
        while True:
            self._watchdog.start_document(index)
            try:
                reply = self._engine.run(document, texts)
                if not reply or reply[0] != TEXT_REQUEST_KEY:
                    return reply
                text = self._batch.texts[key := str(reply[1])][index]
                texts[key] = text if isinstance(text, str) else self._load_text(*text)
            except DocumentError as error:
                return [ERROR_KEY, str(error)]
            except ScriptError as script_error:
                if script_error.cause != "memory" or is_restarted:
                    return [
                        ERROR_KEY,
                        format_failure_reason(
                            script_error, self._batch.program, withhold_message=bool(texts)
                        ),
                    ]
                # Retry in a new engine, so that memory retained by earlier documents is not
                # counted.
                self._engine, is_restarted = self._batch.engine(self._batch.program), True

    def _load_text(self, file: str, size: int) -> str:
        if size > self._batch.program.max_memory_bytes:
            raise ScriptError("memory")
        return text_store.load_text(file, size)


def format_failure_reason(
    script_error: ScriptError, program: Program, *, withhold_message: bool = False
) -> str:
    """Return the failure reason for `script_error`.

    Set `withhold_message` if the message may contain extracted text; only known phrases are kept.
    """
    if script_error.cause != "error":
        location = f", near line {script_error.line}" if script_error.line else ""
        if script_error.cause == "time":
            return f"the script timed out after {program.seconds:g} s{location}; increase timeout"
        megabytes = program.max_memory_bytes / 1e6
        return (
            f"the script exceeded the memory limit of {megabytes:g} MB{location}; increase memory"
        )
    message = " ".join(script_error.message[:_MAX_MESSAGE_LENGTH].split())
    if withhold_message:
        api_messages = [
            f"a field {api_message}"
            for api_message in ERROR_MESSAGES.values()
            if api_message in script_error.message
        ]
        error_type = _BUILT_IN_ERROR.match(message)
        withheld_notice = "the message is withheld because the script read the document text"
        message = (
            api_messages[0]
            if api_messages
            else f"{error_type[0]}; {withheld_notice}"
            if error_type
            else withheld_notice
        )
    location = f" at line {script_error.line}" if script_error.line else ""
    return f"the script failed{location}: {message}"
