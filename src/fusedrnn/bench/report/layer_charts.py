"""The charts of a network's time: by kind of layer, and layer by layer."""

from itertools import cycle

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fusedrnn.bench.report.canvas import COLOURS, INK, WIDTH, Canvas, shortened, tick_label
from fusedrnn.bench.report.layers import Breakdown, direction, seconds
from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import duration, grouped, problem_name

MOST_LAYERS = 20
_KINDS = ["conv", "linear", "batchnorm", "relu", "maxpool", "avgpool", "add"]
_PARTS = {"forward": "#27496d", "backward": "#c2571a", "backward_data": "#e8934a", "backward_weights": "#f3cd9c"}
_MOST_PANELS_ABREAST = 3


def kinds_chart(canvas: Canvas, breakdown: Breakdown) -> str:
    bars = grouped(breakdown.layers, lambda row: (row.backend, direction(row)))
    wholes = grouped(breakdown.wholes, lambda row: (row.backend, direction(row)))
    keys = sorted(bars | wholes, key=lambda key: (key[1] != "forward", canvas.backends.index(key[0])))
    chart = Figure((WIDTH, 0.7 + 0.28 * len(keys)), layout="constrained")
    axes = chart.subplots()
    kinds = dict.fromkeys([*_KINDS, *(row.layer for row in breakdown.layers)])
    _stack(axes, [bars.get(key, []) for key in keys], "layer", dict(zip(kinds, cycle(COLOURS))))
    if wholes:
        x, y = [seconds(rows) for rows in wholes.values()], [keys.index(key) for key in wholes]
        axes.scatter(x, y, marker="D", s=28, c=INK, edgecolors="white", label="whole network")
    for line, key in enumerate(keys):
        sums = {"layers": seconds(bars.get(key, [])), "whole": seconds(wholes.get(key, []))}
        text = ", ".join(f"{name} {duration(time)}" for name, time in sums.items() if time)
        axes.text(1.01, line, text, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(keys)), [f"{shortened(backend, 40)}, {way}" for backend, way in keys])
    axes.set_xlim(0, 1.03 * max(map(seconds, [*bars.values(), *wholes.values()])))
    chart.legend(loc="outside upper center", ncols=8, handlelength=1)
    return canvas.svg(chart, f"{breakdown.title}: time by kind of layer")


def layers_chart(canvas: Canvas, breakdown: Breakdown) -> str:
    """Draws the costliest layers, ranked by share of each back end's time, so that a slow one does not dominate."""
    backends = grouped(breakdown.layers, lambda row: row.backend)
    totals = {backend: seconds(rows) or 1 for backend, rows in backends.items()}
    layers = grouped(breakdown.layers, lambda row: (row.label, row.problem)).values()
    ranked = sorted(layers, key=lambda rows: -sum(seconds([row]) / totals[row.backend] for row in rows))[:MOST_LAYERS]
    names = [shortened(problem_name(rows[0]), 72) + f" (x{rows[0].count})" * (rows[0].count != 1) for rows in ranked]

    columns = min(len(backends), _MOST_PANELS_ABREAST)
    lines = -(-len(backends) // columns)
    chart = Figure((WIDTH, 0.3 + lines * (0.55 + 0.19 * len(ranked))), layout="constrained")
    grid = list(chart.subplots(lines, columns, sharey=True, squeeze=False).flat)
    handles: dict[str, Artist] = {}
    for axes, backend in zip(grid, backends, strict=False):
        _stack(axes, [[row for row in rows if row.backend == backend] for rows in ranked], "part", _PARTS, 6 // columns)
        axes.set_title(shortened(backend, 30))
        handles |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    for axes in grid[len(backends) :]:
        axes.remove()
    grid[0].set_yticks(range(len(names)), names)
    chart.legend(list(handles.values()), list(handles), loc="outside upper right", ncols=4, handlelength=1)
    return canvas.svg(chart, f"{breakdown.title}: time by layer")


def _stack(axes: Axes, bars: list[list[Row]], field: str, colours: dict[str, str], ticks: int = 7) -> None:
    ends = [0.0] * len(bars)
    for value, colour in colours.items():
        widths = [seconds([row for row in rows if getattr(row, field) == value]) for rows in bars]
        if any(widths):
            axes.barh(range(len(bars)), widths, 0.72, ends, color=colour, label=shortened(value.replace("_", " "), 20))
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.yaxis.grid(False)
    axes.xaxis.set_major_locator(MaxNLocator(ticks + 1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(value, "time")))
