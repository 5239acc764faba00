"""The charts of speed: speed-ups, and the roofline."""

from collections.abc import Callable

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedrnn.bench.report.canvas import INK, WIDTH, Canvas, log_scale, panels, shortened
from fusedrnn.bench.report.roofline import Roofline
from fusedrnn.bench.report.speedups import Group
from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import figure, problem_name

MOST_NAMED_PROBLEMS = 36
_MOST_POINTS_IN_A_PANEL = 150


def speed_chart(canvas: Canvas, group: Group) -> str:
    """Draws the speed-ups. Without a baseline it draws each problem's rate, or else its time."""
    rows = [row for rows in group.cases.values() for row in rows.values()]
    measure: Callable[[Row], float | None]
    if group.baseline:
        rows = [row for row in rows if row.backend != group.baseline]
        measure, title, ticks = group.speed_up, f"speed-up over {shortened(group.baseline, 40)}", "{}x"
    elif all(map(group.rate, rows)):
        measure, title, ticks = group.rate, group.unit, "{}"
    else:
        measure, title, ticks = (lambda row: row.median), "time of a call", "time"
    points = [(row, value) for row in rows if (value := measure(row))]
    if len(points) < 2:  # the table above it says as much
        return ""
    draw = _by_name if len({row.case for row, _ in points}) <= MOST_NAMED_PROBLEMS else _by_time
    return canvas.svg(draw(canvas, group, points, title, ticks), f"{group.title}: {title}")


def _by_name(canvas: Canvas, group: Group, points: list[tuple[Row, float]], title: str, ticks: str) -> Figure:
    """Draws a line for each problem. Back ends are set a little apart on it, so that equal ones both show."""
    cases = list(dict.fromkeys(row.case for row, _ in points))
    series = canvas.series([(row, value, cases.index(row.case)) for row, value in points])
    pitch = 0.2 + 0.015 * min(len(series), 8)
    chart = Figure((WIDTH, 0.8 + pitch * len(cases)), layout="constrained")
    axes, handles = chart.subplots(), []
    for index, members in enumerate(series.values()):
        shift = (index - (len(series) - 1) / 2) * min(0.15, 0.65 / len(series))
        handles.append(canvas.scatter(axes, [(row, x, y + shift) for row, x, y in members], s=36))
    for summary in group.summaries:
        if summary.mean and summary.backend in series:
            axes.axvline(summary.mean, color=canvas.colour(summary.backend), linewidth=0.8, linestyle="--")
    for line in range(0, len(cases), 2):
        axes.axhspan(line - 0.5, line + 0.5, color="#f5f6f8", linewidth=0, zorder=0)
    if group.baseline:
        axes.axvline(1, color=INK, linewidth=1)
    log_scale(axes, "x", [value for _, value in points] + [1] * bool(group.baseline), ticks, most_ticks=10)
    axes.set_yticks(range(len(cases)), [shortened(problem_name(case), 80) for case in cases])
    axes.set(ylim=(len(cases) - 0.5, -0.5), xlabel=title)
    axes.yaxis.grid(False)
    _legend(chart, handles, list(series))
    return chart


def _by_time(canvas: Canvas, group: Group, points: list[tuple[Row, float]], title: str, ticks: str) -> Figure:
    """Draws a panel for each back end, with problems placed by their time, when they are too many to name."""
    placed = [(row, (group.base(row) or row).median or 0, value) for row, value in points]
    series = canvas.series(placed)
    means = {summary.backend: summary.mean for summary in group.summaries}
    chart, grid = panels(len(series), 2.8 if len(series) <= 3 else 2.2)
    for axes, (backend, members) in zip(grid, series.items(), strict=True):
        canvas.scatter(axes, members, s=14, alpha=0.7, marker="o")
        if mean := means[backend]:
            axes.axhline(1, color=INK, linewidth=1)
            axes.axhline(mean, color=canvas.colour(backend), linewidth=1, linestyle="--")
        axes.set_title(shortened(backend, 28) + (f": {figure(mean)}x" if mean else ""))
    log_scale(grid[0], "x", [x for _, x, _ in placed], "time", most_ticks=4 if len(series) > 2 else 8)
    log_scale(grid[0], "y", [y for _, _, y in placed] + [1] * bool(group.baseline), ticks)
    chart.supxlabel("time of a call" + f" with {shortened(group.baseline)}" * bool(group.baseline), size="medium")
    chart.supylabel(title, size="medium")
    return chart


def roofline_chart(canvas: Canvas, roofline: Roofline) -> str:
    points = [(row, row.flop / row.bytes, row.gflops or 0) for row in roofline.rows]
    series = canvas.series(points)
    apart = len(points) > _MOST_POINTS_IN_A_PANEL and len(series) > 1
    chart, grid = panels(len(series), 2.6) if apart else panels(1, 4)
    style = {"s": 12, "alpha": 0.6, "marker": "o"} if apart else {"s": 26, "alpha": 0.8}
    handles = [canvas.scatter(grid[index * apart], members, **style) for index, members in enumerate(series.values())]
    peak, bandwidth = roofline.roof.peak_gflops or 0, roofline.roof.gigabytes_per_second or 0
    ridge = [peak / bandwidth / 2, peak / bandwidth * 2] if peak and bandwidth else []
    log_scale(grid[0], "x", [x for _, x, _ in points] + ridge, "{}", most_ticks=6 if apart else 12)
    log_scale(grid[0], "y", [y for _, _, y in points] + [peak * 1.1] * bool(peak), "{}")
    for axes, backend in zip(grid, series, strict=False):
        _draw_roof(axes, peak, bandwidth, "" if apart else f"{figure(peak)} {roofline.unit}")
        axes.set_title(shortened(backend, 36) * apart)
    if not apart:
        _legend(chart, handles, list(series))
    chart.supxlabel("operations for each byte of operands and results", size="medium")
    chart.supylabel(roofline.unit, size="medium")
    return canvas.svg(chart, f"Roofline of {roofline.title}")


def _draw_roof(axes: Axes, peak: float, bandwidth: float, label: str) -> None:
    left, right = axes.get_xlim()
    ridge = peak / bandwidth if peak and bandwidth else left if peak else right
    if bandwidth:
        axes.plot([left, ridge], [left * bandwidth, ridge * bandwidth], color=INK, linewidth=1.2)
    if peak:
        axes.plot([ridge, right], [peak, peak], color=INK, linewidth=1.2)
    if peak and label:
        axes.annotate(label, (right, peak), (-2, 3), textcoords="offset points", ha="right")


def _legend(chart: Figure, handles: list[Artist], backends: list[str]) -> None:
    names = [shortened(backend, 40) for backend in backends]
    chart.legend(handles, names, loc="outside upper right", ncols=120 // (max(map(len, names)) + 4), handletextpad=0.1)
