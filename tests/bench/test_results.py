"""Result files lose nothing, and say what is wrong with them."""

import csv
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedrnn.bench.results import files
from fusedrnn.bench.results.files import ResultFileError, Writer, read
from fusedrnn.bench.results.records import Device, Results, Row, Run

RUN = Run(
    "2026-01-02T03:04:05Z",
    "fusedrnn bench gemm --output a.csv",
    2,
    {"cpu": "Zen 3, 2 cores"},
    {"numpy": "2.4"},
    {"cpu": Device("Zen 3", 100.5, "2 FMA units", 20.0), "gpu": Device("none")},
    {"cpu": {"temperature_celsius": -3.5}},
)
PLAIN = Row("gemm", "", "m=1 n=2 k=3", "training", "float32", "forward", "numpy", samples=(0.1, 0.2, 1 / 3))
FULL = replace(
    PLAIN,
    **{name: f"é {name}" for name in ["label", "derived", "flop_rule", "algorithm", "checked", "network", "layer"]},
    **{"device": "gpu", "threads": 2, "calls": 7, "flop": 2**60 + 1, "bytes": 9, "count": 3, "peak_gflops": 100.5},
    **{"error": 1e-7, "tolerance": 1e-5, "shape": {"m": -1, "sparsity": 0.9, "cell": "1"}, "sensors": RUN.sensors},
    **{"peak_rule": "a loop", "cpus": 4, "other_load": 1.5},
)
WRONG = replace(PLAIN, backend="torch", status="wrong", reason="it is off", samples=(), error=math.inf)
ROWS = [PLAIN, FULL, WRONG]


@pytest.fixture(params=[".jsonl", ".csv", ".tsv"])
def path(request, tmp_path):
    return tmp_path / f"results{request.param}"


def write(path, rows=ROWS, run=RUN, **options):
    writer = Writer(path, **options)
    writer.start(run)
    writer.add(rows)
    return writer


def cells_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_everything_comes_back_after_a_resume(path):
    assert write(path, resume=True).earlier == ([], [])
    later = replace(RUN, threads=4)
    assert write(path, [PLAIN], later, resume=True).earlier == ([RUN], ROWS)
    assert repr(read(path)) == repr(Results([RUN, later], [*ROWS, PLAIN]))  # which also tells 1 from 1.0


def test_json_is_strict_and_has_figures_for_people(tmp_path):
    write(path := tmp_path / "a.jsonl", [replace(FULL, error=np.float32("nan"), flop=np.int64(2e9))])
    row = json.loads(path.read_text().splitlines()[1], parse_constant=pytest.fail)
    assert (row["median"], row["gflops"], row["share_of_peak"]) == (0.2, 10, 10 / 100.5)
    assert math.isnan(read(path).rows[0].error)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({}, ""),
        ({"cpus": 2, "threads": 2, "other_load": 0.2}, ""),
        ({"cpus": 2, "threads": 2, "other_load": 1.0}, "busy"),
        ({"cpus": 2, "threads": 1, "other_load": 1.3}, "busy"),
        ({"cpus": 64, "threads": 4, "other_load": 8.0}, ""),
        ({"cpus": 64, "threads": 64, "other_load": 8.0}, "busy"),
        ({"cpus": 64, "threads": 64, "other_load": 8.0, "device": "gpu"}, ""),
        ({"samples": (1, 1.05, 0.95, 1.02, 9)}, ""),  # the median does not feel one spike
        ({"samples": (1, 2)}, ""),
        ({"samples": (1, 2, 1, 2, 1.5)}, "unstable"),
        ({"samples": (1, 2, 3), "cpus": 1, "other_load": 0.5}, "busy, unstable"),
    ],
    ids=str,
)
def test_the_file_warns_of_a_busy_machine_and_of_unstable_samples(tmp_path, fields, warning):
    write(path := tmp_path / "a.csv", [replace(PLAIN, **{"samples": (1, 1, 1)} | fields)])
    heading, _, line = cells_of(path)
    assert line[heading.index("warning")] == read(path).rows[0].warning == warning


@settings(max_examples=40)
@given(st.lists(st.text("=+-@'\" ,;\t\r\n\\u01e.é\0\u2028") | st.text() | st.just("\udc80"), min_size=5, max_size=5))
def test_any_text_comes_back(tmp_path_factory, texts):
    rows = [replace(PLAIN, label=text, reason=text, shape={"a": 1, text: text}) for text in texts]
    for name in ["a.csv", "a.tsv", "a.jsonl"]:
        write(path := tmp_path_factory.getbasetemp() / name, rows, overwrite=True)
        assert read(path).rows == rows


@pytest.mark.parametrize(
    "text", ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "a;=b", "a,=b", "a\n=b", "007", "1-2", "1e5"]
)
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    write(path := tmp_path / "a.csv", [replace(PLAIN, label=text, shape={"a": text})], replace(RUN, command=text))
    assert not re.search(r'(^|[,;\t\n])[ "]*[=+@-]', path.read_text())
    assert cells_of(path)[2][2].startswith("'")


def test_a_line_torn_anywhere_is_dropped_and_repaired(path):
    write(path, [PLAIN, FULL])
    whole = path.read_bytes()
    start = whole.rindex(b"\n", 0, -1) + 1
    for end in [
        *range(start, start + 20),
        *range(start + 20, len(whole) - 20, 17),
        *range(len(whole) - 20, len(whole)),
    ]:
        path.write_bytes(whole[:end])
        assert read(path).rows == [PLAIN] + [FULL] * (end == len(whole) - 1)
    path.write_bytes(whole[:-30])
    Writer(path, resume=True)
    assert path.read_bytes() == whole[:-30]
    write(path, [WRONG], resume=True)
    assert read(path) == ([RUN, RUN], [PLAIN, WRONG])


