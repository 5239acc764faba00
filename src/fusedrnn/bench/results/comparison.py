"""What changed from one result file, A, to another, B."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple, TypeAlias

from fusedrnn.bench.results import intervals
from fusedrnn.bench.results.doubts import doubts
from fusedrnn.bench.results.intervals import ALPHA, FEWEST_SAMPLES, Estimate
from fusedrnn.bench.results.records import Case, Results, Row

Verdict: TypeAlias = Literal["slower", "faster", "maybe slower", "too few samples", ""]
Pair: TypeAlias = tuple[str, str]  # a name in A, and one in B

_CHOOSABLE = {"backend": "back end", "precision": "precision"}


class Timed(NamedTuple):
    a: Row
    b: Row
    ratio: Estimate  # B's time over A's
    verdict: Verdict

    @property
    def has_interval(self) -> bool:
        return self.verdict != "too few samples"


class Comparison(NamedTuple):
    timed: list[Timed]  # ok in both
    changed: list[tuple[Row, Row]]  # in status
    untimed: int  # not ok in either, and in the same way
    only_a: list[Row]
    only_b: list[Row]
    warnings: list[str]

    @property
    def slower(self) -> list[Timed]:
        return [pair for pair in self.timed if pair.verdict == "slower"]

    @property
    def broken(self) -> list[Row]:
        return [b for a, b in self.changed if a.status == "ok" and b.status in ("wrong", "failed")]


def compare(
    a: Results, b: Results, threshold: float = 0.05, backends: Pair | None = None, precisions: Pair | None = None
) -> Comparison:
    """With `backends` or `precisions`, the first name's rows in A are compared with the second name's in B."""
    chosen = {field: pair for field, pair in [("backend", backends), ("precision", precisions)] if pair}
    rows_a = _keyed(a.rows, "A", {field: pair[0] for field, pair in chosen.items()})
    rows_b = _keyed(b.rows, "B", {field: pair[1] for field, pair in chosen.items()})
    pairs = [(row, rows_b[key]) for key, row in rows_a.items() if key in rows_b]
    ok = [(old, new) for old, new in pairs if old.status == new.status == "ok"]
    changed = [(old, new) for old, new in pairs if old.status != new.status]
    comparison = Comparison(
        [_timed(old, new, threshold, len(ok)) for old, new in ok],
        changed,
        len(pairs) - len(ok) - len(changed),
        [row for key, row in rows_a.items() if key not in rows_b],
        [row for key, row in rows_b.items() if key not in rows_a],
        list(_warnings(a, b, ok)),
    )
    if not ok and not comparison.broken:
        raise ValueError(f"there is nothing to compare: {_why_nothing(comparison, bool(pairs), chosen)}")
    return comparison


def _keyed(rows: list[Row], side: str, chosen: dict[str, str]) -> dict[tuple[str, ...], Row]:
    """Keys the rows that have the chosen values by their other fields. Of a row that comes twice, the later counts."""
    if not rows:
        raise ValueError(f"{side} has no rows")
    for field, value in chosen.items():
        if not (kept := [row for row in rows if getattr(row, field) == value]):
            raise ValueError(f"{side} has no {_CHOOSABLE[field]} {value}: it has {_distinct(rows, field)}")
        rows, side = kept, f"{value} in {side}"
    others = [field for field in (*Case._fields, "backend") if field not in chosen]
    return {tuple(getattr(row, field) for field in others): row for row in rows}


def _timed(a: Row, b: Row, threshold: float, rows: int) -> Timed:
    ratio = intervals.ratio(b.samples, a.samples)
    if min(len(a.samples), len(b.samples)) < FEWEST_SAMPLES:
        return Timed(a, b, ratio, "too few samples")
    low, high = ratio.interval(ALPHA / rows)  # Bonferroni's correction: ALPHA bounds any false alarm at all
    if low > 1 + threshold:
        return Timed(a, b, ratio, "slower")
    if high < 1 / (1 + threshold):
        return Timed(a, b, ratio, "faster")
    return Timed(a, b, ratio, "maybe slower" if ratio.interval()[0] > 1 + threshold else "")


def _warnings(a: Results, b: Results, pairs: list[tuple[Row, Row]]) -> Iterator[str]:
    for field, subject in [("machine", "the machines differ in"), ("libraries", "the libraries differ in")]:
        facts_a, facts_b = _facts(a, field), _facts(b, field)
        for name, fact in facts_a.items():
            if facts_b.get(name, fact) != fact:
                yield f"{subject} {name}: {fact} in A, {facts_b[name]} in B"
    for threads in sorted({(old.threads, new.threads) for old, new in pairs if old.threads != new.threads}):
        yield "the threads differ: {} in A, {} in B".format(*threads)
    if mixed := sum(bool(old.derived) != bool(new.derived) for old, new in pairs):
        yield f"a derived time is compared with a measured one, in {mixed} of the rows"
    for index, side in enumerate("AB"):
        yield from (f"in {side}, {doubt}" for doubt in doubts(pair[index] for pair in pairs))


def _facts(results: Results, field: str) -> dict[str, str]:
    """Returns the runs' machine facts or library versions, by name. A resumed file may have several values of one."""
    facts: dict[str, set[str]] = {}
    for run in results.runs:
        devices = {f"device {key}": device.name for key, device in run.devices.items() if field == "machine"}
        for name, fact in (getattr(run, field) | devices).items():
            facts.setdefault(name, set()).add(fact)
    return {name: " and ".join(sorted(values)) for name, values in facts.items()}


def _why_nothing(comparison: Comparison, any_match: bool, chosen: Collection[str]) -> str:
    if any_match:
        return "no row is ok in both files"
    for field in ["benchmark", "mode", "precision", "backend"]:
        sides = comparison.only_a, comparison.only_b
        if field not in chosen and not set.intersection(*({getattr(row, field) for row in rows} for rows in sides)):
            advice = f"; --{field}s sets one against another" if field in _CHOOSABLE else ""
            return f"A's {field} is {_distinct(sides[0], field)}, and B's is {_distinct(sides[1], field)}{advice}"
    return "no problem is in both files with the same label, part and back end"


def _distinct(rows: list[Row], field: str) -> str:
    return ", ".join(dict.fromkeys(getattr(row, field) for row in rows))
