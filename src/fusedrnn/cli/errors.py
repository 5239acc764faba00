"""Turns a user's mistake into a one-line message, with no traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import typer

_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """Replaces control characters other than newline and tab, and surrogates, which cannot be encoded."""
    return _UNSAFE.sub("?", text)


@contextmanager
def plain_errors(extra: str, mistake: type[Exception], to_save_memory: str = "") -> Iterator[None]:
    """Prints `mistake` and system errors plainly, and exits with 1. `extra` installs what the command needs."""
    try:
        yield
    except mistake as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}, which the extra `{extra}` installs: pip install '.[{extra}]'"
    except ImportError as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):  # as PyTorch's allocators say it
            raise
        message = f"there is not enough memory{to_save_memory and f': lower {to_save_memory}'}"
    else:
        return
    typer.echo(f"fusedrnn: {harmless(message)}", err=True)
    raise typer.Exit(1)
