"""Formats rows and figures for people to read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from fusedrnn.bench.results.records import Case, Row

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups items by key. Groups and their items keep their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def problem_name(row: Row | Case) -> str:
    return f"{row.label}: {row.problem}" if row.label and row.label != row.problem else row.problem


def group_name(row: Row | Case) -> str:
    return f"{row.benchmark}, {row.mode}, {row.precision}, {row.part.replace('_', ' ')}"


def figure(value: float) -> str:
    """Formats a number to three digits, with an exponent only if it is very large or small."""
    value = float(f"{value:.3g}") if abs(value) < 1000 else value
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def duration(seconds: float) -> str:
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((pair for pair in units if seconds >= pair[0] * 0.9995), (1e-9, "ns"))
    return f"{figure(seconds / scale)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
