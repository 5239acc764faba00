"""Geometric means of the speed-ups within one run."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedrnn.bench.results.ratios import by_case, speed_up
from fusedrnn.bench.results.records import Row

WHOLE_STEP, FASTEST_PEER = "forward+backward", "the fastest peer"
_OURS, _TWINS = ("native", "native-torch", "native-winograd", "reference"), ("-unfused", "-dense")


class Gain(NamedTuple):
    backend: str
    over: str
    mode: str
    part: str
    ratios: list[float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def with_whole_steps(rows: Sequence[Row]) -> list[Row]:
    """Returns the ok rows, and a row for the sum of each pair of forward and backward ones."""
    timed = [row for row in rows if row.status == "ok"]
    forward = {(row.case, row.backend): row for row in timed if row.part == "forward"}
    for row in [row for row in timed if row.part == "backward"]:
        first = forward.get((row.case._replace(part="forward"), row.backend))
        if first and len(first.samples) == len(row.samples):
            samples = tuple(map(sum, zip(first.samples, row.samples, strict=True)))
            timed.append(replace(row, part=WHOLE_STEP, samples=samples, flop=first.flop + row.flop))
    return timed


def gains(rows: Sequence[Row]) -> list[Gain]:
    """Compares the first back end with the others, and each with its unfused or dense twin. Layers do not count."""
    ratios: dict[tuple[str, str, str, str], list[float]] = defaultdict(list)
    names = list(dict.fromkeys(row.backend for row in rows))
    timed = with_whole_steps([row for row in rows if not (row.network and row.layer)])
    first = next((name for name in names if any(row.backend == name for row in timed)), "")
    for case, by_backend in by_case(timed).items():
        for backend, over, ratio in _comparisons(first, by_backend):
            ratios[backend, over, case.mode, case.part].append(ratio)
    order = [*names, FASTEST_PEER]
    return sorted((Gain(*key, found) for key, found in ratios.items()), key=lambda g: [*map(order.index, g[:2])])


def _comparisons(first: str, by_backend: Mapping[str, Row]) -> Iterator[tuple[str, str, float]]:
    for name, row in by_backend.items():
        if first in by_backend and name != first:
            yield first, name, speed_up(by_backend[first], row)
        fused = name.rpartition("-")[0]
        if name.endswith(_TWINS) and fused in by_backend and fused != first:
            yield fused, name, speed_up(by_backend[fused], row)
    peers = [row for name, row in by_backend.items() if name.partition("-")[0] not in _OURS and row.device == "cpu"]
    if first in _OURS and first in by_backend and peers:
        yield first, FASTEST_PEER, min(speed_up(by_backend[first], peer) for peer in peers)
