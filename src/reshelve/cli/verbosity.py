"""The options that every command takes: --quiet, --verbose and --log-file."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import reshelve

logger = logging.getLogger("reshelve.cli")


@dataclass
class Verbosity:
    quiet: Annotated[
        bool,
        typer.Option("--quiet", "-q", help="Print no progress, and no summary if all is well."),
    ] = False
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log details, to --log-file or standard error.")
    ] = False
    log_file: Annotated[
        Path | None, typer.Option("--log-file", metavar="FILE", help="Append the log to this file.")
    ] = None


#: The options of this process, from before and after the command's name.
verbosity = Verbosity()
_PARAMETERS = inspect.signature(Verbosity).parameters


def add_verbosity_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the fields of `Verbosity` as further options."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        context = arguments.get("context")
        is_root = context is not None and context.parent is None
        for name in _PARAMETERS:
            if (value := arguments.pop(name)) or is_root:
                setattr(verbosity, name, value)
        if context is None or context.invoked_subcommand is None:
            _start_logging(command.__name__.lstrip("_"))
        command(**arguments)

    signature = inspect.signature(command)
    parameters = {**signature.parameters, **_PARAMETERS}
    run_command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return run_command


def _start_logging(command_name: str) -> None:
    from reshelve.logs.handlers import configure_logging

    configure_logging(verbosity.log_file, verbose=verbosity.verbose)
    # The arguments are not logged, since a URL or a query can hold a password or personal data.
    versions = (reshelve.__version__, sys.version.split()[0], sys.platform)
    logger.info('command "%s": reshelve %s, Python %s, %s', command_name, *versions)


def is_progress_shown() -> bool:
    """Return whether to show progress, which the log has too if that goes to standard error."""
    return not verbosity.quiet and not (verbosity.verbose and verbosity.log_file is None)


def print_summary(text: str, *, is_ok: bool = True) -> None:
    """Print `text`, unless --quiet is set and the command's result `is_ok`."""
    if not (verbosity.quiet and is_ok):
        print(text, flush=True)
