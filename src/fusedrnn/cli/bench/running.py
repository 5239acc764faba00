"""Runs a command's problems, with a progress bar, and shows and saves each one's rows as they come."""

import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Protocol

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fusedrnn.bench import machine
from fusedrnn.bench.backends import Entry, usual
from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.results.files import Writer
from fusedrnn.bench.results.records import Device, Row, Run
from fusedrnn.bench.rows import Settings, blank_row, is_final
from fusedrnn.bench.runner import Runner, Wanted
from fusedrnn.bench.trial import Fault
from fusedrnn.cli.bench.options import Options
from fusedrnn.cli.bench.table import Table
from fusedrnn.cli.output import consoles

_FLOP_LIKE_THE_FIXED_COSTS = 1e10  # of one problem, for the estimate of the time left


class Measurer(Protocol):
    entries: list[Entry]
    absent: dict[str, Fault]
    libraries: dict[str, str]
    devices: dict[str, Device]

    def measure_together(self, problems: Mapping[Problem, Wanted]) -> list[Row]: ...

    def close(self) -> None: ...


def run(
    benchmark: str,
    problems: Sequence[Problem],
    options: Options,
    twins: str = "",
    start: Callable[[Settings], Measurer] | None = None,
    explain: bool = False,
) -> None:
    """Runs each problem in each of the precisions. Exits with 1 if a result was wrong or failed.

    `twins` is the variant that joins each back end that has it. `explain` also prints errors and algorithms.
    """
    settings, (console, messages) = options.settings(benchmark), consoles()
    problems = [p for p in problems if options.max_gflop is None or p.forward_flop <= options.max_gflop * 1e9]
    if not (problems := [problem for problem in problems if set(problem.parts) & set(options.parts)]):
        raise ValueError("no problem is left to run: loosen --max-gflop, --mode, --part or --set")
    writer = Writer(options.output, options.resume, options.overwrite) if options.output else None
    entries = options.entries or usual({problem.kind for problem in problems})
    entries = list({e.name: e for entry in entries for e in (entry, *entry.twins(twins))}.values())

    measurer = start(settings) if start else Runner(entries, settings, *options.precisions, problems=problems)
    with closing(measurer):
        for name, (_, reason) in measurer.absent.items():
            if options.entries or not measurer.entries:
                raise ValueError(f"{name} cannot run: {reason}")
            messages.print(f"{name} is left out: {reason}", soft_wrap=True)
        command = shlex.join(["fusedrnn", *sys.argv[1:]])
        description = machine.describe(command, settings.threads, measurer.libraries, measurer.devices)
        earlier = {(row.case, row.backend): row for row in writer.earlier.rows if is_final(row)} if writer else {}
        if writer:
            _check_same_machine(writer.earlier.runs, description)
            if {run.machine.get("host") for run in writer.earlier.runs} - {None, description.machine["host"]}:
                messages.print("warning: this file was begun on another host with the same kind of CPU", soft_wrap=True)
            writer.start(description)
        names = [entry.name for entry in measurer.entries]
        table = Table(console, description, names, explain or bool(options.precisions[1:]), options.precisions[0])

        def blanks(problem: Problem) -> list[Row]:
            parts = [part for part in problem.parts if part in options.parts]
            return [blank_row(settings, problem, part, entry) for part in parts for entry in measurer.entries]

        def lacks(problem: Problem) -> Wanted:
            return [
                (blank.part, blank.backend) for blank in blanks(problem) if (blank.case, blank.backend) not in earlier
            ]

        forms = {problem: [replace(problem, precision=name) for name in options.precisions] for problem in problems}
        lacking = {p: {form: wanted for form in forms[p] if (wanted := lacks(form))} for p in problems}
        try:
            with _progress(messages) as progress:
                task = progress.add_task("", total=sum(_cost(problem) for problem in problems if lacking[problem]))
                for number, problem in enumerate(problems, 1):
                    if lacking[problem]:
                        progress.update(task, description=f"{number}/{len(problems)}", refresh=True)
                        rows = measurer.measure_together(lacking[problem])
                        if writer:
                            writer.add(rows)
                        earlier |= {(row.case, row.backend): row for row in rows}
                        progress.advance(task, _cost(problem))
                    progress.stop()  # the table may go to the same terminal
                    table.add([earlier[b.case, b.backend] for form in forms[problem] for b in blanks(form)])
                    progress.start()
        except KeyboardInterrupt:
            table.finish()
            messages.print("Interrupted." + " Finished problems are saved, and --resume goes on." * bool(writer))
            raise typer.Exit(130) from None
    table.finish()
    if {"wrong", "failed"} & {*(row.status for row in table.rows), *(f.status for f in measurer.absent.values())}:
        raise typer.Exit(1)


def _progress(console: Console) -> Progress:
    """It is drawn only between problems: a thread that redrew it would disturb them."""
    columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left"))
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    return Progress(*columns, console=console, speed_estimate_period=1e9, **options)  # type: ignore[arg-type]


def _cost(problem: Problem) -> float:
    return sum(problem.flop(part) + 30 * problem.bytes(part) + _FLOP_LIKE_THE_FIXED_COSTS for part in problem.parts)


def _check_same_machine(earlier: Sequence[Run], now: Run) -> None:
    def facts(run: Run) -> dict[str, object]:
        gpu = {"GPU": run.devices["gpu"].name} if "gpu" in run.devices else {}
        cpu = {name: fact for name, fact in run.machine.items() if name in ("CPU", "extensions")}
        return {**cpu, "threads": run.threads, **gpu, **run.libraries}

    for run in earlier:
        for name, value in facts(run).items():
            if (new := facts(now).get(name, value)) != value:
                raise ValueError(f"--resume would mix unlike results: the file has {name} {value}, and this is {new}")
