"""The page is self-contained, its sums are right, and users' text stays text."""

import math
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from fusedrnn.bench.report.canvas import shortened
from fusedrnn.bench.report.layers import breakdowns, seconds
from fusedrnn.bench.report.page import render
from fusedrnn.bench.report.roofline import rooflines
from fusedrnn.bench.report.sources import qualified
from fusedrnn.bench.report.speedups import groups, precision_groups
from fusedrnn.bench.results.files import Writer
from fusedrnn.bench.results.records import Device, Results, Row, Run
from fusedrnn.cli.main import app

LABEL = "<script>&$a^$ 日本"
RUN = Run("2026-01-02", LABEL, 1, {"cpu": LABEL}, {"numpy": "2.4"}, {"cpu": Device("Zen", 100, "FMA", 20)})


def row(problem="m=1", backend="numpy", seconds=1.0, **fields):
    return replace(Row("gemm", "", problem, "training", "float32", "forward", backend, samples=(seconds,)), **fields)


def layer(kind, part, seconds, batch=16, **fields):
    return row(
        kind, "torch", seconds, benchmark="resnet", network="net", layer=kind, part=part, shape={"n": batch}, **fields
    )


def skipped(problem, backend, reason=""):
    return row(problem, backend, status="skipped", samples=(), reason=reason)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.attributes, self.texts = html, [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def page():
    rows = [
        row(f"m={m}", name, time, flop=m, bytes=1) for m in range(1, 41) for name, time in [("numpy", 2), ("torch", 1)]
    ]
    rows += [skipped(f"m={m}", "onednn", f"it needs {m}.5 GB") for m in range(200)]
    rows += [
        row(benchmark="allreduce", label=f"{LABEL}\0{size}", bytes=size * 10**9, derived="a sum") for size in (1, 7)
    ]
    rows += [row(backend="cuda", status="wrong", samples=(), reason=LABEL, error=math.nan)]
    rows += [layer("conv", "forward", 0.25, count=3, sensors={"cpu": {"temperature_c": 61}}), layer("", "forward", 0.5)]
    return Page(render({"a.csv": Results([RUN], rows)}))


def test_the_page_needs_nothing_else(page):
    ids = [value for name, value in page.attributes if name == "id"]
    links = [value for name, value in page.attributes if name in ("href", "src")] + re.findall(
        r"url\((.*?)\)", page.html
    )
    assert page.tags.count("svg") == 5
    assert len(ids) == len(set(ids))
    assert set(links) <= {f"#{name}" for name in ids}
    assert "://" not in page.html


def test_labels_stay_text(page):
    assert "script" not in page.tags
    assert re.search(r"<text [^>]*>&lt;script&gt;&amp;\$a\^\$ 日本\?7: m=1</text>", page.html)
    assert f"cuda , 1 row: {LABEL}" in page.text


@pytest.mark.parametrize(
    "said",
    [
        "torch: 2.00x",
        "7.00 GB/s",
        "1.00 s †",
        "onednn , 200 rows, such as: it needs 0.5 GB",
        "Peak: 100 GFLOP/s (FMA). Memory: 20.0 GB/s.",
        "layers 750 ms, whole 500 ms",
        "cpu: temperature 61 °C",
    ],
)
def test_the_page_says(page, said):
    assert said in page.text


def test_speed_ups_are_over_a_baseline_that_ran():
    rows = [skipped("a", "native"), row("a", "numpy", 8), row("a", "torch", 1), row("b", "numpy", 1)]
    rows += [row("b", "torch", 2), row("c", "torch", 1)]
    for wanted, means, left_out in [("", [1, 2], 1), ("native", [1, 2], 1), ("torch", [0.5, 1], 0)]:
        (group,) = groups(rows, wanted)
        assert [summary.mean for summary in group.summaries] == pytest.approx(means)
        assert group.left_out == left_out


def test_no_time_of_a_layer_counts_twice():
    rows = [layer("conv", part, 1, count=3) for part in ["forward", "backward_data", "backward_weights"]]
    rows += [layer("linear", part, 10) for part in ["backward", "backward_data", "backward_weights"]]
    rows += [layer("", "forward", 100), layer("relu", "forward", 1, status="failed", samples=())]
    first, other_batch = breakdowns([*rows, layer("conv", "forward", 1000, batch=32)])
    assert (seconds(first.layers), seconds(first.wholes), first.untimed) == (19, 100, rows[-1:])
    assert seconds(other_batch.layers) == 1000


def test_the_page_says_which_layers_of_a_network_are_ours(page):
    rows = [replace(layer(kind, "forward", 0.5), backend="native") for kind in ("", "relu")]
    said = "On native, only convolutions and linear layers are fusedrnn's. PyTorch does the other layers."
    assert Page(render({"a.csv": Results([RUN], rows)})).text.count(said) == 3
    assert "PyTorch does" not in page.text + render({"a.csv": Results([RUN], [row(backend="native")])})


def test_each_precision_has_its_own_roof():
    half = replace(RUN, devices={"cpu": Device("Zen", 400, "dot products", 20)})
    peaks = {"float32": 100, "bfloat16": 400, "int8": None}
    rows = [row(precision=name, peak_gflops=peak, flop=1, bytes=1) for name, peak in peaks.items()]
    assert [each.roof.peak_gflops for each in rooflines([Results([RUN, half], rows)])] == [100, 400, None]


def test_a_row_that_chose_one_thread_stays_under_its_runs_roof():
    rows = [row(threads=threads, peak_gflops=100, flop=1, bytes=1) for threads in (1, 4)]
    assert [each.title for each in rooflines([Results([replace(RUN, threads=4)], rows)])] == ["Zen, float32, 4 threads"]


def test_a_back_end_in_two_files_is_told_apart():
    files = qualified({"a": Results([], [row(), row("m=2", "torch")]), "b": Results([], [row(), row("m=3", "torch")])})
    assert [each.backend for _, rows in files.values() for each in rows] == ["numpy (a)", "torch", "numpy (b)", "torch"]


def on(host, peak, *rows):
    run = replace(RUN, machine={"CPU": "AMD EPYC", "host": host}, devices={"cpu": Device("AMD EPYC", peak, "FMA", 20)})
    return Results([run], [replace(each, peak_gflops=peak, flop=1, bytes=1) for each in rows])


def test_machines_that_share_a_name_are_told_apart():
    files = {"a": on("1", 100, row()), "b": on("2", 200, row("m=2")), "c": on("2", 210, row("m=3"))}
    text = Page(render(files)).text
    assert "AMD EPYC (a), float32, 1 thread Peak: 100 GFLOP/s" in text
    assert "AMD EPYC (machine 2), float32, 1 thread Peak: 210 GFLOP/s" in text
    assert (text.count("Peak:"), text.count("machine 2: b, c")) == (2, 1)
    assert [rows[0].backend for _, rows in qualified(files).values()] == ["numpy (a)", *["numpy (machine 2)"] * 2]


def test_integers_count_in_operations():
    rows = [row(name, precision="int8", peak_gflops=400, peak_rule="VNNI", flop=1e9, bytes=1) for name in "ab"]
    page = Page(render({"a": Results([RUN], rows)}))
    assert "Peak: 400 GOP/s (VNNI)" in page.text
    assert "FLOP" not in page.text


def test_a_precision_is_set_against_the_same_back_end_in_another():
    rows = [row(problem, "numpy", time, precision="int8") for problem, time in [("a", 1), ("b", 4), ("c", 9)]]
    rows += [row("a", "torch", 6, precision="int8", error=0.02), row("a", "torch", 3), row("a", "cuda", 5)]
    rows += [row("a", "numpy", 8), row("b", "numpy", 8), skipped("c", "numpy")]
    for baseline, means in {"": [4, 0.5], "int8": [0.25, 2]}.items():
        (group,) = precision_groups(rows, baseline)
        assert [each.mean for each in sorted(group.summaries)] == pytest.approx(means)
    text = Page(render({"a": Results([RUN], rows[:4]), "b": Results([RUN], rows[4:])})).text
    assert "int8 over float32, forward" in text
    assert "numpy 2 4.00x 2.00x 8.00x torch 1 0.500x 0.500x 0.500x 2.0e-02" in text
    with pytest.raises(ValueError, match="must be one of int8, float32, not 'int4'"):
        precision_groups(rows, "int4")


def test_the_page_warns_of_times_that_are_in_doubt(page):
    rows = [row(cpus=2, other_load=1.3), row("m=2", samples=(1, 2, 3)), row("m=3")]
    text = Page(render({"a.csv": Results([RUN], rows)})).text
    for said in [
        "in a.csv, the machine was busy during 1 of 3",
        "unstable in 2 rows here",
        "1.00 s busy",
        "s unstable",
    ]:
        assert said in text
    assert not re.search("Warning|busy|unstable", page.text)


@pytest.mark.parametrize(
    "label",
    ["training 17: w=700 h=161 c=1 n=32 k=32 filter=20x5 pad=0x0 stride=2x2", "conv128x1024x56x56,p=0.125,1e-10"],
)
def test_a_label_is_not_cut_inside_a_number(label):
    def numbers(text):
        return re.findall(r"[\d.]+(?:e-\d+)?", text)

    for most in range(16, len(label)):
        head, tail = shortened(label, most).split(" … ")
        assert most // 4 <= len(head + tail) <= most - len(" … ")
        assert (label.startswith(head), label.endswith(tail)) == (True, True)
        assert set(numbers(head) + numbers(tail)) <= set(numbers(label))


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = Writer(tmp_path / "a.csv")
    writer.start(RUN)
    writer.add([skipped("m=1", "numpy", "no memory")])
    (tmp_path / "link.html").hardlink_to("a.csv")
    return tmp_path / "a.csv"


def test_the_command_writes_a_page_even_with_nothing_timed(results):
    assert CliRunner().invoke(app, ["report", "a.csv"]).exit_code == 0
    assert "no memory" in results.with_name("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--output", "a.csv"], "one of the result files"),
        (["--output", "link.html"], "one of the result files"),
        (["--output", "b.jsonl"], "named like a result file"),
        (["--output", "absent/a.html"], "no folder absent"),
        (["--baseline", "cuda"], "one of numpy"),
        (["b.csv"], "b.csv: No such file"),
    ],
)
def test_a_mistake_gets_a_line(results, arguments, said):
    before = results.read_bytes()
    result = CliRunner().invoke(app, ["report", "a.csv", *arguments])
    assert (result.exit_code, said in result.stderr, results.read_bytes()) == (1, True, before)


def test_the_command_line_starts_without_the_extra_and_names_it(results):
    code = "import sys; sys.modules.update(jinja2=None, matplotlib=None); from fusedrnn.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "report", "a.csv"], capture_output=True, text=True)
    assert "the extra `report`" in result.stderr