def test_a_file_from_a_spreadsheet_reads_and_resumes(tmp_path):
    write(path := tmp_path / "a.csv", [replace(FULL, flop=123_000_000_000)])
    heading, *lines = cells_of(path)
    changed = {"100.5": "100,5", "123000000000": "1,23E+11"}
    lines = [["my\nnote", *(changed.get(cell, cell) for cell in line)] for line in lines]
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        heading = ["Notes", *map(str.title, heading)]
        csv.writer(file, delimiter=";").writerows([["My results"], [], heading, [""] * 5, *lines, []])
    write(path, [PLAIN], resume=True)
    assert read(path) == ([RUN, RUN], [replace(FULL, flop=123_000_000_000), PLAIN])
    assert path.read_text().count("my\nnote") == 2


def test_a_file_in_utf16_reads_and_resumes(tmp_path):
    write(path := tmp_path / "a.tsv", [row := replace(PLAIN, label="première couche, déjà réglée")])
    path.write_bytes(path.read_bytes().decode().encode("utf-16"))
    write(path, [FULL], resume=True)
    assert read(path).rows == [row, FULL]


def test_a_line_torn_within_a_character_is_dropped(tmp_path):
    for first, mark in [(PLAIN, b""), (FULL, b""), (PLAIN, b"\xef\xbb\xbf")]:
        write(path := tmp_path / "a.csv", [first, replace(PLAIN, label="層")], overwrite=True)
        path.write_bytes(mark + path.read_bytes().partition("層".encode())[0] + "層".encode()[:2])
        assert read(path).rows == [first]


def test_unknown_fields_are_ignored_and_missing_ones_default(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "record,benchmark,label,problem,mode,precision,part,backend,samples,colour,median,format,version\n"
        "row,gemm,,m=1 n=2 k=3,training,float32,forward,numpy,[0.5],red,nonsense,fusedrnn results,1\n"
    )
    write(path, [FULL], resume=True)
    assert read(path).rows == [replace(PLAIN, samples=(0.5,)), FULL]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3, "samples": "new"}, "version 3 of the format"),
        ({"format": "other"}, "format is not"),
        ({"record": ["row"]}, "record must be one of"),
        ({"backend": None}, "backend is missing"),
        ({"label": 5}, "label must be text"),
        ({"status": "fine"}, "status must be one of"),
        ({"status": "failed"}, "must have no samples"),
        ({"samples": []}, "must have samples"),
        *[({"samples": [1, bad]}, "each of samples") for bad in [0, -1, math.nan, math.inf, "1", True, 10**400]],
        ({"samples": [1] * 10_001}, "at most 10,000"),
        *[({"flop": bad}, "flop must be a whole number") for bad in [1.5, -1, 10**400, math.nan]],
        ({"peak_gflops": -1}, "peak_gflops must be positive"),
        ({"peak_gflops": math.inf}, "peak_gflops must be a finite"),
        ({"sensors": {"cpu": {"fan": {}}}}, r"sensors\['cpu'\]\['fan'\] must be"),
        ({"label": "a" * 2**20}, "over the limit of 1,048,576"),
        ("[" * 100_000, "nested too deeply"),
        ("9" * 5000, "too many digits"),
        ('{"record": ', "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, change, message):
    write(path := tmp_path / "a.jsonl", [PLAIN])
    run, row = path.read_text().splitlines()
    path.write_text(f"{run}\n\n{change if isinstance(change, str) else json.dumps(json.loads(row) | change)}\n")
    with pytest.raises(ResultFileError, match=f"a.jsonl, line 3: .*{message}"):
        read(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b",7,", b",1.000,", "line 4: calls must be a whole number"),
        (b",7,", b",7,7,", "line 4: its cells do not fit"),
        (b"[0.1,", b"[0.1;", "line 3: samples is not JSON"),
        ("é".encode(), b"\xe9", "line 4: it is not UTF-8"),
        (b",spread,", b",samples,", "line 1: there are two columns named samples"),
        (b"record,", b"m,", "line 1: it has no heading"),
    ],
)
def test_a_bad_table_is_named(tmp_path, old, new, message):
    write(path := tmp_path / "a.csv")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ResultFileError, match=message):
        read(path)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_LINES"])
def test_a_huge_file_is_refused(path, monkeypatch, limit):
    write(path)
    monkeypatch.setattr(files, limit, 3)
    with pytest.raises(ResultFileError, match="over the limit"):
        read(path)


def test_the_writer_refuses_before_it_writes(path):
    path.write_text("someone's notes")
    for target, options, message in [
        (path, {}, "--resume .* --overwrite"),
        (path, {"resume": True}, "line 1"),
        (path, {"resume": True, "overwrite": True}, "one of them"),
        (path.with_suffix(".json"), {}, r"\.jsonl, \.csv or \.tsv"),
        (path.parent / "absent" / path.name, {}, "no folder"),
    ]:
        with pytest.raises(ResultFileError, match=message):
            Writer(target, **options)
    writer = Writer(path, overwrite=True)
    assert path.read_text() == "someone's notes"
    writer.start(RUN)
    with pytest.raises(ResultFileError, match="cannot be written: each of samples"):
        writer.add([PLAIN, replace(PLAIN, samples=(0.0,))])
    assert read(path) == ([RUN], [])
