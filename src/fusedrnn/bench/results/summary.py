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
    """The ok rows, and where there is both a forward and a backward one, their sum."""
    timed = [row for row in rows if row.status == "ok"]
    forward = {(row.case, row.backend): row for row in timed if row.part == "forward"}
    for row in [row for row in timed if row.part == "backward"]:
        first = forward.get((row.case._replace(part="forward"), row.backend))
        if first and len(first.samples) == len(row.samples):
            samples = tuple(map(sum, zip(first.samples, row.samples, strict=True)))
            timed.append(replace(row, part=WHOLE_STEP, samples=samples, flop=first.flop + row.flop))
    return timed


def gains(rows: Sequence[Row]) -> list[Gain]:
    """Of the first back end over each other, and of each over its unfused or dense twin. A network counts whole."""
    ratios: dict[tuple[str, str, str, str], list[float]] = defaultdict(list)
    names = list(dict.fromkeys(row.backend for row in rows))
    timed = with_whole_steps([row for row in rows if not (row.network and row.layer)])
    first = next((name for name in names if any(row.backend == name for row in timed)), "")
    for case, rivals in by_case(timed).items():
        for backend, over, ratio in _comparisons(first, rivals):
            ratios[backend, over, case.mode, case.part].append(ratio)
    order = [*names, FASTEST_PEER]
    return sorted((Gain(*key, found) for key, found in ratios.items()), key=lambda g: [*map(order.index, g[:2])])


def _comparisons(first: str, rivals: Mapping[str, Row]) -> Iterator[tuple[str, str, float]]:
    for name, row in rivals.items():
        if first in rivals and name != first:
            yield first, name, speed_up(rivals[first], row)
        fused = name.rpartition("-")[0]
        if name.endswith(_TWINS) and fused in rivals and fused != first:
            yield fused, name, speed_up(rivals[fused], row)
    peers = [row for name, row in rivals.items() if name.partition("-")[0] not in _OURS and row.device == "cpu"]
    if first in _OURS and first in rivals and peers:
        yield first, FASTEST_PEER, min(speed_up(rivals[first], peer) for peer in peers)
