"""Reducing exceptions and library output to the parts that cannot quote a document.

A parser's message can hold any text of the document that it parses, and a client's message can
hold a password. So nothing is searched for and removed: only what is provably code is kept.
"""

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

ELLIPSIS = "…"
_OWN_PACKAGES = ("reshelve", "reshelve_connectors", "reshelve_stages")
_MIN_LITERAL_LENGTH = 4
_MAX_MESSAGE_LENGTH = 2_000
_PLACEHOLDER = re.compile(r"%[-#+ .\d]*[a-z]|\{[^{}]*\}")
_STACK_FRAME = re.compile(
    r"\s+at [\w$./@<>]+\((?:[\w$]+\.java(?::\d+)?|Native Method|Unknown Source)\)"
    r"|\s+\.\.\. \d+ more"
    r'|\s+File "[^"]+\.py", line \d+,? in [\w<>]+',
    re.ASCII,
)
_DIAGNOSTIC_TOKEN = re.compile(
    r"\b(?:(?:com|javax?|jdk|org|sun)(?:\.[a-z][a-z\d]*)+\.[A-Z][\w$]*"
    r"|[A-Z][A-Za-z]+(?:Error|Exception|Warning)"
    r"|DEBUG|INFO|WARN(?:ING)?|ERROR|SEVERE|FATAL|Caused by|Exception in thread|panicked"
    r"|Fatal Python error|Segmentation fault|memory allocation|Log4j2?|SLF4J)\b",
    re.ASCII,
)


def keep_literals(message: str, frames: Iterable[FrameType]) -> str:
    """Return `message` with an ellipsis for all but the string literals of the code in `frames`."""
    literals = {
        fragment.strip()
        for frame in frames
        for constant in frame.f_code.co_consts
        if isinstance(constant, str)
        for fragment in _PLACEHOLDER.split(constant)
    }
    message = message[:_MAX_MESSAGE_LENGTH]
    present = [text for text in literals if len(text) >= _MIN_LITERAL_LENGTH and text in message]
    alternatives = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    return _keep_matches(message, re.compile(rf"(?<!\w)(?:{alternatives or '(?!)'})(?!\w)"))


def _keep_matches(text: str, pattern: re.Pattern[str]) -> str:
    """Return the matches of `pattern` in `text`, with an ellipsis for the text between them."""
    parts, end = [], 0
    for match in pattern.finditer(text):
        parts += [_elide(text[end : match.start()]), match[0]]
        end = match.end()
    return "".join([*parts, _elide(text[end:])]).strip()


def _elide(text: str) -> str:
    return f" {ELLIPSIS} " if text.strip(" :\r\n") else text


def sanitize_output_line(line: str) -> str:
    """Return the stack frame, class names and log level in a `line` that a library printed."""
    return line if _STACK_FRAME.fullmatch(line) else _keep_matches(line, _DIAGNOSTIC_TOKEN)


def format_exception(error: BaseException) -> str:
    """Return the traceback of `error` and of its causes, with sanitized messages."""
    blocks: list[str] = []
    seen_ids: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen_ids:
        seen_ids.add(id(current))
        blocks.append(_format_single_exception(current))
        current = current.__cause__ or current.__context__
    return "\nwhich led to:\n".join(reversed(blocks))


def _format_single_exception(error: BaseException) -> str:
    if type(error).__name__ == "_RemoteTraceback":
        # An executor sends the traceback from a worker as text.
        lines = filter(_STACK_FRAME.fullmatch, str(error).splitlines())
        return "\n".join(["Traceback in a worker (most recent call last):", *lines])
    stack = list(traceback.walk_tb(error.__traceback__))
    locations = (
        f'  File "{frame.f_code.co_filename}", line {line_number}, in {frame.f_code.co_name}'
        for frame, line_number in stack
    )
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        message = f"[Errno {error.errno}] {os.strerror(error.errno)}"
    elif isinstance(error, ImportError | NameError):
        message = str(error)
    else:
        message = keep_literals(str(error), (frame for frame, _ in stack))
    summary = f"{type(error).__name__}: {message}".removesuffix(": ")
    return "\n".join(["Traceback (most recent call last):", *locations, summary])


def get_safe_message(record: logging.LogRecord) -> str:
    """Return the text of `record`, sanitized unless it is reshelve's own.

    The call that made `record` must be on the stack, as it is in a handler.
    """
    if record.name.partition(".")[0] in _OWN_PACKAGES:
        return record.getMessage()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    message = f"{keep_literals(str(record.msg), frames)} ({record.filename}:{record.lineno})"
    error = record.exc_info[1] if record.exc_info else None
    return f"{message}\n{format_exception(error)}" if error else message


def log_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object
) -> None:
    """Replaces `warnings.showwarning`, to send a warning to the log instead of standard error."""
    name = f"py.warnings.{category.__name__}"
    record = logging.LogRecord(name, logging.WARNING, filename, lineno, str(message), None, None)
    logging.getLogger(name).handle(record)
