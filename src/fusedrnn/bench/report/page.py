"""Computes the report's contents, and fills its template."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial

import jinja2

from fusedrnn.bench.report import charts, layer_charts
from fusedrnn.bench.report.canvas import Canvas, house_style
from fusedrnn.bench.report.layers import breakdowns
from fusedrnn.bench.report.roofline import rooflines
from fusedrnn.bench.report.sources import is_named, machine_names, machine_of, qualified
from fusedrnn.bench.report.speedups import groups, precision_groups
from fusedrnn.bench.results import words
from fusedrnn.bench.results.doubts import MARK, doubts
from fusedrnn.bench.results.records import Results, Row, Run
from fusedrnn.bench.results.words import grouped

_UNITS = {"c": "°C", "percent": "%", "rpm": "rpm", "mhz": "MHz", "w": "W"}


def render(files: Mapping[str, Results], baseline: str = "", baseline_precision: str = "") -> str:
    """Returns the page's HTML. The keys of `files` are the names that it shows."""
    files = qualified(files)
    rows = [row for results in files.values() for row in results.rows]
    if not rows:
        raise ValueError(f"there are no rows in {', '.join(files)}")
    canvas, timed = Canvas(rows), {row.backend for row in rows if row.samples}
    if baseline and not any(is_named(backend, baseline) for backend in canvas.backends):
        raise ValueError(f"--baseline must be one of {', '.join(canvas.backends)}, not '{baseline}'")

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {name: getattr(words, name) for name in ["counted", "duration", "group_name", "problem_name"]}
    templates.filters["figure"] = lambda value, unit="": "" if value is None else words.figure(value) + unit
    templates.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
    with house_style():
        return templates.get_template("page.html").render(
            speed_chart=partial(charts.speed_chart, canvas),
            roofline_chart=partial(charts.roofline_chart, canvas),
            kinds_chart=partial(layer_charts.kinds_chart, canvas),
            layers_chart=partial(layer_charts.layers_chart, canvas),
            files=files,
            canvas=canvas,
            statuses=Counter(row.status for row in rows),
            timed_backends=[backend for backend in canvas.backends if backend in timed],
            benchmarks=list(dict.fromkeys(row.benchmark for row in rows)),
            machines=_machines(files),
            groups=groups(rows, baseline),
            precision_groups=precision_groups(rows, baseline_precision),
            doubts=[(name, doubt) for name, results in files.items() for doubt in doubts(results.rows)],
            mark=MARK,
            is_named=is_named,
            rooflines=rooflines(files.values()),
            breakdowns=breakdowns(rows),
            faults=_faults(rows),
            most_layers=layer_charts.MOST_LAYERS,
        )


def _machines(files: Mapping[str, Results]) -> list[dict[str, object]]:
    """Runs on the same machine are described once."""
    runs = [(name, run) for name, results in files.items() for run in results.runs]
    names, machines = machine_names(files), list[dict[str, object]]()
    for members in grouped(runs, lambda pair: machine_of(pair[1])).values():
        alike = [run for _, run in members]
        rows = [row for name in dict(members) for row in files[name].rows]
        versions = grouped(dict.fromkeys(pair for run in alike for pair in run.libraries.items()), lambda pair: pair[0])
        libraries = {name: ", ".join(version for _, version in pairs) for name, pairs in versions.items()}
        machine, own = names[members[0][0]], ", ".join(dict(members))
        title = own if machine in ("", *files) else f"{machine}: {own}"
        facts, sensors = alike[0].machine, _sensors(alike, rows)
        machines.append({"title": title, "runs": members, "facts": facts, "libraries": libraries, "sensors": sensors})
    return machines


def _sensors(runs: list[Run], rows: list[Row]) -> list[tuple[str, ...]]:
    """Returns each sensor's name, and its first, lowest and highest reading."""
    records: list[Run | Row] = [*runs, *rows]
    readings = [
        (device, key, value)
        for record in records
        for device, values in record.sensors.items()
        for key, value in values.items()
    ]
    lines = []
    for (device, key), members in grouped(readings, lambda reading: reading[:2]).items():
        values = [value for _, _, value in members]
        name, _, unit = key.rpartition("_")
        figures = (
            f"{value:g} {_UNITS.get(unit, unit) * bool(name)}" for value in (values[0], min(values), max(values))
        )
        lines.append((f"{device}: {name.replace('_', ' ') or key}", *figures))
    return lines


def _faults(rows: list[Row]) -> list[list[Row]]:
    """Groups the untimed rows by reason, whatever the numbers in it. The gravest come first."""
    alike = grouped(
        (row for row in rows if row.status != "ok"),
        lambda row: (row.status, row.backend, re.sub(r"\b\d[\d.,]*(e[+-]?\d+)?", "", row.reason)),
    )
    return sorted(alike.values(), key=lambda rows: (["wrong", "failed", "skipped"].index(rows[0].status), -len(rows)))
