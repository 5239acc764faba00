"""Runs a command's problems, with a progress bar, and shows and saves each one's rows as they come."""

import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fusedrnn.bench import machine
from fusedrnn.bench.backends import usual
from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.results.files import Writer
from fusedrnn.bench.results.records import Row, Run
from fusedrnn.bench.rows import Settings, blank_row, is_final
from fusedrnn.bench.runner import Runner, Wanted
from fusedrnn.cli.bench.options import Options
from fusedrnn.cli.bench.table import Table
from fusedrnn.cli.output import consoles

if TYPE_CHECKING:
    from fusedrnn.bench.allreduce import Leader

_OVERHEAD_FLOP = 1e10  # a part's fixed costs, as arithmetic, for the estimate of the time left


def run(
    benchmark: str,
    problems: Sequence[Problem],
    options: Options,
    twins: str = "",
    start: Callable[[Settings], "Leader"] | None = None,
    explain: bool = False,
) -> None:
    """Runs each problem in each of the precisions. Exits with 1 if a result was wrong or failed.

    Each back end that has the variant `twins` also runs as that. `explain` also prints errors and algorithms.
    """
    settings, (console, messages) = options.settings(benchmark), consoles()
    problems = [p for p in problems if options.max_gflop is None or p.forward_flop <= options.max_gflop * 1e9]
    if not (problems := [problem for problem in problems if set(problem.parts) & set(options.parts)]):
        raise ValueError("no problem is left to run: loosen --max-gflop, --mode, --part or --set")
    writer = Writer(options.output, options.resume, options.overwrite) if options.output else None
    entries = options.entries or usual({problem.kind for problem in problems})
    entries = list({e.name: e for entry in entries for e in (entry, *entry.twins(twins))}.values())

    runner = start(settings) if start else Runner(entries, settings, *options.precisions, problems=problems)
    with closing(runner):
        for name, (_, reason) in runner.absent.items():
            if options.entries or not runner.entries:
                raise ValueError(f"{name} cannot run: {reason}")
            messages.print(f"{name} is left out: {reason}", soft_wrap=True)
        command = shlex.join(["fusedrnn", *sys.argv[1:]])
        description = machine.describe(command, settings.threads, runner.libraries, runner.devices)
        earlier = {(row.case, row.backend): row for row in writer.earlier.rows if is_final(row)} if writer else {}
        if writer:
            _check_same_machine(writer.earlier.runs, description)
            if {run.machine.get("host") for run in writer.earlier.runs} - {None, description.machine["host"]}:
                messages.print("warning: this file was begun on another host with the same kind of CPU", soft_wrap=True)
            writer.start(description)
        names = [entry.name for entry in runner.entries]
        table = Table(console, description, names, explain or bool(options.precisions[1:]), options.precisions[0])

        def blanks(problem: Problem) -> list[Row]:
            parts = [part for part in problem.parts if part in options.parts]
            return [blank_row(settings, problem, part, entry) for part in parts for entry in runner.entries]

        def missing_rows(problem: Problem) -> Wanted:
            return [(row.part, row.backend) for row in blanks(problem) if (row.case, row.backend) not in earlier]

        forms = {problem: [replace(problem, precision=name) for name in options.precisions] for problem in problems}
        missing = {p: {form: wanted for form in forms[p] if (wanted := missing_rows(form))} for p in problems}
        try:
            with _progress(messages) as progress:
                task = progress.add_task("", total=sum(_cost(problem) for problem in problems if missing[problem]))
                for number, problem in enumerate(problems, 1):
                    if missing[problem]:
                        progress.update(task, description=f"{number}/{len(problems)}", refresh=True)
                        rows = runner.measure_together(missing[problem])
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
    if {"wrong", "failed"} & {*(row.status for row in table.rows), *(f.status for f in runner.absent.values())}:
        raise typer.Exit(1)


def _progress(console: Console) -> Progress:
    """The bar is drawn only between problems, since a thread that redrew it would disturb the timing."""
    columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left"))
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    return Progress(*columns, console=console, speed_estimate_period=1e9, **options)  # type: ignore[arg-type]


def _cost(problem: Problem) -> float:
    return sum(problem.flop(part) + 30 * problem.bytes(part) + _OVERHEAD_FLOP for part in problem.parts)


def _check_same_machine(earlier: Sequence[Run], now: Run) -> None:
    def facts(run: Run) -> dict[str, object]:
        gpu = {"GPU": run.devices["gpu"].name} if "gpu" in run.devices else {}
        cpu = {name: fact for name, fact in run.machine.items() if name in ("CPU", "extensions")}
        return {**cpu, "threads": run.threads, **gpu, **run.libraries}

    for run in earlier:
        for name, value in facts(run).items():
            if (new := facts(now).get(name, value)) != value:
                raise ValueError(f"--resume would mix unlike results: the file has {name} {value}, and this is {new}")
