"""Compares back ends, or precisions, over a group of rows with the same benchmark, mode and part."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fusedrnn.bench.report.sources import is_named
from fusedrnn.bench.results.ratios import by_case, speed_up
from fusedrnn.bench.results.records import Case, Row
from fusedrnn.bench.results.words import group_name, grouped


class Summary(NamedTuple):
    backend: str
    timed: int
    fastest: int  # on how many problems
    speed_ups: list[float]
    best_rate: float | None

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.speed_ups) if self.speed_ups else None


@dataclass(frozen=True)
class Group:
    title: str
    rows: list[Row]
    wanted_baseline: str

    @cached_property
    def cases(self) -> dict[Case, dict[str, Row]]:
        """The ok rows, by case and back end."""
        return by_case(row for row in self.rows if row.status == "ok")

    @cached_property
    def backends(self) -> list[str]:
        timed = {row.backend for row in self.rows if row.status == "ok"}
        return [backend for backend in dict.fromkeys(row.backend for row in self.rows) if backend in timed]

    @cached_property
    def baseline(self) -> str:
        """The wanted back end, or else the first that shares a problem with another. It is empty if there is none."""
        compared = {backend for rows in self.cases.values() if len(rows) > 1 for backend in rows}
        able = [backend for backend in self.backends if backend in compared]
        return next((backend for backend in able if is_named(backend, self.wanted_baseline)), able[0] if able else "")

    @property
    def left_out(self) -> int:
        return sum(self.baseline not in rows for rows in self.cases.values())

    @property
    def table(self) -> list[list[Row]]:
        return list(grouped(self.rows, lambda row: row.case).values())

    @cached_property
    def unit(self) -> str:
        return self.rows[0].rate_unit if any(row.flop for row in self.rows) else "GB/s"

    def rate(self, row: Row) -> float | None:
        if self.unit != "GB/s":
            return row.gflops
        return row.bytes / row.median / 1e9 if row.bytes and row.median else None

    def base(self, row: Row) -> Row | None:
        """Returns the baseline's row of the same case."""
        return self.cases.get(row.case, {}).get(self.baseline)

    def speed_up(self, row: Row) -> float | None:
        over = self.base(row)
        return speed_up(row, over) if over and row.samples else None

    @cached_property
    def summaries(self) -> list[Summary]:
        winners = [min(rows.values(), key=lambda row: row.median or 0).backend for rows in self.cases.values()]
        timed = grouped((row for rows in self.cases.values() for row in rows.values()), lambda row: row.backend)
        return [
            Summary(
                backend,
                len(timed[backend]),
                winners.count(backend),
                list(filter(None, map(self.speed_up, timed[backend]))),
                max(filter(None, map(self.rate, timed[backend])), default=None),
            )
            for backend in self.backends
        ]


@dataclass(frozen=True)
class PrecisionGroup(Group):
    """A group whose baseline is a precision: each back end is compared with itself in that one."""

    bases: dict[tuple[Case, str], Row]

    @cached_property
    def baseline(self) -> str:
        return self.wanted_baseline

    def base(self, row: Row) -> Row:
        return self.bases[_without_precision(row)]

    @property
    def base_rows(self) -> list[Row]:
        return list(map(self.base, self.rows))

    def largest_error(self, backend: str) -> float | None:
        return max((row.error for row in self.rows if row.backend == backend and row.error is not None), default=None)


def groups(rows: list[Row], baseline: str = "") -> list[Group]:
    return [Group(title, members, baseline) for title, members in grouped(rows, _title).items()]


def precision_groups(rows: list[Row], baseline: str = "") -> list[PrecisionGroup]:
    """The baseline is float32 where none is named, or failing that the first precision that has a time."""
    timed = [row for row in rows if row.samples]
    precisions = list(dict.fromkeys(row.precision for row in timed))
    if baseline and timed and baseline not in precisions:
        raise ValueError(f"--baseline-precision must be one of {', '.join(precisions)}, not '{baseline}'")
    baseline = baseline or ("float32" if "float32" in precisions or not timed else precisions[0])
    bases = {_without_precision(row): row for row in timed if row.precision == baseline}
    others = (row for row in timed if row.precision != baseline and _without_precision(row) in bases)
    by_title = grouped(others, lambda row: _title(row, f" over {baseline}"))
    return [PrecisionGroup(title, members, baseline, bases) for title, members in by_title.items()]


def _without_precision(row: Row) -> tuple[Case, str]:
    return row.case._replace(precision=""), row.backend


def _title(row: Row, against: str = "") -> str:
    """A network's layers are kept apart from the whole, which would otherwise count as just one more of them."""
    case = row.case._replace(precision=row.precision + against)
    return group_name(case) + ", by layer" * bool(row.network and row.layer)
