"""The `fusedrnn` command."""

import atexit
import io
import os
import sys
from typing import Annotated, NoReturn

import typer

import fusedrnn
from fusedrnn.backends import backend_name
from fusedrnn.cli import bench, lm, run
from fusedrnn.cli.compare import compare
from fusedrnn.cli.export import export
from fusedrnn.cli.info import info
from fusedrnn.cli.report import report
from fusedrnn.cli.top import top
from fusedrnn.runtime import debug
from fusedrnn.runtime.system import started_by_torchrun

_FLUSH_FAILED = 120  # the status with which Python exits in that case

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(info)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(export)
app.command()(top)
app.command()(report)
app.command()(compare)
app.add_typer(bench.app, name="bench")
app.add_typer(lm.app, name="lm")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fusedrnn {fusedrnn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Fused GRU, LSTM and RNN layers for the CPU."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's text may have letters that the output's encoding lacks
        sys.stdout.reconfigure(errors="replace")


def main() -> None:
    try:  # a mistake in an environment variable
        backend_name(None)
        fusedrnn.get_num_threads()
        debug.level()
    except ValueError as error:
        print(f"fusedrnn: {error}", file=sys.stderr)
        sys.exit(2)
    try:
        app(prog_name="fusedrnn")
    except SystemExit as stop:
        if started_by_torchrun() and isinstance(stop.code, int):
            _exit_without_teardown(stop.code)
        raise


def _exit_without_teardown(status: int) -> NoReturn:
    """Gloo's threads outlive `destroy_process_group`, since PyTorch keeps references to the group. One that frees
    its last tensor while the interpreter is torn down aborts the process, and fails a run that had finished.
    """
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or _FLUSH_FAILED
    os._exit(status)
