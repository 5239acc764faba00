"""Measures the CPU time that other programs take while the suite times something. This works only on Linux."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusedrnn.bench.results.words import grouped
from fusedrnn.runtime import system

_PROC = Path("/proc")
_TICKS_A_SECOND = 100  # Linux's USER_HZ


class Watch:
    """Compares the time that this process's CPUs were at work with the time that the suite's processes got."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0) if system.LINUX else set()
        self._start, self._before = time.monotonic(), _others_ticks(self._cpus)

    def read(self) -> dict[str, Any]:
        """Returns a row's `cpus` and `other_load` since the watch was made, or nothing if the system does not say."""
        seconds, now = time.monotonic() - self._start, _others_ticks(self._cpus)
        if not (self._before and now):
            return {}
        rounding = 2 * math.sqrt(now[1])  # each counter is in whole ticks, which must not pass for load in a short run
        load = max(now[0] - self._before[0] - rounding, 0) / _TICKS_A_SECOND / seconds
        return {"cpus": len(self._cpus), "other_load": round(min(load, len(self._cpus)), 2)}


def _others_ticks(cpus: set[int]) -> tuple[int, int] | None:
    """Returns a count that grows with others' use of these CPUs, and the number of counters that went into it."""
    names, ours = {f"cpu{number}" for number in cpus}, _own_ticks()
    try:
        lines = [line.split() for line in (_PROC / "stat").read_text().splitlines()]
        # User, nice, system, and what a hypervisor gave to other guests. Interrupts may well be our own.
        working = [sum(int(line[field]) for field in (1, 2, 3, 8)) for line in lines if line and line[0] in names]
    except (OSError, ValueError, IndexError):
        return None
    return (sum(working) - sum(ours), len(working) + len(ours)) if ours and any(working) else None


def _own_ticks() -> list[int]:
    """Returns the CPU time of this process and of each descendant. Under torchrun, the other ranks count too."""
    parents, ticks = {}, {}
    for folder in _PROC.glob("[0-9]*"):
        with suppress(OSError, ValueError, IndexError):  # it has ended, or is hidden from this user
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            parents[folder.name] = fields[1].decode()
            ticks[folder.name] = sum(map(int, fields[11:15]))  # its own, and those of its children that have ended
    children = grouped(parents, parents.get)
    family = [str(os.getppid() if system.started_by_torchrun() else os.getpid())]
    for pid in family:
        family += children.pop(pid, [])
    return [ticks[pid] for pid in family if pid in ticks]
