"""Merges several files' rows, and qualifies the names of back ends and devices by where they came from."""

from collections.abc import Mapping
from dataclasses import replace

from fusedrnn.bench.results.records import Results, Run
from fusedrnn.bench.results.words import grouped


def machine_of(run: Run) -> frozenset[tuple[str, str]]:
    """A machine is known by all of its facts, since unlike CPUs can share a name such as "AMD EPYC"."""
    return frozenset(run.machine.items())


def machine_names(files: Mapping[str, Results]) -> dict[str, str]:
    """Names each file's machine: by that file, or by a number if it has several files. A lone machine has no name."""
    machines = grouped(files, lambda name: machine_of(files[name].runs[-1]) if files[name].runs else None)
    return {
        name: "" if len(machines) == 1 else f"machine {number}" if own[1:] else name
        for number, own in enumerate(machines.values(), 1)
        for name in own
    }


def qualified(files: Mapping[str, Results]) -> dict[str, Results]:
    """Adds the machine's name to back ends and devices, or the file's to a back end that has a case in two files.

    Within a file, the later of two rows counts.
    """
    machines = machine_names(files)
    latest = {
        name: {(machines[name], row.backend, row.case, row.network): row for row in results.rows}
        for name, results in files.items()
    }
    keys = grouped((key for rows in latest.values() for key in rows), lambda key: key)
    repeated = {key[:2] for key, copies in keys.items() if len(copies) > 1}
    return {
        name: Results(
            [_with_devices_named(run, machines[name]) for run in files[name].runs],
            [
                replace(row, backend=_named(row.backend, name if key[:2] in repeated else machines[name]))
                for key, row in rows.items()
            ],
        )
        for name, rows in latest.items()
    }


def is_named(backend: str, name: str) -> bool:
    """Returns whether the back end has this name, with or without its file or machine."""
    return backend == name or backend.startswith(f"{name} (")


def _with_devices_named(run: Run, machine: str) -> Run:
    devices = {kind: replace(device, name=_named(device.name, machine)) for kind, device in run.devices.items()}
    return replace(run, devices=devices)


def _named(name: str, source: str) -> str:
    return f"{name} ({source})" if source else name
