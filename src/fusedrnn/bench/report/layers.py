"""Where a network's time goes."""

from typing import NamedTuple

from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import grouped

_PIECES = ("backward_data", "backward_weights")


class Breakdown(NamedTuple):
    title: str
    layers: list[Row]  # ok rows, none of which includes another's time
    wholes: list[Row]
    untimed: list[Row]  # layers that the sums lack


def seconds(rows: list[Row]) -> float:
    """Returns these layers' time in one pass through the network."""
    return sum((row.median or 0) * row.count for row in rows)


def direction(row: Row) -> str:
    return "forward" if row.part == "forward" else "backward"


def breakdowns(rows: list[Row]) -> list[Breakdown]:
    found = []
    for title, members in grouped((row for row in rows if row.network), _title).items():
        has_backward = {_layer(row) for row in members if row.part == "backward" and row.samples}
        members = [row for row in members if row.part not in _PIECES or _layer(row) not in has_backward]
        if layers := [row for row in members if row.layer and row.samples]:
            backends = {row.backend for row in layers}
            wholes = [row for row in members if not row.layer and row.samples]
            untimed = [row for row in members if row.layer and not row.samples and row.backend in backends]
            found.append(Breakdown(title, layers, wholes, untimed))
    return found


def _layer(row: Row) -> tuple[str, str, str]:
    return row.label, row.problem, row.backend


def _title(row: Row) -> str:
    batch = f", batch {row.shape['n']}" if "n" in row.shape else ""
    layout = ", channels last" * ("channels last" in row.problem)
    return f"{row.network}{batch}{layout}, {row.mode}, {row.precision}"
