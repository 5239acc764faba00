"""The report that `explain` fills: a row for each kind of recurrent call."""

import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

FUSED, PYTORCH, PYTHON_LOOP = "fusedrnn", "PyTorch", "Python loop"


class Call(NamedTuple):
    """Calls that differ only in their steps and batch share a row."""

    layer: str
    sizes: str
    dtype: str
    training: bool
    ran_by: str
    reason: str
    steps: int
    batch: int


@dataclass
class Row:
    """One kind of call. `steps` and `batch` are the least and the greatest that it had."""

    layer: str
    sizes: str
    dtype: str
    training: bool  # whether autograd recorded it
    ran_by: str  # "fusedrnn", "PyTorch" or "Python loop"
    reason: str  # why that was not "fusedrnn"
    steps: tuple[int, int]
    batch: tuple[int, int]
    calls: int = 0
    seconds: float = 0.0  # of the forward passes
    backward_seconds: float | None = None  # None unless it was fused
    share: float = 0.0  # of the block's time, for both of those

    @property
    def shape(self) -> str:
        steps, batch = (f"{low}" if low == high else f"{low}..{high}" for low, high in (self.steps, self.batch))
        return f"T={steps} N={batch} {self.sizes}"

    @property
    def total_seconds(self) -> float:
        return self.seconds + (self.backward_seconds or 0.0)


class Report:
    """What ran in an `explain` block. Print it, or read its `rows` and the block's `seconds`."""

    def __init__(self) -> None:
        self._rows: dict[tuple[object, ...], Row] = {}
        self._lock, self._start = threading.Lock(), time.perf_counter()
        self._end: float | None = None

    @property
    def seconds(self) -> float:
        return (self._end or time.perf_counter()) - self._start

    @property
    def rows(self) -> list[Row]:
        """The slowest comes first."""
        rows, seconds = list(self._rows.values()), self.seconds
        for row in rows:
            row.share = row.total_seconds / seconds
        return sorted(rows, key=lambda row: -row.share)

    def add(self, call: Call, seconds: float, backward: bool = False) -> None:
        """Counts a call, or a part of its backward pass."""
        *kind, steps, batch = call
        with self._lock:
            if (row := self._rows.get(tuple(kind))) is None:
                row = self._rows[tuple(kind)] = Row(*kind, (steps, steps), (batch, batch))  # type: ignore[call-arg, arg-type]
            row.steps = min(row.steps[0], steps), max(row.steps[1], steps)
            row.batch = min(row.batch[0], batch), max(row.batch[1], batch)
            if backward:
                row.backward_seconds = (row.backward_seconds or 0.0) + seconds
            else:
                row.calls, row.seconds = row.calls + 1, row.seconds + seconds

    def open(self) -> None:
        self._start = time.perf_counter()

    def close(self) -> None:
        self._end = time.perf_counter()

    def __repr__(self) -> str:
        rows = self.rows
        if not rows:
            return f"No recurrent call was seen in {self.seconds:.3f} s."
        reasons = list(dict.fromkeys(row.reason for row in rows if row.reason))
        table = [["Layer", "Shape", "Type", "Mode", "Ran by", "Calls", "Forward", "Backward", "Share"]]
        for row in rows:
            ran_by = f"{row.ran_by} [{reasons.index(row.reason) + 1}]" if row.reason else row.ran_by
            backward = "-" if row.backward_seconds is None else _milliseconds(row.backward_seconds)
            words = [row.layer, row.shape, row.dtype, "training" if row.training else "inference", ran_by]
            table.append([*words, str(row.calls), _milliseconds(row.seconds), backward, f"{row.share:.1%}"])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(format, line, map("{}{}".format, "<<<<<>>>>", widths))) for line in table]
        lines += [f"[{number}] {reason[0].upper()}{reason[1:]}." for number, reason in enumerate(reasons, 1)]
        total = f"Recurrent calls took {sum(row.share for row in rows):.1%} of {self.seconds:.3f} s."
        return "\n".join([*lines, f"{total} Backward passes are included only for fused calls."])


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
