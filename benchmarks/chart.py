"""Draws the README's chart. Needs matplotlib.

fusedrnn bench rnn --set everyday --part forward,backward --repeats 13 \\
    --backend native,native-torch,torch,onednn,onnxruntime,openvino --output everyday.jsonl
python benchmarks/chart.py everyday.jsonl docs/speed.svg
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedrnn.bench.report.canvas import COLOURS, house_style, log_scale
from fusedrnn.bench.results.files import read
from fusedrnn.bench.results.ratios import by_case, speed_up
from fusedrnn.bench.results.records import Results, Row
from fusedrnn.bench.results.summary import WHOLE_STEP, with_whole_steps
from fusedrnn.bench.results.words import figure

Sizes = tuple[int, ...]  # T, N and H
SpeedUps = dict[str, dict[Sizes, float]]  # by cell

_CELLS = ("gru", "lstm")
_PEERS = {"torch": "PyTorch", "onednn": "oneDNN", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


class Panel(NamedTuple):
    title: str
    mode: str
    part: str
    rivals: Sequence[str]


_PANELS = [
    Panel("Inference, over the fastest peer", "inference", "forward", list(_PEERS)),
    Panel("Training, over PyTorch", "training", WHOLE_STEP, ["torch"]),
]


def speed_ups(rows: list[Row], panel: Panel) -> SpeedUps:
    found: SpeedUps = {cell: {} for cell in _CELLS}
    for case, timed in by_case(with_whole_steps(rows)).items():
        ours, rivals = timed.get("native"), [timed[name] for name in panel.rivals if name in timed]
        wanted = (case.benchmark, case.precision, case.mode, case.part) == ("rnn", "float32", panel.mode, panel.part)
        if wanted and ours and rivals and ours.shape["cell"] in found:
            sizes = tuple(int(ours.shape[name]) for name in ("timesteps", "batch", "hidden"))
            found[str(ours.shape["cell"])][sizes] = min(speed_up(ours, rival) for rival in rivals)
    if not any(found.values()):
        raise ValueError(f"the file has no GRU or LSTM in {panel.mode} on both native and {' or '.join(panel.rivals)}")
    return found


def draw_bars(axes: Axes, found: SpeedUps, shapes: list[Sizes]) -> None:
    """From 1 on a logarithmic scale, so that a loss points left and is as long as the same gain."""
    for index, (cell, ratios) in enumerate(found.items()):
        places = [shapes.index(sizes) + 0.4 * index - 0.2 for sizes in ratios]
        axes.barh(places, [r - 1 for r in ratios.values()], 0.36, left=1, color=COLOURS[index], label=cell.upper())
        for place, ratio in zip(places, ratios.values(), strict=True):
            axes.annotate(
                figure(ratio), (max(ratio, 1), place), (3, 0), textcoords="offset points", va="center_baseline"
            )
    every = [ratio for ratios in found.values() for ratio in ratios.values()]
    log_scale(axes, "x", [min(1, *every), max(1.5, *every) ** 1.1], "{}x", most_ticks=6)
    axes.set_xlim(left=min(1, *every) * 0.99)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.grid(False, axis="y")
    axes.spines[:].set_visible(False)


def chart(results: Results) -> Figure:
    found = [speed_ups(results.rows, panel) for panel in _PANELS]
    shapes = sorted({sizes for panel in found for cell in panel.values() for sizes in cell}, key=lambda s: s[::-1])
    picture = Figure((7.2, 1.2 + 0.34 * len(shapes)), layout="constrained")
    every_axes = picture.subplots(1, len(_PANELS), sharey=True)
    for axes, panel, ratios in zip(every_axes, _PANELS, found, strict=True):
        draw_bars(axes, ratios, shapes)
        axes.set_title(panel.title, loc="left", fontweight="bold")
    every_axes[0].set_yticks(range(len(shapes)), [f"H={h}, N={n}, T={t}" for t, n, h in shapes])
    every_axes[0].set_ylim(len(shapes) - 0.5, -0.5)
    picture.legend(
        *every_axes[0].get_legend_handles_labels(),
        loc="upper left",
        ncols=2,
        handlelength=0.8,
        columnspacing=1,
        handletextpad=0.4,
    )
    run, timed = results.runs[0], {row.backend for row in results.rows if row.status == "ok"}
    peers = ", ".join(title for name, title in _PEERS.items() if name in timed)
    note = f"fusedrnn's speed-up in float32, for H units, N sequences and T steps. The peers: {peers}."
    machine = f"{run.devices['cpu'].name}, threads: {run.threads}. Each panel has its own logarithmic scale."
    picture.supxlabel(f"{note}\n{machine}", fontsize=7.5, color="#555555")
    return picture


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="an SVG file to write")
    paths = parser.parse_args(arguments)
    with house_style():
        try:
            picture = chart(read(paths.results))
        except ValueError as error:
            parser.error(str(error))
        # Its own white ground keeps it readable on a dark page.
        picture.savefig(paths.picture, format="svg", facecolor="white", metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
