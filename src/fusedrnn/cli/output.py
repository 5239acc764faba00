"""How the commands print."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console(**options: Any) -> Console:
    """Returns a console that prints text as it is, so that a name from a file is never taken for markup."""
    return Console(markup=False, emoji=False, highlight=False, **options)


def consoles() -> tuple[Console, Console]:
    """Returns a console for results, and one for messages."""
    return plain_console(), plain_console(stderr=True)


def compact_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, padding=(0, 1), pad_edge=False, collapse_padding=True, show_edge=False)
