"""`fusedrnn top`."""

import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.table import Table

from fusedrnn.bench import sensors
from fusedrnn.bench.results.records import Sensors
from fusedrnn.cli.output import plain_console

SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.01, 86_400

_HEADINGS = {
    "temperature_c": "Temp C",
    "fan_percent": "Fan %",
    "fan_rpm": "Fan rpm",
    "clock_mhz": "Clock MHz",
    "memory_clock_mhz": "Memory MHz",
    "power_w": "Power W",
}
_NO_SENSORS = (
    "no sensors were found. The CPU's and AMD GPUs' need Linux's /sys, which virtual machines often leave empty, "
    "and NVIDIA GPUs' need their driver and the extra `nvidia`"
)


def top(
    interval: Annotated[float, typer.Option(help="Seconds between readings.")] = 0.5,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many readings, not at Ctrl-C.")] = None,
) -> None:
    """Show temperatures, fans, clocks and power: live in a terminal, tab-separated in a pipe or file."""
    if not SHORTEST_INTERVAL <= interval <= LONGEST_INTERVAL:
        raise typer.BadParameter(f"must be from {SHORTEST_INTERVAL} to {LONGEST_INTERVAL}", param_hint="--interval")
    try:
        if trouble := sensors.nvidia_trouble():
            typer.echo(f"fusedrnn: {trouble}", err=True)
        if not sensors.read():
            typer.echo(f"fusedrnn: {_NO_SENSORS}", err=True)
            raise typer.Exit(1)
        console = plain_console()
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            _show_live(console, _readings(interval, count))
        else:
            _print_lines(_readings(interval, count))
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # or Python would raise it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _readings(interval: float, count: int | None) -> Iterator[tuple[float, Sensors]]:
    """Yields each reading with the seconds since the first."""
    start = time.monotonic()
    for index in itertools.count() if count is None else range(count):
        if index:  # sleep to the next multiple, so that the time spent on reading does not add up
            time.sleep(interval - (time.monotonic() - start) % interval)
        yield time.monotonic() - start, sensors.read()


def _print_lines(readings: Iterable[tuple[float, Sensors]]) -> None:
    print("seconds", "device", *sensors.KEYS, sep="\t", flush=True)
    for seconds, devices in readings:
        for device, values in devices.items():
            print(f"{seconds:.3f}", device, *(values.get(key, "") for key in sensors.KEYS), sep="\t", flush=True)


def _show_live(console: Console, readings: Iterable[tuple[float, Sensors]]) -> None:
    with Live(console=console, auto_refresh=False) as live:
        for _, devices in readings:
            live.update(_table(devices), refresh=True)


def _table(devices: Sensors) -> Table:
    keys = [key for key in sensors.KEYS if any(key in values for values in devices.values())]
    table = Table("Device", box=None)
    for key in keys:
        table.add_column(_HEADINGS[key], justify="right")
    for device, values in devices.items():
        table.add_row(device, *(f"{values[key]:.0f}" if key in values else "-" for key in keys))
    return table
