"""Exception types, and the stable codes that identify errors independently of their messages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any


class ErrorCode(StrEnum):
    """Stored as `reason_code`, so a value never changes. docs/errors.md defines each one."""

    UNSPECIFIED = auto()

    # Job validation.
    INVALID_INPUT = auto()
    UNKNOWN_FIELD = auto()
    DIRECTORY_NOT_FOUND = auto()

    # Crawl.
    LIST_FAILED = auto()
    STAT_FAILED = auto()
    LINK = auto()
    SPECIAL_FILE = auto()
    HISTORY_DIRECTORY = auto()
    BATCH_DIRECTORY = auto()
    DIRECTORIES_DISABLED = auto()
    INVALID_ROW = auto()
    INVALID_SIDECAR = auto()
    UNKNOWN_XML_ENTITY = auto()

    # Reading content.
    READ_FAILED = auto()
    SOURCE_CHANGED = auto()
    SUBFILE_UNREADABLE = auto()
    TEXT_UNREADABLE = auto()
    STORED_TEXT_LOST = auto()
    TIMEOUT = auto()
    MEMORY_LIMIT = auto()
    SIZE_LIMIT = auto()
    WORKER_CRASHED = auto()

    # Stage errors.
    INVALID_VALUE = auto()
    SCRIPT_ERROR = auto()
    QUERY_FAILED = auto()
    CALL_FAILED = auto()
    CALL_NOT_MADE = auto()
    STAGE_ERROR = auto()

    # Rule findings.
    DUPLICATE = auto()
    TRIVIAL = auto()
    OBSOLETE = auto()
    FILTERED = auto()
    BAD_CONTENT = auto()
    PII_NOT_CLEAN = auto()
    REVIEW_SKIPPED = auto()
    SCRIPT_REJECTED = auto()
    CONTAINER_UNPACKED = auto()
    SYNC_SKIPPED = auto()
    RULE_MATCHED = auto()
    PROTECTED = auto()
    VERSION_SERIES = auto()

    # Redaction.
    TERM_LIST_MISSING = auto()
    INVALID_TERM_LIST = auto()
    UNREDACTABLE = auto()

    # Planning and writing.
    KEPT_IN_CONTAINER = auto()
    DIRECTORY_MERGED = auto()
    DIRECTORY_UNUSED = auto()
    INVALID_METADATA = auto()
    PATH_TOO_LONG = auto()
    TARGET_CONFLICT = auto()
    PERMISSIONS_TOO_WIDE = auto()
    COPY_FAILED = auto()
    WRITE_FAILED = auto()

    # A run that ends early.
    INTERRUPTED = auto()
    KILLED = auto()
    DISK_FULL = auto()
    IO_ERROR = auto()
    SOURCE_VANISHED = auto()
    SERVER_UNAVAILABLE = auto()
    WORKERS_UNAVAILABLE = auto()
    MAX_ERRORS = auto()
    STOPPED_BY_RULE = auto()
    INTERNAL_ERROR = auto()


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as a value, which can be stored in a table or returned by a worker."""

    code: ErrorCode
    message: str
    #: The location that `message` is about, where a caller acts on it.
    location: str | None = None

    def with_prefix(self, prefix: str) -> Failure:
        return replace(self, message=prefix + self.message)


class Refused(Exception):  # noqa: N818
    """Input was rejected before any work. `errors` has one `Failure` for each cause."""

    def __init__(self, *errors: str | Failure) -> None:
        super().__init__(*errors)
        self.errors = tuple(
            error if isinstance(error, Failure) else Failure(ErrorCode.INVALID_INPUT, str(error))
            for error in errors
        )

    def __str__(self) -> str:
        return "\n".join(error.message for error in self.errors)

    def with_origin(self, origin: str) -> Refused:
        """Return a copy whose messages start with `origin`, such as a file or an option."""
        return Refused(*(error.with_prefix(f"{origin}: ") for error in self.errors))


class Stopped(Exception):  # noqa: N818
    """A run ended early. `run` contains the results recorded before the stop."""

    #: A `reshelve.Run`, or None if the run ended before it recorded anything.
    run: Any = None

    def __init__(self, message: str = "", code: ErrorCode = ErrorCode.UNSPECIFIED) -> None:
        super().__init__(message)
        self.code = code


class DocumentError(Exception):
    """One document fails, with the message as its `reason` and `code` as its `reason_code`."""

    code = ErrorCode.STAGE_ERROR

    def __init__(self, message: str, code: ErrorCode | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


def to_failure(error: BaseException, code: ErrorCode, prefix: str = "") -> Failure:
    """Convert `error`. `code` and `prefix` apply only if it has no code of its own."""
    if isinstance(error, DocumentError | Stopped):
        return Failure(error.code, str(error))
    return Failure(code, prefix + format_error(error))


def format_error(error: BaseException) -> str:
    """Format `error` as a short `reason`, without the path, which the row already has."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    if isinstance(error, DocumentError | Stopped | Refused):
        return str(error)
    return f"{type(error).__name__}: {error}"


def suggest_alternative(name: str, valid_names: Iterable[str]) -> str:
    """Return a message suffix with the closest match for `name` in `valid_names`, or a list."""
    import difflib

    choices = {choice.lower(): choice for choice in sorted(valid_names)}
    if matches := difflib.get_close_matches(name.lower(), choices, n=1):
        return f'did you mean "{choices[matches[0]]}"?'
    names = list(choices.values())
    return "choose from " + ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")


def format_install_hint(extra: str) -> str:
    """Return the part of a message that says how to install the optional dependencies `extra`."""
    return f'in a clone of reshelve, run: pip install ".[{extra}]"'
