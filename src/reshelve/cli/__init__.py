"""The command line: a thin layer over the Python API.

Commands import their dependencies lazily, so that `--help` is fast.
"""

import gc
import signal
import sys
from typing import Annotated

import typer

import reshelve
from reshelve.cli import check, doctor, history, job_files, query, report, review, run
from reshelve.cli.exit_status import run_to_exit_status
from reshelve.cli.streams import guard_standard_streams
from reshelve.cli.verbosity import add_verbosity_options

app = typer.Typer(
    help="Bulk document migration that accounts for every file.",
    epilog="Exit status: 0 success; 1 documents failed or problems were found; "
    "2 refused before any work; 3 stopped early.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (
    *(run.scan, run.migrate, run.run, report.report),
    *(check.check, query.verify, query.explain, query.query, query.runs),
    *(review.review, job_files.init, job_files.fields, job_files.reference, doctor.doctor),
):
    app.command()(add_verbosity_options(_command))
app.add_typer(history.app, name="history")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"reshelve {reshelve.__version__}")
        raise typer.Exit


@app.callback()
@add_verbosity_options
def _parse_global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    guard_standard_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A closed terminal interrupts the run like Ctrl-C, unless nohup has the signal ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # The CLI owns the process and creates few reference cycles, so collect garbage less often.
    gc.set_threshold(100_000)
    status = run_to_exit_status(lambda: app(prog_name="reshelve"))
    gc.freeze()  # Skips the full garbage collection at interpreter exit.
    sys.exit(status)
