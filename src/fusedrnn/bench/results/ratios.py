"""Speed-ups between the back ends of one run."""

import statistics
from collections.abc import Iterable

from fusedrnn.bench.results.records import Case, Row
from fusedrnn.bench.results.words import grouped


def by_case(rows: Iterable[Row]) -> dict[Case, dict[str, Row]]:
    """Groups rows by case and then by back end, in their order."""
    return {case: {row.backend: row for row in own} for case, own in grouped(rows, lambda row: row.case).items()}


def speed_up(row: Row, over: Row) -> float:
    """Returns the median ratio of two ok rows' times. It pairs them by round, since a machine's speed drifts."""
    if len(row.samples) != len(over.samples):  # one was added when the run was resumed
        return statistics.median(over.samples) / statistics.median(row.samples)
    return statistics.median(theirs / ours for ours, theirs in zip(row.samples, over.samples, strict=True))
