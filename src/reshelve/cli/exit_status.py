"""Turning the way in which a command ends into a message and an exit status."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import typer

from reshelve.cli.arguments import ExitStatus
from reshelve.cli.streams import stdout_guard
from reshelve.cli.verbosity import verbosity
from reshelve.console.formatting import escape_control_characters
from reshelve.errors import Refused, Stopped, format_error
from reshelve.logs.sanitizer import format_exception

logger = logging.getLogger("reshelve.cli")


def run_to_exit_status(command: Callable[[], object]) -> int:
    """Run `command` and report how it ends. Only a command that finished gives status 1."""
    status: int = ExitStatus.OK
    try:
        command()
    except SystemExit as system_exit:
        status = _interpret_system_exit(system_exit)
    except BaseException as error:
        status = _report_error(error)
    with suppress(OSError):
        sys.stdout.flush()
    if (write_error := stdout_guard.error) is not None:
        status = max(status, ExitStatus.STOPPED)
        if not isinstance(write_error, BrokenPipeError):
            _report(f"cannot write to standard output: {format_error(write_error)}")
    logger.info("exit status %d", status)
    return status


def _interpret_system_exit(system_exit: SystemExit) -> int:
    """Typer exits with 130 for Ctrl-C, and with 1 for an `EOFError` or a broken pipe."""
    cause = system_exit.__context__
    # A plug-in's `sys.exit` has no Typer exception behind it, and must not pass for success.
    is_from_typer = hasattr(cause, "exit_code")
    if is_from_typer and system_exit.code in (None, ExitStatus.OK, ExitStatus.REFUSED):
        return int(system_exit.code or ExitStatus.OK)
    if isinstance(cause, typer.Exit | typer.Abort) and cause.__cause__ is not None:
        return _report_error(cause.__cause__)
    if isinstance(cause, typer.Exit):
        return cause.exit_code
    return _report_error(cause or system_exit)


def _report_error(error: BaseException) -> ExitStatus:
    if isinstance(error, Refused):
        # A message can quote an option's value, such as a redaction term.
        logger.error("refused (%s)", ", ".join(failure.code for failure in error.errors))
        print("\n".join(map(escape_control_characters, str(error).split("\n"))), file=sys.stderr)
        return ExitStatus.REFUSED
    if isinstance(error, KeyboardInterrupt):
        logger.error("interrupted")
    elif isinstance(error, Stopped):
        logger.error("stopped (%s)", error.code)
        print(escape_control_characters(f"stopped: {error}"), file=sys.stderr)
    elif error is stdout_guard.error:
        pass  # `run_to_exit_status` reports it.
    elif isinstance(error, OSError):
        logger.error("stopped by an I/O error\n%s", format_exception(error))
        suffix = (
            f": {os.fsdecode(error.filename)}" if isinstance(error.filename, str | bytes) else ""
        )
        print(escape_control_characters(f"stopped: {format_error(error)}{suffix}"), file=sys.stderr)
    elif isinstance(error, MemoryError):
        _report("stopped: out of memory; free some or lower --workers, then run the command again")
    else:
        _report_unexpected_error(error)
    return ExitStatus.STOPPED


def _report_unexpected_error(error: BaseException) -> None:
    details = format_exception(error)
    logger.critical("unexpected error\n%s", details)
    summary = f"stopped: unexpected {type(error).__name__}, which is a bug in reshelve or a plug-in"
    if verbosity.log_file is not None:
        summary += f"; {verbosity.log_file} has the traceback"
    elif not verbosity.verbose:
        summary = f"{details}\n{summary}"
    print("\n".join(map(escape_control_characters, summary.split("\n"))), file=sys.stderr)


def _report(message: str) -> None:
    logger.error("%s", message)
    print(escape_control_characters(message), file=sys.stderr)
