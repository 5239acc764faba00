"""Warnings about times that should not be trusted."""

from collections.abc import Iterable

from fusedrnn.bench.results.records import UNSTABLE_SPREAD, Row
from fusedrnn.bench.results.words import counted

MARK = "!"  # beside such a time


def doubts(rows: Iterable[Row]) -> list[str]:
    """Returns a sentence for each kind of trouble that these rows have, with what to do about it."""
    timed, found = [row for row in rows if row.samples], []
    total = counted(len(timed), "timed row")
    if busy := [row for row in timed if row.is_busy]:
        worst = max(busy, key=lambda row: row.other_load or 0)
        found.append(
            f"the machine was busy during {len(busy):,} of {total}: other programs or virtual machines took up to "
            f"{worst.other_load:.1f} of its {counted(worst.cpus, 'CPU')}. Times and ratios may be far off; "
            "run it again when the machine is idle."
        )
    if spreads := [row.spread or 0 for row in timed if row.is_unstable]:
        found.append(
            f"the samples were unstable in {len(spreads):,} of {total}: their spread is over {UNSTABLE_SPREAD:.0%}, "
            f"and up to {max(spreads):.0%}. Run it again with more --repeats, on an idle machine with a steady clock."
        )
    return found
