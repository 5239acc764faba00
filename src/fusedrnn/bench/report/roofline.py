"""Assigns each row to the roofline of its device."""

from collections.abc import Iterable
from typing import NamedTuple

from fusedrnn.bench.results.records import Device, Results, Row, Run
from fusedrnn.bench.results.words import counted, grouped


class Roofline(NamedTuple):
    title: str
    roof: Device
    rows: list[Row]

    @property
    def unit(self) -> str:
        return self.rows[0].rate_unit


def rooflines(files: Iterable[Results]) -> list[Roofline]:
    """Returns one for each device, precision and number of threads. Of several measured roofs, the highest counts.

    Devices are known by their names, so files from several machines must first go through `qualified`.
    """
    placed = [
        (row, _device(row, runs, rows[0].precision), runs[-1].threads if runs else row.threads)
        for runs, rows in files
        for row in rows
        if row.samples and row.flop and row.bytes
    ]
    found = []
    for title, members in grouped(placed, lambda place: _title(*place)).items():
        highest = max((device for _, device, _ in members), key=lambda device: device.peak_gflops or 0)
        bandwidth = max(device.gigabytes_per_second or 0 for _, device, _ in members) or None
        roof = Device(highest.name, highest.peak_gflops, highest.peak_rule, bandwidth)
        found.append(Roofline(title, roof, [row for row, *_ in members]))
    return found


def _device(row: Row, runs: list[Run], first_precision: str) -> Device:
    """Finds a row's roof by its own peak, since a file may have several runs, each with its first precision's."""
    devices = [run.devices[row.device] for run in reversed(runs) if row.device in run.devices] or [Device(row.device)]
    if len(runs) == 1 and row.peak_gflops is None and row.precision == first_precision:
        return devices[0]
    other = Device(devices[0].name, row.peak_gflops, row.peak_rule, devices[0].gigabytes_per_second)
    return next((device for device in devices if device.peak_gflops == row.peak_gflops), other)


def _title(row: Row, device: Device, threads: int) -> str:
    """The roof was measured on the run's threads, even if the row chose fewer."""
    return f"{device.name}, {row.precision}" + f", {counted(threads, 'thread')}" * (row.device == "cpu")
