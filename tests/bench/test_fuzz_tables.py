"""Damaged shape files and result files."""

import csv
import io
import json
import os
from dataclasses import replace

import pytest
from fuzzing import ODD_JSON, Trials, damaged_bytes, damaged_json, seeded
from test_results import FULL, PLAIN, ROWS, RUN, write
from typer.testing import CliRunner

from fusedrnn.bench.report.page import render
from fusedrnn.bench.results.files import ResultFileError, read
from fusedrnn.bench.results.summary import gains
from fusedrnn.bench.shapes import kinds
from fusedrnn.bench.shapes.reading import from_file, from_text
from fusedrnn.cli.main import app

SHAPES = {
    kinds.GemmShape: "1760,16,1760,0,true",
    kinds.ConvShape: "9,9,4,1,4,3,3,1,1,2,2",
    kinds.RnnShape: "8,2,5,lstm,4,2,2",
    kinds.SparseShape: "4,5,6,0.9",
    kinds.AllReduceShape: "100",
}


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def damaged_table(rng, text, separator=","):
    if rng.random() < 0.5:
        return damaged_bytes(rng, text.encode())
    rows, result = list(csv.reader(io.StringIO(text), delimiter=separator)), io.StringIO()
    row = rng.choice(rows)
    row[rng.randrange(len(row))] = rng.choice([str, json.dumps])(rng.choice([*ODD_JSON, *rng.choice(rows)]))
    csv.writer(result, delimiter=separator).writerows(rows)
    return result.getvalue().encode(errors="surrogatepass")


def test_damaged_shapes(tmp_path):
    trials = Trials(kinds.ShapeError)
    for rng in seeded(150):
        kind, values = rng.choice(list(SHAPES.items()))
        contents = damaged_table(rng, f"label,{','.join(kind._fields)}\nfirst,{values}\nsecond,{values}\n")
        (tmp_path / "shapes.csv").write_bytes(contents)
        with trials.of(contents):
            for _, shape in from_file(kind, tmp_path / "shapes.csv"):
                assert from_text(kind, ",".join(map(str, shape))) == shape
        with trials.of(flag := os.fsdecode(damaged_bytes(rng, values.encode()))):
            from_text(kind, flag)
    trials.check()


@pytest.mark.parametrize(("kind", "count"), [(kinds.ConvShape, 7), (kinds.RnnShape, 3)])
def test_a_shape_whose_row_could_not_be_written_is_refused(kind, count):
    with pytest.raises(kinds.ShapeError, match=r"the limit is 1e\+28"):
        from_text(kind, ",".join([str(2**31 - 1)] * count))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv"])
def test_damaged_results_are_refused_or_can_be_resumed(suffix, tmp_path):
    write(path := tmp_path / f"a.{suffix}")
    trials, text = Trials(ResultFileError), path.read_text()
    for rng in seeded(60):
        if suffix == "jsonl":
            lines = [json.dumps(damaged_json(rng, json.loads(line))) for line in text.splitlines()]
            mixed = [rng.choice([old, old, new]) for old, new in zip(text.splitlines(), lines, strict=True)]
            contents = rng.choice(["\n".join(mixed).encode(), damaged_bytes(rng, text.encode())])
        else:
            contents = damaged_table(rng, text, "," if suffix == "csv" else "\t")
        path.write_bytes(contents)
        with trials.of(contents):
            before = read(path)
            write(path, [PLAIN], resume=True)
            assert repr(read(path).rows) == repr([*before.rows, PLAIN])  # as text, for NaN
    trials.check()


def odd_results(rng, path):
    """Valid files, whose values are as odd as the limits allow."""
    rows = [*ROWS, replace(FULL, backend="torch"), replace(FULL, layer="", device="cpu", part="backward")]
    write(path, rows, RUN, overwrite=True)
    lines = path.read_text().splitlines()
    for _ in range(30):
        changed, index = list(lines), rng.randrange(len(lines))
        changed[index] = json.dumps(damaged_json(rng, json.loads(lines[index])))
        path.write_text("\n".join(changed) + "\n")
        try:
            read(path)
        except ResultFileError:
            continue
        lines = changed
    path.write_text("\n".join(lines) + "\n")
    return path


def test_any_results_that_are_read_can_be_compared(tmp_path):
    for rng in seeded(2):
        paths = [odd_results(rng, tmp_path / name) for name in ("a.jsonl", "b.jsonl")]
        assert all(gain.mean > 0 for gain in gains(read(paths[0]).rows))
        result = CliRunner().invoke(app, ["compare", *map(str, paths)], catch_exceptions=False)
        assert "\x1b" not in result.output


def test_any_results_that_are_read_can_be_reported(tmp_path):
    for rng in seeded(1):
        assert b"\0" not in render({"a": read(odd_results(rng, tmp_path / "a.jsonl"))}).encode()


def test_a_heading_of_absurd_width_is_refused(tmp_path):
    write(path := tmp_path / "a.csv")
    path.write_text(path.read_text().replace("\n", "," * 100_000 + "\n", 1))
    with pytest.raises(ResultFileError, match="line 1: it is over the limit of 256 columns"):
        read(path)


@pytest.mark.parametrize(("field", "most"), [("backend", 100), ("layer", 100), ("benchmark", 1000)])
def test_a_report_with_too_much_to_draw_is_refused(field, most, tmp_path):
    write(path := tmp_path / "a.jsonl", [replace(PLAIN, **{field: str(number)}) for number in range(most + 1)])
    result = CliRunner().invoke(app, ["report", str(path), "--output", str(tmp_path / "a.html")])
    assert (result.exit_code, f"at most {most:,}" in result.stderr) == (1, True)
