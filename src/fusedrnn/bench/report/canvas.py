"""What all charts share: their style, and their conversion to inline SVG."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import duration, figure, group_name, grouped, printable, problem_name

Point: TypeAlias = tuple[Row, float, float]

WIDTH = 11  # inches
INK = "#333333"
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#6a3d9a", "#8c6d31", "#777777", "#b5b800"]
_MARKERS = "osD^vPX<>"
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fusedrnn",  # the same rows give the same page
    "text.parse_math": False,  # a label may have dollar signs
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield


class Canvas:
    """A page has one canvas, so that a back end looks the same in every chart, and no id comes twice."""

    def __init__(self, rows: list[Row]) -> None:
        self.backends = list(dict.fromkeys(row.backend for row in rows))
        self._anchors = {id(row): f"row-{number}" for number, row in enumerate(rows)}
        self._rows = {self.anchor(row): row for row in rows}
        self._charts = 0

    def anchor(self, row: Row) -> str:
        return self._anchors[id(row)]

    def colour(self, backend: str) -> str:
        return COLOURS[self.backends.index(backend) % len(COLOURS)]

    def series(self, points: list[Point]) -> dict[str, list[Point]]:
        """Groups points by back end, in the page's order."""
        groups = grouped(points, lambda point: point[0].backend)
        return {backend: groups[backend] for backend in self.backends if backend in groups}

    def scatter(self, axes: Axes, points: list[Point], **style: Any) -> Artist:
        """Draws the points of one back end. Each links to its row of the table."""
        rows, x, y = zip(*points, strict=True)
        style.setdefault("marker", _MARKERS[self.backends.index(rows[0].backend) % len(_MARKERS)])
        dots = axes.scatter(x, y, color=self.colour(rows[0].backend), linewidths=0, zorder=3, **style)
        dots.set_urls([f"#{self.anchor(row)}" for row in rows])
        return dots

    def svg(self, chart: Figure, description: str) -> str:
        text = io.StringIO()
        chart.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        root = ElementTree.fromstring(text.getvalue())
        self._charts += 1
        for element in list(root.iter()):
            element.tag = element.tag.rpartition("}")[2]  # HTML has no namespaces
            element.attrib = {name.rpartition("}")[2]: value for name, value in element.items() if name != "target"}
            if element.tag == "a":
                ElementTree.SubElement(element, "title").text = _tip(self._rows[element.attrib["href"][1:]])
                continue
            for name in {"id", "href", "clip-path"} & element.attrib.keys():
                element.set(name, re.sub(r"^(url\(#|#|)", rf"\g<1>chart{self._charts}-", element.attrib[name]))
        for styles in root.findall("defs[style]"):  # its one rule would apply to the whole page
            root.remove(styles)
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": printable(description)}
        return re.sub(r">\s+<", "><", ElementTree.tostring(root, encoding="unicode"))


def panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = count if count <= 3 else 2 if count == 4 else 3 if count in (5, 6, 9) else 4
    lines = math.ceil(count / columns)
    chart = Figure((WIDTH, height * lines + 0.4), layout="constrained")
    grid = list(chart.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).flat)
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[:count]:
        axes.tick_params(labelbottom=True)
    return chart, grid[:count]


def log_scale(axes: Axes, name: str, values: list[float], label: str, most_ticks: int = 8) -> None:
    """`label` is a format such as `{}x`, or `time`."""
    margin = max((max(values) / min(values)) ** 0.05, 1.15)
    low, high = min(values) / margin, max(values) * margin
    axis = axes.xaxis if name == "x" else axes.yaxis
    axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in [(1, 1.1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)]:
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= most_ticks:
            break
    axis.set_major_locator(FixedLocator(ticks, nbins=most_ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(value, label)))


def tick_label(value: float, label: str) -> str:
    if not value:
        return "0"
    text = duration(value) if label == "time" else label.format(figure(value))
    return re.sub(r"\.0+(?!\d)|(\.\d*[1-9])0+(?!\d)", r"\1", text)


def shortened(text: str, most: int = 64) -> str:
    """Cuts out the middle of a long text: at spaces if that keeps enough, and never within a number."""
    text = printable(text)
    if len(text) <= most:
        return text
    for pattern in (r"\S+|\s", r"\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?|."):
        cuts = [0, *(piece.end() for piece in re.finditer(pattern, text))]
        end = max(cut for cut in cuts if cut <= most // 2)
        start = min(cut for cut in cuts if len(text) - cut <= most - end - len(" … "))
        if min(end, len(text) - start) >= most // 4:
            break
    return f"{text[:end].rstrip()} … {text[start:].lstrip()}"  # "c=64…" would look like the start of a number


def _tip(row: Row) -> str:
    time = duration(row.median or 0) + " (derived)" * bool(row.derived) + f" ({row.warning})" * bool(row.warning)
    rate = f", {figure(row.gflops)} {row.rate_unit}" if row.gflops else ""
    return "\n".join(
        [shortened(problem_name(row), 200), *map(printable, [group_name(row), f"{row.backend}: {time}{rate}"])]
    )
