"""`fusedrnn bench model`."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.progress import track
from rich.table import Table

import fusedrnn
from fusedrnn.backends import backend_name
from fusedrnn.bench.results.doubts import MARK
from fusedrnn.bench.results.ratios import speed_up
from fusedrnn.bench.results.words import printable
from fusedrnn.cli.bench.table import warn
from fusedrnn.cli.errors import plain_errors
from fusedrnn.cli.output import compact_table, consoles

if TYPE_CHECKING:
    from fusedrnn.bench.model.comparison import Outcome
    from fusedrnn.onnx.placing import Placement

_LEGEND = """Each node ran alone, with its own weights, on random inputs and states.
T and N are the model's own where known, and otherwise --steps and --batch-size.
The difference is the largest, over the largest value. Ours is a frozen layer."""


def model(
    file: Annotated[Path, typer.Argument(help="An ONNX model.")],
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences in a call, where the model leaves that open.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="Steps in a call, where the model leaves that open.")] = 100,
    precision: Annotated[Literal["float32", "float16", "int8"], typer.Option(help="Of our weights.")] = "float32",
    move: Annotated[
        Literal["auto", "all"],
        typer.Option(help="Nodes that move in the whole model: those that pay, or all that can."),
    ] = "auto",
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,576", help="The shape of one of the model's inputs.")
    ] = None,
    value: Annotated[
        list[str] | None, typer.Option(metavar="NAME=16000", help="A number that fills an input, or a .npy file.")
    ] = None,
) -> None:
    """Time each RNN, GRU and LSTM node of a model, and the whole model, beside ONNX Runtime."""
    console, errors = consoles()
    with plain_errors("onnx", ValueError):
        if not find_spec("onnxruntime"):
            raise ModuleNotFoundError(name="onnxruntime")
        from fusedrnn.bench.model.comparison import Comparison
        from fusedrnn.bench.model.feeds import FeedOptions

        backend, threads = backend_name(None), fusedrnn.get_num_threads()
        options = FeedOptions(steps, batch_size, shape or (), value or ())
        comparison = Comparison(file, options, backend, threads, precision, move)
        outcomes = list(track(comparison, "Checking and timing", console=errors, transient=True, auto_refresh=False))

    extents = {outcome.extent for outcome in outcomes} - {""}
    title = ", ".join([*(extents if len(extents) == 1 else ()), precision, f"threads: {threads}"])
    table = _table(outcomes if comparison.left_out else outcomes[:-1], backend, len(extents) > 1)
    console.print(title, table, _LEGEND, "", sep="\n")
    if comparison.left_out:
        lines = [f"The whole model was not run: {comparison.left_out}"]
    else:
        lines = _whole(outcomes[-1], comparison.placements)
    for line in (*lines, *(f"{outcome.name}: {outcome.note}" for outcome in outcomes if outcome.note)):
        console.print(printable(line), soft_wrap=True)
    warn(console, (row for outcome in outcomes for row in outcome.rows))
    for outcome in outcomes:
        if outcome.fault:
            errors.print(printable(f"{outcome.name}: {outcome.fault}"), soft_wrap=True)
    if any(outcome.fault for outcome in outcomes):
        raise typer.Exit(1)


def _table(outcomes: Sequence["Outcome"], backend: str, with_extents: bool) -> Table:
    table = compact_table()
    table.add_column("node", overflow="fold")
    table.add_column("input>hidden", no_wrap=True)
    for heading in ["difference", f"{backend}\nµs", "ONNX Runtime\nµs", "gain"]:
        table.add_column(heading, justify="right", no_wrap=True)
    for outcome in outcomes:
        description = f"{outcome.description}\n{outcome.extent}".strip() if with_extents else outcome.description
        table.add_row(printable(outcome.name), description, *_figures(outcome) or ["failed"])
    return table


def _whole(outcome: "Outcome", placements: Mapping[str, "Placement"]) -> list[str]:
    groups: dict[str, list[str]] = {"moved": []}
    for name, placement in placements.items():
        groups.setdefault("moved" if placement.moved else f"stayed, as {placement.reason}", []).append(name)
    figures = _figures(outcome)
    result = "difference {}, ours {} µs, ONNX Runtime {} µs, gain {}".format(*figures) if figures else "failed"
    lines = [f"{title}: {', '.join(names) or 'none'}" for title, names in groups.items()]
    return [f"The whole model, on {outcome.description}:", *(f"  {line}" for line in (*lines, result))]


def _figures(outcome: "Outcome") -> list[str]:
    if not outcome.rows:
        return []
    times = (f"{(row.median or 0) * 1e6:,.1f}{MARK * bool(row.warning)}" for row in outcome.rows)
    return [f"{outcome.rows[0].error:.0e}", *times, f"{speed_up(*outcome.rows):.2f}x"]
