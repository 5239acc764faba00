"""`fusedrnn bench`."""

import statistics
from collections.abc import Sequence

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import fusedrnn
from fusedrnn.bench import tour
from fusedrnn.bench.contenders import NATIVE, PEERS, REFERENCE
from fusedrnn.bench.isolation import ContenderError
from fusedrnn.cli.bench_model import model
from fusedrnn.cli.info import cpu_name
from fusedrnn.kernels.peak import peak_gflops

_LEGEND = """Each x is that library's time over ours; every result was checked first.
Inference uses a frozen layer. Training is forward and all gradients.
GFLOP/s counts the input and recurrent products, three times in training."""


app = typer.Typer()
app.command()(model)


@app.callback(invoke_without_command=True)
def bench(context: typer.Context) -> None:
    """Time GRU and LSTM on a few shapes, beside unfused NumPy and the peers that are installed."""
    if context.invoked_subcommand:
        return
    console, errors = (Console(markup=False, highlight=False, stderr=stderr) for stderr in (False, True))
    threads, peers = fusedrnn.get_num_threads(), [peer for peer in PEERS if peer.installed]
    results, peak = [], 0.0
    running = tour.run(tour.PROBLEMS, [NATIVE, *peers], threads)
    try:
        for result in track(
            running, "Checking and timing", len(tour.PROBLEMS), console=errors, transient=True, refresh_per_second=1
        ):
            results.append(result)
            peak = max(peak, peak_gflops(threads))
    except ContenderError as error:
        errors.print(f"fusedrnn: the benchmark stopped: {error}")
        raise typer.Exit(1) from None

    console.print(f"{cpu_name()}\nfloat32, threads: {threads}, measured FMA peak: {peak:.0f} GFLOP/s")
    console.print(_table(results, [REFERENCE.name, *(peer.name for peer in peers)], peak))
    console.print(_LEGEND)
    if missing := [peer.name for peer in PEERS if peer not in peers]:
        console.print(f"Not installed: {', '.join(missing)}. The extra `peers` adds them.")
    for result in results:
        for name, fault in result.faults.items():
            errors.print(f"{name} failed on {result.problem.cell}, {result.problem.label}: {fault}")
    if any(NATIVE.name in result.faults for result in results):
        raise typer.Exit(1)


def _table(results: Sequence[tour.Result], rivals: Sequence[str], peak: float) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("")
    table.add_column("")
    for heading in ["T,N,H", "ms", "GFLOP/s", "of\npeak", *(name.replace(" ", "\n") for name in rivals)]:
        table.add_column(heading, justify="right")
    mode = None
    for result in results:
        problem, figures = result.problem, ["failed"]
        if problem.training != mode:
            mode = problem.training
            table.add_row("", "training" if mode else "inference", style="bold")
        if NATIVE.name in result.seconds:
            seconds = statistics.median(result.seconds[NATIVE.name])
            rate = problem.gflop / seconds
            figures = [f"{seconds * 1e3:.{2 if seconds < 0.1 else 0}f}", f"{rate:.0f}", f"{rate / peak:.0%}"]
            for name in rivals:
                missing = "failed" if name in result.faults else "-"
                figures.append(
                    f"{tour.speed_up(result.seconds, NATIVE.name, name):.2f}x" if name in result.seconds else missing
                )
        table.add_row(problem.cell, problem.label, f"{problem.steps},{problem.batch},{problem.width}", *figures)
    return table
