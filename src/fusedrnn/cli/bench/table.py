"""The table that a benchmark prints, one problem at a time."""

from collections.abc import Iterable, Sequence

import rich.table
from rich.console import Console

from fusedrnn.bench.results.ratios import by_case, speed_up
from fusedrnn.bench.results.records import Row, Run
from fusedrnn.bench.results.summary import FASTEST_PEER, Gain, gains
from fusedrnn.bench.results.words import grouped, printable

_PART_WIDTH, _LEAST_WIDTH = 18, 9
_CONVOLUTIONAL = ("conv", "layerwise", "winograd", "alexnet", "resnet")


class Table:
    def __init__(self, console: Console, run: Run, backends: Sequence[str], explain: bool = False) -> None:
        self.rows: list[Row] = []
        self._console, self._notes, self._explain = console, dict[str, int](), explain
        self._widths = {name: max(len(name) + 1, _LEAST_WIDTH + 2 * explain) for name in backends}
        for kind, device in run.devices.items():
            peak = f", peak {device.peak_gflops:,.0f} GFLOP/s" if device.peak_gflops else ""
            self._print(f"{device.name}{f', threads: {run.threads}' * (kind == 'cpu')}{peak}")
        self._print("Median ms for a call. Each result was checked before it was timed.\n")
        self._print("".join([" " * _PART_WIDTH, *(f"{n:>{w}}" for n, w in self._widths.items()), "  fastest"]), "bold")

    def add(self, rows: Sequence[Row]) -> None:
        """Those of one problem. Each later precision is set against the first."""
        first, cases = rows[0], by_case(rows)
        times = f", {first.count} times" if first.count > 1 else ""
        for precision, own in grouped(cases, lambda case: case.precision).items():
            self._print(f"{printable(first.label)}: {first.problem}, {first.mode}, {precision}{times}")
            for case in own:
                rivals, bases = cases[case], cases[case._replace(precision=first.precision)]
                self._line(case.part, map(self._cell, rivals.values()), _best_rate(list(rivals.values())))
                if precision != first.precision:
                    self._line(f"  over {first.precision}", map(_ratio, rivals.values(), bases.values()))
                if self._explain:
                    self._line("  error", map(self._error, rivals.values()))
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

    def _line(self, title: str, cells: Iterable[str], ending: str = "") -> None:
        columns = "".join(f"{cell:>{width}}" for cell, width in zip(cells, self._widths.values(), strict=True))
        self._print(f"  {title:{_PART_WIDTH - 2}}{columns}  {ending}".rstrip())

    def _error(self, row: Row) -> str:
        if row.error is None:
            return ""
        return f"{row.error:.1e}".replace("e-0", "e-") + (
            self._note(f"{row.backend}: {row.algorithm}") if row.algorithm else ""
        )

    def _cell(self, row: Row) -> str:
        if row.median is None:
            return f"{'-' if row.status == 'skipped' else row.status}{self._note(f'{row.backend}: {row.reason}')}"
        milliseconds = row.median * 1e3
        text = f"{milliseconds:#.3g}" if milliseconds < 99.95 else f"{milliseconds:.0f}"
        if row.is_native and row.benchmark in _CONVOLUTIONAL:  # where what ran differs from row to row
            return text + self._note(f"{row.backend}: {row.algorithm}")
        return text + self._note(f"derived: {row.derived}") if row.derived else text

    def _note(self, text: str) -> str:
        return f"[{self._notes.setdefault(text, len(self._notes) + 1)}]"

    def _print(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)


def _ratio(row: Row, base: Row) -> str:
    return f"{speed_up(row, base):.2f}x" if row.samples and base.samples else ""


def _speed_ups(found: Sequence[Gain]) -> rich.table.Table:
    table = rich.table.Table("", box=None, pad_edge=False)
    columns = sorted({(gain.mode, gain.part) for gain in found}, key=_order)
    for mode, part in columns:
        heading = mode if mode == "inference" else part.replace("_", "\n").replace("+", " +\n")
        table.add_column(heading, justify="right", no_wrap=True)
    for backend, over in dict.fromkeys(gain[:2] for gain in found):
        own = {(gain.mode, gain.part): gain for gain in found if gain[:2] == (backend, over)}
        table.add_row(f"{backend} over {over}", *(f"{own[key].mean:.2f}x" if key in own else "" for key in columns))
        if over == FASTEST_PEER and any(gain.ratios[1:] for gain in own.values()):
            table.add_row("  at worst", *(f"{min(own[key].ratios):.2f}x" if key in own else "" for key in columns))
    return table


def _order(column: tuple[str, str]) -> tuple[str, bool, str]:
    return column[0], column[1] != "forward", column[1]


def _best_rate(rows: Sequence[Row]) -> str:
    best = min((row for row in rows if row.median), key=lambda row: row.median or 0, default=None)
    if best is None or not best.median:
        return ""
    if not best.gflops:
        return f"{best.bytes / best.median / 1e9:,.1f} GB/s"
    unit = "GOP/s" if best.precision == "int8" else "GFLOP/s"
    return f"{best.gflops:,.0f} {unit}" + (f" {best.share_of_peak:.0%}" if best.share_of_peak else "")
