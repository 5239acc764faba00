"""`fusedrnn compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from fusedrnn.bench.results import comparison, intervals
from fusedrnn.bench.results.comparison import Comparison, Pair, Timed
from fusedrnn.bench.results.doubts import MARK
from fusedrnn.bench.results.files import read
from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import counted, duration, group_name, grouped, printable, problem_name
from fusedrnn.cli.output import compact_table, plain_console

_STYLES = {"slower": "bold red", "maybe slower": "yellow", "faster": "green"}
_MOST_LISTED = 10


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The earlier results: .jsonl, .csv or .tsv.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The later results.")],
    threshold: Annotated[str, typer.Option(metavar="PERCENT", help="How much more time a row may take.")] = "5%",
    backends: Annotated[
        str | None,
        typer.Option(metavar="IN_A,IN_B", help="Set one back end against another: torch,cuda. One name picks it."),
    ] = None,
    precisions: Annotated[
        str | None,
        typer.Option(metavar="IN_A,IN_B", help="Set one precision against another: float32,int8. One name picks it."),
    ] = None,
) -> None:
    """Compare two result files: B's times over A's, with confidence intervals.

    It exits with 1 if a row is surely slower or has broken, with 2 if there is nothing to compare, and else with 0.
    """
    try:
        percent = _percent(threshold)
        chosen = _pair("--backends", backends, "torch,cuda"), _pair("--precisions", precisions, "float32,int8")
        found = comparison.compare(read(a), read(b), percent / 100, *chosen)
    except ValueError as error:
        typer.echo(printable(f"fusedrnn: {error}"), err=True)
        raise typer.Exit(2) from None

    console = plain_console()
    if not console.is_terminal:  # a log is searched by line
        console.width = 1000
    console.print(printable(f"A: {a}"), printable(f"B: {b}"), sep="\n")
    for title, pairs in grouped(found.timed, _title).items():
        console.print("", printable(title), sep="\n", style="bold")
        console.print(_table(pairs))
    for line in [*_leftovers(found), "", *_summary(found, percent)]:
        console.print(printable(line), soft_wrap=True)
    for warning in found.warnings:
        typer.echo(printable(f"warning: {warning}"), err=True)
    if found.slower or found.broken:
        raise typer.Exit(1)


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError(f"--threshold must be a percentage of at least 0, such as 5%, not '{text}'")
    return percent


def _pair(option: str, text: str | None, example: str) -> Pair | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if len(names) > 2 or not all(names):
        raise ValueError(f"{option} takes one name or two, such as {example}, not '{text}'")
    return names[0], names[-1]


def _title(pair: Timed) -> str:
    case = pair.a.case._replace(precision=_over(pair.b.precision, pair.a.precision))
    return f"{group_name(case)}: {_backends(pair)}"


def _backends(pair: Timed) -> str:
    return _over(pair.b.backend, pair.a.backend)


def _over(in_b: str, in_a: str) -> str:
    return in_a if in_a == in_b else f"{in_b} over {in_a}"


def _table(pairs: list[Timed]) -> Table:
    table = compact_table()
    table.add_column("problem", overflow="fold")
    for heading in ["A", "", "B", "", "B/A", "95% interval"]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for pair in pairs:
        times = [*_time_and_marks(pair.a), *_time_and_marks(pair.b)]
        figures = [*times, _ratio(pair.ratio.value), _interval(pair.ratio) if pair.has_interval else ""]
        table.add_row(printable(problem_name(pair.a)), *figures, pair.verdict, style=_STYLES.get(pair.verdict))
    return table


def _time_and_marks(row: Row) -> tuple[str, str]:
    return duration(intervals.typical(row.samples).value), "*" * bool(row.derived) + MARK * bool(row.warning)


def _ratio(value: float) -> str:
    return f"{value:.3f}" if 0.1 <= value < 10 else f"{value:.4g}"


def _interval(estimate: intervals.Estimate) -> str:
    return " to ".join(map(_ratio, estimate.interval()))


def _name(row: Row) -> str:
    return f"{group_name(row)}, {row.backend}: {problem_name(row)}"


def _leftovers(found: Comparison) -> list[str]:
    lists = {"Only in A": found.only_a, "Only in B": found.only_b}
    changes = grouped(found.changed, lambda pair: f"Was {pair[0].status}, is {pair[1].status}")
    lists |= {title: [b for _, b in pairs] for title, pairs in changes.items()}
    lines = []
    for title, rows in lists.items():
        lines += ["", f"{title}: {counted(len(rows), 'row')}"] if rows else []
        for alike in grouped(rows, lambda row: (row.benchmark, row.backend, row.status)).values():
            for row in alike[:_MOST_LISTED]:
                lines.append(f"  {_name(row)}" + (f" ({row.status}: {row.reason})" if row.status != "ok" else ""))
            if more := alike[_MOST_LISTED:]:
                lines.append(f"  and {len(more):,} more of {more[0].benchmark} on {more[0].backend}")
    return lines


def _summary(found: Comparison, percent: float) -> list[str]:
    judged = [pair for pair in found.timed if pair.has_interval]
    lines = ["* derived, not measured"] if any(pair.a.derived or pair.b.derived for pair in found.timed) else []
    if any(pair.a.warning or pair.b.warning for pair in found.timed):
        lines.append(f"{MARK} the machine was busy or the samples unstable, so this time is in doubt")
    by_backend = grouped(judged, _backends)
    means = [("Geometric mean of B/A", judged)] if judged else []
    means += [(f"  {name}", pairs) for name, pairs in by_backend.items() if len(by_backend) > 1]
    for name, pairs in means:
        mean = intervals.geometric_mean([pair.ratio for pair in pairs])
        lines.append(f"{name}: {_ratio(mean.value)} (95%: {_interval(mean)}; {counted(len(pairs), 'row')})")
    if few := len(found.timed) - len(judged):
        lines.append(f"Not judged: {counted(few, 'row')} with under {intervals.FEWEST_SAMPLES} samples.")
    if found.untimed:
        lines.append(f"Timed in neither file: {counted(found.untimed, 'row')}.")
    if unsure := sum(pair.verdict == "maybe slower" for pair in judged):
        lines.append(f"Maybe slower: {counted(unsure, 'row')}. More --repeats would tell.")
    if found.broken:
        lines.append(f"FAILED: {counted(len(found.broken), 'row')} that had been ok, now wrong or failed.")
    if found.slower:
        lines.append(f"FAILED: {counted(len(found.slower), 'row')} slower by more than {percent:g}%.")
        worst = sorted(found.slower, key=lambda pair: -pair.ratio.mean)[:_MOST_LISTED]
        lines += [f"  {_ratio(pair.ratio.value)}x {_name(pair.b)}" for pair in worst]
    elif not found.broken:
        lines.append(f"Passed: no row is surely slower by more than {percent:g}%, and none has broken.")
    return lines
