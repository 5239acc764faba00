"""The docs' examples run, and the README's chart is drawn from the right ratios."""

import re
import runpy
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from support import ROOT

from fusedrnn.bench.results import files
from fusedrnn.bench.results.records import Device, Row, Run

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.DOTALL | re.MULTILINE)


def write_results(path, rows):
    run = Run("2025-01-01T00:00:00+00:00", "fusedrnn bench rnn", 2, devices={"cpu": Device("Some CPU")})
    writer = files.Writer(path)
    writer.start(run)
    writer.add(rows)


@pytest.mark.parametrize("page", [page for page in PAGES if "```py" in (ROOT / page).read_text()])
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, as one program."""
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path / "before.jsonl", [])  # which results.md reads
    text = (ROOT / page).read_text()
    examples = EXAMPLE.findall(text)
    assert len(examples) == text.count("```py")
    exec("\n".join(examples), {})


def timed(mode, part, **seconds):
    shape = {"timesteps": 5, "batch": 4, "hidden": 3, "cell": "gru"}
    row = Row("rnn", "", "gru T=5 N=4 I=3 H=3", mode, "float32", part, "", shape=shape)
    return [replace(row, backend=name.replace("_", "-"), samples=(time,)) for name, time in seconds.items()]


def test_the_chart_compares_with_the_fastest_peer_and_with_pytorchs_whole_step(tmp_path):
    rows = timed("inference", "forward", native=2.0, native_torch=1.0, torch=9.0, openvino=3.0)
    rows += timed("training", "forward", native=1.0, torch=2.0, onednn=1.0)
    rows += timed("training", "backward", native=2.0, torch=19.0, onednn=1.0)
    write_results(tmp_path / "rnn.jsonl", rows)
    runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["main"](
        [str(tmp_path / "rnn.jsonl"), str(tmp_path / "a.svg")]
    )
    texts = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert [text for text in texts if re.fullmatch(r"\d\.\d+", text)] == ["1.50", "7.00"]
