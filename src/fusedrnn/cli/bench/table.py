"""The table that a benchmark prints, one problem at a time."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import rich.table
from rich.console import Console

from fusedrnn.bench.results.doubts import MARK, doubts
from fusedrnn.bench.results.ratios import by_case, speed_up
from fusedrnn.bench.results.records import Row, Run, rate_unit
from fusedrnn.bench.results.summary import FASTEST_PEER, Gain, gains
from fusedrnn.bench.results.words import grouped, printable

_PART_WIDTH, _LEAST_WIDTH, _MARKS_WIDTH = 18, 11, 5
_CONVOLUTIONAL = ("conv", "layerwise", "winograd", "alexnet", "resnet")

Cell: TypeAlias = tuple[str, str]  # a figure, and its marks


class Table:
    def __init__(
        self, console: Console, run: Run, backends: Sequence[str], explain: bool = False, precision: str = "float32"
    ) -> None:
        """`precision` is the one in which the run's peaks were measured."""
        self.rows: list[Row] = []
        self._console, self._notes, self._explain = console, dict[str, int](), explain
        self._widths = [max(len(name) + 1, _LEAST_WIDTH + explain) for name in backends]
        for kind, device in run.devices.items():
            self._print(cpu_heading(run) if kind == "cpu" else device.name)
            if device.peak_gflops:
                self._print(f"  {precision} peak: {device.peak_gflops:,.0f} {rate_unit(precision)}, {device.peak_rule}")
        self._print("Median ms for a call. Each result was checked before it was timed.\n")
        self._line("", [(name, "") for name in backends], "fastest", "bold")

    def add(self, rows: Sequence[Row]) -> None:
        """Prints the rows of one problem. Each later precision is compared with the first."""
        first, cases = rows[0], by_case(rows)
        times = f", {first.count} times" if first.count > 1 else ""
        for precision, own in grouped(cases, lambda case: case.precision).items():
            self._print(f"{printable(first.label)}: {first.problem}, {first.mode}, {precision}{times}")
            for case in own:
                by_backend, bases = cases[case], cases[case._replace(precision=first.precision)]
                self._line(case.part, map(self._cell, by_backend.values()), _best_rate(list(by_backend.values())))
                if precision != first.precision:
                    self._line(f"  over {first.precision}", map(_ratio, by_backend.values(), bases.values()))
                if self._explain:
                    self._line("  error", map(self._error, by_backend.values()))
        self.rows += rows

    def finish(self) -> None:
        by_precision = grouped(self.rows, lambda row: row.precision)
        for precision, rows in by_precision.items():
            if found := gains(rows):
                self._print(f"\nSpeed-ups{f' in {precision}' * (len(by_precision) > 1)}, as geometric means", "bold")
                self._console.print(_speed_ups(found))
        if self._notes:
            self._print("")
        for text, number in self._notes.items():
            self._print(f"[{number}] {printable(text)}")
        warn(self._console, self.rows)

    def _line(self, title: str, cells: Iterable[Cell], ending: str = "", style: str | None = None) -> None:
        """Figures end at their column's edge. Their marks hang beyond it, with a space on each side."""
        line, edge = f"  {title}", _PART_WIDTH
        for (figure, marks), width in zip(cells, self._widths, strict=True):
            edge += width
            line = f"{line:{max(edge - len(figure) - 1, 0)}} {figure} {marks}".rstrip()
        self._print(f"{line:{edge + _MARKS_WIDTH}} {ending}".rstrip(), style)

    def _error(self, row: Row) -> Cell:
        if row.error is None:
            return "", ""
        mark = self._note(f"{row.backend}: {row.algorithm}") if row.algorithm else ""
        return f"{row.error:.1e}".replace("e-0", "e-"), mark

    def _cell(self, row: Row) -> Cell:
        if row.median is None:
            return "-" if row.status == "skipped" else row.status, self._note(f"{row.backend}: {row.reason}")
        milliseconds = row.median * 1e3
        text = f"{milliseconds:#.3g}" if milliseconds < 99.95 else f"{milliseconds:.0f}"
        if row.is_native and row.benchmark in _CONVOLUTIONAL:  # where what ran differs from row to row
            mark = self._note(f"{row.backend}: {row.algorithm}")
        else:
            mark = self._note(f"derived: {row.derived}") if row.derived else ""
        return text, mark + MARK * bool(row.warning)

    def _note(self, text: str) -> str:
        return f"[{self._notes.setdefault(text, len(self._notes) + 1)}]"

    def _print(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)


def cpu_heading(run: Run) -> str:
    return f"{run.machine['CPU']}, threads: {run.threads}\n  extensions: {run.machine['extensions']}"


def warn(console: Console, rows: Iterable[Row]) -> None:
    """Explains the marks on doubtful times. It prints to the table's stream, so that a saved copy has it too."""
    if found := doubts(rows):
        console.print(f"\n{MARK} marks a time that is in doubt.")
    for doubt in found:
        console.print(f"warning: {doubt}", style="yellow", soft_wrap=True)


def _ratio(row: Row, base: Row) -> Cell:
    return f"{speed_up(row, base):.2f}x" if row.samples and base.samples else "", ""


def _speed_ups(found: Sequence[Gain]) -> rich.table.Table:
    table = rich.table.Table("", box=None, pad_edge=False)
    columns = sorted({(gain.mode, gain.part) for gain in found}, key=lambda c: (c[0], c[1] != "forward", c[1]))
    for mode, part in columns:
        heading = mode if mode == "inference" else part.replace("_", "\n").replace("+", " +\n")
        table.add_column(heading, justify="right", no_wrap=True)
    for backend, over in dict.fromkeys(gain[:2] for gain in found):
        own = {(gain.mode, gain.part): gain for gain in found if gain[:2] == (backend, over)}
        table.add_row(f"{backend} over {over}", *(f"{own[key].mean:.2f}x" if key in own else "" for key in columns))
        if over == FASTEST_PEER and any(gain.ratios[1:] for gain in own.values()):
            table.add_row("  at worst", *(f"{min(own[key].ratios):.2f}x" if key in own else "" for key in columns))
    return table


def _best_rate(rows: Sequence[Row]) -> str:
    best = min((row for row in rows if row.median), key=lambda row: row.median or 0, default=None)
    if best is None or not best.median:
        return ""
    if not best.gflops:
        return f"{best.bytes / best.median / 1e9:,.1f} GB/s"
    return f"{best.gflops:,.0f} {best.rate_unit}" + (f" {best.share_of_peak:.0%}" if best.share_of_peak else "")
