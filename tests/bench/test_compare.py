"""The intervals cover the truth, and the exit status can be trusted in CI."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from fusedrnn.bench.results import intervals
from fusedrnn.bench.results.comparison import compare
from fusedrnn.bench.results.files import Writer
from fusedrnn.bench.results.records import Results, Row, Run
from fusedrnn.cli.main import app

RUN = Run("2026-01-02T03:04:05Z", "fusedrnn bench gemm", 1, {"cpu": "Zen 3"})
NOISES = {
    "normal": lambda random, count: np.exp(random.normal(0, 0.05, count)),
    "skewed": lambda random, count: 1 + random.exponential(0.1, count),
    "spikes": lambda random, count: random.normal(1, 0.02, count) * np.where(random.random(count) < 0.1, 3, 1),
}


def row(problem="m=1", seconds=1.0, backend="numpy", **fields):
    fields = {"samples": () if "status" in fields else tuple(seconds * (1 + step / 1000) for step in range(5))} | fields
    return replace(Row("gemm", "", problem, "training", "float32", "forward", backend), **fields)


def noisy_rows(random, count, samples):
    return [row(f"m={index}", samples=tuple(NOISES["normal"](random, samples) ** 2)) for index in range(count)]


@pytest.fixture
def command(tmp_path):
    def run(a, b, *options, run_b=RUN):
        for name, rows, run in [("a.jsonl", a, RUN), ("b.csv", b, run_b)]:
            writer = Writer(tmp_path / name, overwrite=True)
            writer.start(run)
            writer.add(rows)
        return CliRunner().invoke(app, ["compare", str(tmp_path / "a.jsonl"), str(tmp_path / "b.csv"), *options])

    return run


@pytest.mark.parametrize(
    ("risk", "freedom", "tabled"), [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 5, 4.032), (0.001, 30, 3.646)]
)
def test_students_quantiles(risk, freedom, tabled):
    assert intervals.student_quantile(risk, freedom) == pytest.approx(tabled, abs=1e-3)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("counts", [(3, 3), (5, 5), (10, 10), (5, 30), (100, 100)], ids=str)
def test_the_interval_covers_the_true_ratio(noise, counts):
    random, draw = np.random.default_rng(0), NOISES[noise]
    bounds = [intervals.ratio(1.3 * draw(random, counts[0]), draw(random, counts[1])).interval() for _ in range(1000)]
    coverage = np.mean([low < 1.3 < high for low, high in bounds])
    assert 0.93 <= coverage < 0.999


@pytest.mark.parametrize("shift_between_runs", [0, 0.1])
def test_the_means_interval_covers_the_true_ratio(shift_between_runs):
    random, draw = np.random.default_rng(0), NOISES["normal"]
    covered = []
    for _ in range(200):
        factors = 1.3 * np.exp(random.normal(0, shift_between_runs, 10))
        mean = intervals.geometric_mean([intervals.ratio(each * draw(random, 5), draw(random, 5)) for each in factors])
        covered.append(mean.interval()[0] < 1.3 < mean.interval()[1])
    assert 0.92 <= np.mean(covered) < 1


def test_many_unchanged_rows_pass_and_one_slow_row_among_them_does_not():
    random = np.random.default_rng(0)
    a, b = noisy_rows(random, 500, 10), noisy_rows(random, 500, 10)
    b[7] = replace(b[7], samples=tuple(1.6 * sample for sample in b[7].samples))
    found = compare(Results([], a), Results([], b), threshold=0)
    assert [pair.b for pair in found.slower] == [b[7]]
    assert any(pair.verdict == "maybe slower" for pair in found.timed)


@pytest.mark.parametrize(
    ("b", "options", "status", "said"),
    [
        (row(seconds=1.04), [], 0, "Geometric mean of B/A: 1.04"),
        (row(seconds=1.07), [], 1, "1 row slower by more than 5%"),
        (row(seconds=1.07), ["--threshold", "10%"], 0, "more than 10%"),
        (row(seconds=0.5), [], 0, "faster"),
        (row(samples=(2.0, 2.0, 2.0)), [], 1, "slower"),
        (row(samples=(9.0,)), [], 0, "Not judged: 1 row with under 3 samples"),
        (row(derived="a difference"), [], 0, "1.00 s  *"),
        (row(status="wrong", reason="off by 1"), [], 1, "wrong: off by 1"),
        (row(status="failed"), [], 1, "Was ok, is failed"),
        (row(status="skipped"), [], 2, "no row is ok in both"),
        (row("m=2"), [], 2, "no problem is in both"),
        (row(backend="cuda"), [], 2, "--backends"),
        (row(seconds=2, backend="cuda"), ["--backends", "numpy,cuda"], 1, "cuda over numpy"),
        (row(), ["--backends", "numpy,cuda"], 2, "B has no back end cuda: it has numpy"),
        (row(), ["--backends", "a,b,c"], 2, "one name or two"),
        (row(precision="int8"), [], 2, "--precisions sets one against another"),
        (row(seconds=0.25, precision="int8"), ["--precisions", "float32,int8"], 0, "B/A: 0.250"),
        (row("m=2", precision="int8"), ["--precisions", "float32,int8"], 2, "no problem is in both"),
        (row(), ["--precisions", "float32,int8"], 2, "B has no precision int8: it has float32"),
        (row(), ["--precisions", ","], 2, "--precisions takes one name or two"),
        *[(row(), ["--threshold", bad], 2, "percentage") for bad in ["nan", "-1", "much"]],
    ],
)
def test_the_exit_status(command, b, options, status, said):
    result = command([row()], [b], *options)
    assert (result.exit_code, said in result.output) == (status, True), result.output


def test_what_does_not_match_is_listed_and_warned_of(command):
    a, b = [row(), row("[red]old\x1b"), row("big")], [row(threads=4), row("new"), row("big", status="skipped")]
    result = command(a, b, run_b=replace(RUN, machine={"cpu": "Zen 5"}))
    assert result.exit_code == 0
    name = "1 row\n  gemm, training, float32, forward, numpy:"
    for said in [f"Only in A: {name} [red]old?", f"Only in B: {name} new", f"Was ok, is skipped: {name} big"]:
        assert said in result.stdout
    assert "cpu: Zen 3 in A, Zen 5 in B" in result.stderr
    assert "threads differ: 1 in A, 4 in B" in result.stderr


def test_precisions_and_back_ends_of_one_file_are_set_against_each_other(command):
    times = {("numpy", "float32"): 8, ("numpy", "int8"): 4, ("torch", "float32"): 5, ("torch", "int8"): 1}
    rows = [row(seconds=time, backend=backend, precision=precision) for (backend, precision), time in times.items()]
    each = command(rows, rows, "--precisions", "float32,int8").stdout
    assert all(said in each for said in ["int8 over float32, forward: torch", "numpy: 0.500", "torch: 0.200"])
    assert "Only in" not in each
    assert "B/A: 0.125" in command(rows, rows, "--precisions", "float32,int8", "--backends", "numpy,torch").stdout


def test_times_that_are_in_doubt_are_marked_and_warned_of(command):
    quiet = command([row(cpus=2, other_load=0.1)], [row()])
    assert (quiet.stderr, "!" in quiet.stdout) == ("", False)
    result = command([row(cpus=2, other_load=1.3), row("m=2")], [row(), row("m=2", samples=(0.5, 1, 2))])
    assert "in A, the machine was busy during 1 of 2 timed rows" in result.stderr
    assert "in B, the samples were unstable in 1 of 2 timed rows" in result.stderr
    marks = [line.split().index("!") for line in result.stdout.splitlines() if line.startswith("m=")]
    assert marks == [3, 5]


def test_a_missing_file_is_not_a_regression(tmp_path):
    result = CliRunner().invoke(app, ["compare", *[str(tmp_path / "absent.csv")] * 2])
    assert (result.exit_code, "absent.csv: No such file" in result.stderr) == (2, True)
