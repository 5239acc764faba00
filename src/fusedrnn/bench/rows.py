"""Makes result rows from problems and their samples."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fusedrnn.bench.backends import Entry
from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.results.records import Row

LEAST_ROUNDS, MOST_ROUNDS, ROW_SECONDS = 3, 1000, 0.3
NO_MEMORY = "not enough memory"
_SHORTEST_SECONDS = 1e-9


class Settings(NamedTuple):
    benchmark: str
    threads: int
    repeats: int | None = None  # rounds; without it, as many as `seconds` allows
    seconds: float = ROW_SECONDS  # for each row
    tolerance: float = 0  # the user's; it applies where it is above a problem's own

    def rounds(self, rows: int, clock: Callable[[], float] = time.perf_counter) -> Iterator[int]:
        deadline = clock() + self.seconds * rows
        for number in range(self.repeats or MOST_ROUNDS):
            if not self.repeats and clock() > deadline and number >= LEAST_ROUNDS:
                return
            yield number


def blank_row(settings: Settings, problem: Problem, part: str, entry: Entry) -> Row:
    mode = "training" if problem.training else "inference"
    case = (settings.benchmark, problem.label, problem.description, mode, problem.precision, part)
    sizes: dict[str, Any] = {"flop": problem.flop(part), "flop_rule": problem.flop_rule, "bytes": problem.bytes(part)}
    sizes |= {"network": problem.network, "count": problem.count} | problem.details()
    return Row(*case, entry.name, device=entry.device, threads=settings.threads, **sizes)


def is_final(row: Row) -> bool:
    """Returns False if --resume should try the row again."""
    return row.status != "failed" and NO_MEMORY not in row.reason


def derived_row(blank: Row, whole: Row, less: Row) -> Row:
    """Returns a row whose samples are those of `whole` minus those of `less`. The check of `whole` covers it."""
    for source in (whole, less):
        if source.status != "ok":
            return replace(blank, status=source.status, reason=f"it is derived from {source.part}: {source.reason}")
    differences = [a - b for a, b in zip(whole.samples, less.samples, strict=True)]
    if statistics.median(differences) <= _SHORTEST_SECONDS:
        return replace(blank, status="skipped", reason=f"{whole.part} less {less.part} is lost in their noise")
    samples = tuple(max(difference, _SHORTEST_SECONDS) for difference in differences)
    own: dict[str, Any] = {"part": blank.part, "flop": blank.flop, "bytes": blank.bytes}
    return replace(whole, samples=samples, derived=f"{whole.part} less {less.part}", **own)
