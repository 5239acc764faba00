"""`fusedrnn run`. It becomes `python` itself, so that a program sees no difference. startup/ does the rest."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from fusedrnn.cli.errors import plain_errors

SETTINGS = {"allow_interspersed_args": False}  # everything after the program's name is the program's own


def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script, or with -m a module's name.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="At the end, print what ran each recurrent call.")] = False,
) -> None:
    """Run a PyTorch program, unchanged, with its recurrent layers on fused kernels."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "FUSEDRNN_RUN": sys.prefix}
    environment |= {"FUSEDRNN_RUN_EXPLAIN": "1"} if explain else {}
    command = [sys.executable, *["-m"] * module, program, *(arguments or [])]
    with plain_errors("torch", ValueError):
        if importlib.util.find_spec("torch") is None:
            raise ModuleNotFoundError(name="torch")
        if os.name == "posix":
            os.execve(sys.executable, command, environment)
        # Windows' exec returns to the shell at once. An interrupt reaches both processes, and is the program's.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call(command, env=environment)
    raise typer.Exit(status)
