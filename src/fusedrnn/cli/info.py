"""`fusedrnn info`."""

import os
from pathlib import Path

from rich.table import Table

import fusedrnn
from fusedrnn.backends import BACKENDS, backend_name
from fusedrnn.backends.onednn.library import library
from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.machine import cpu_name, extensions
from fusedrnn.cli.bench.tour import PEERS
from fusedrnn.cli.output import plain_console
from fusedrnn.jit import cache
from fusedrnn.jit.compiler import LLVM_VERSION
from fusedrnn.jit.targets import host_target
from fusedrnn.runtime import system


def info() -> None:
    """Show the CPU, the kernels' target, threads, the cache and the back ends."""
    target, chosen = host_target(), backend_name(None)
    rows = {
        "fusedrnn": f"{fusedrnn.__version__}, with LLVM {LLVM_VERSION}",
        "CPU": f"{cpu_name()} ({target.cpu}), {system.l2_bytes() >> 10} KiB of L2 cache a core",
        "Extensions": extensions(target),
        "Target": f"{target.name}: {target.registers} registers of {8 * target.vector_bytes} bits",
        "Threads": f"{fusedrnn.get_num_threads()} of {system.usable_cpus()} usable",
        "Cache": _describe_cache(cache.directory()),
        "Back ends": ", ".join(f"{name} (default)" if name == chosen else name for name in BACKENDS),
        "oneDNN": _describe_onednn(),
        "Peers": ", ".join(title for name, title in PEERS.items() if not ENTRIES[name].missing) or "none installed",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*row)
    plain_console().print(table)


def _describe_onednn() -> str:
    try:
        return library().version
    except ImportError as error:
        return str(error)


def _describe_cache(folder: Path) -> str:
    try:
        sizes = cache.entry_sizes()
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError:
        nearest = None
    if not (nearest and nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{folder} (cannot be written, so every process compiles afresh)"
    return f"{folder} ({len(sizes)} kernels, {sum(sizes) >> 10} KiB)"
