"""`fusedrnn report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fusedrnn.bench.results.files import read
from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import group_name
from fusedrnn.cli.errors import plain_errors
from fusedrnn.runtime.files import write_atomically

# These are limited because drawing one takes thousands of times as long as reading its row.
_MOST_DRAWN: dict[str, tuple[int, Callable[[Row], object]]] = {
    "back ends": (100, lambda row: row.backend),
    "kinds of layer": (100, lambda row: row.layer),
    "groups of rows": (
        1000,
        lambda row: (group_name(row), row.device, row.threads, row.network and (row.network, row.shape.get("n"))),
    ),
}


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results: .jsonl, .csv or .tsv.")],
    output: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    baseline: Annotated[
        str, typer.Option(metavar="BACKEND", help="What speed-ups are relative to.", show_default="the first")
    ] = "",
    baseline_precision: Annotated[
        str, typer.Option(metavar="PRECISION", help="What other precisions are set against.", show_default="float32")
    ] = "",
) -> None:
    """Make one self-contained HTML page of benchmark results, with charts."""
    with plain_errors("report", ValueError):
        paths = list({path.resolve(): path for path in files}.values())
        names_differ = len({path.name for path in paths}) == len(paths)
        results = {path.name if names_differ else str(path): read(path) for path in paths}
        _check_output(output, paths)
        _check_variety([row for found in results.values() for row in found.rows])
        from fusedrnn.bench.report.page import render

        write_atomically(output, render(results, baseline, baseline_precision).encode())
    typer.echo(f"Wrote {output}", err=True)


def _check_variety(rows: list[Row]) -> None:
    for name, (most, key) in _MOST_DRAWN.items():
        if (count := len(set(map(key, rows)))) > most:
            raise ValueError(f"a report may have at most {most:,} {name}, got {count:,}")


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.exists() and any(map(output.samefile, inputs)):
        raise ValueError(f"--output {output} is one of the result files, which the page would replace")
    if output.suffix.lower() in (".jsonl", ".csv", ".tsv"):
        raise ValueError(f"--output {output} is named like a result file, but the report is an HTML page")
    if not output.parent.is_dir():
        raise ValueError(f"--output {output}: there is no folder {output.parent}")
