"""The check, the clock, the isolation, and the problems' own figures."""

import math
import multiprocessing
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from bench_support import CONV, FAULTY, GEMM, LSTM, PROBLEMS, measure
from support import linux_only

from fusedrnn.bench import checking, machine, selection, timing
from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.isolation import Isolated
from fusedrnn.bench.problems import architectures, conv, products, rnn
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.network import Network
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.results.records import Device as Hardware
from fusedrnn.bench.rows import Settings, blank_row, derived_row, is_final
from fusedrnn.bench.runner import Runner
from fusedrnn.bench.shapes.kinds import ConvShape, GemmShape, RnnShape
from fusedrnn.bench.timing import Stopwatch, Work
from fusedrnn.bench.trial import Trials
from fusedrnn.runtime import system


@pytest.fixture(scope="module")
def runner():
    with closing(Runner([FAULTY, ENTRIES["numpy"]], Settings("test", 1, repeats=2), "float32")) as started:
        yield started


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        *((fault, "wrong", "wrong result") for fault in ["one element", "tf32", "nan", "transposed"]),
        ("only the first call", "wrong", "wrong result"),
        ("raises", "failed", "RuntimeError: the library broke"),
        ("out of memory", "skipped", "not enough memory"),
        ("crashes", "failed", "ended with 3"),
        pytest.param("killed", "skipped", "not enough memory", marks=linux_only),
    ],
)
def test_a_faulty_back_end_gets_no_time_and_stops_nothing(runner, fault, status, reason):
    faulty, sound = measure(runner, replace(GEMM, label=fault))
    assert (faulty.status, faulty.samples, sound.status, len(sound.samples)) == (status, (), "ok", 2)
    assert reason in faulty.reason
    assert [row.status for row in measure(runner, GEMM)] == ["ok", "ok"]


def test_a_crash_in_one_precision_spares_the_others(runner):
    problems = [replace(GEMM, label="crashes in float16", precision=name) for name in ("float32", "float16")]
    rows = runner.measure_together({problem: [("forward", "faulty")] for problem in problems})
    assert [(row.status, len(row.samples)) for row in rows] == [("ok", 2), ("failed", 0)]


def test_a_back_end_that_can_only_skip_starts_no_process(monkeypatch):
    monkeypatch.setattr(machine, "measure_cpu", lambda *_: Hardware("any"))
    entries = [ENTRIES[name] for name in ("native", "numpy", "scipy", "torch", "onednn", "onnxruntime", "openvino")]
    problem, before = replace(LSTM, training=True, skip_input=True), len(multiprocessing.active_children())
    precisions, wanted = ["float32", "float16", "bfloat16"], [("forward", entry.name) for entry in entries]
    with closing(Runner(entries, Settings("test", 1, repeats=1), *precisions, problems=[problem])) as runner:
        rows = runner.measure_together({replace(problem, precision=name): wanted for name in precisions})
        assert len(multiprocessing.active_children()) == before + 1
    assert [(row.backend, row.precision) for row in rows if not row.reason] == [("native", "float32")]
    assert len(rows) == len(precisions) * len(runner.entries)


def test_each_precision_of_a_process_keeps_its_number_of_threads(monkeypatch):
    monkeypatch.setattr(
        "fusedrnn.bench.trial.Trial._best_threads", lambda _, problem: 1 + (problem.precision == "float32")
    )
    trials, before = Trials(ENTRIES["torch"], 2), torch.get_num_threads()
    try:
        for slot, precision in enumerate(["float32", "bfloat16"]):
            trials.ask(slot, "prepare", replace(GEMM, precision=precision), ["forward"])
        for slot, threads in [(0, 2), (1, 1), (0, 2)]:
            trials.ask(slot, "sample")
            assert torch.get_num_threads() == threads
    finally:
        trials.release()
        torch.set_num_threads(before)
    assert not torch.is_inference_mode_enabled()


@linux_only
def test_a_problem_too_large_for_memory_is_skipped(runner):
    for row in measure(runner, Gemm(GemmShape(*[2**31 - 1] * 3))):
        assert row.status == "skipped"
        assert "GiB" in row.reason
        assert not is_final(row)


def test_memory_respects_a_containers_limit(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "36 27 0:32 / /sys/fs/cgroup rw - cgroup2 none rw\n",
        "sys/fs/cgroup/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.current": "3000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2500\ninactive_file 500\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.available_memory(str(tmp_path)) == 800 * 1024
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("10000\n")
    assert system.available_memory(str(tmp_path)) == 7500


class Witness:
    def report(self):
        return os.getpid(), os.environ["OPENBLAS_NUM_THREADS"]


@linux_only
def test_a_back_end_has_its_threads_and_stands_still_between_turns():
    with closing(Isolated(7, Witness)) as process:
        pid, threads = process.ask("report")
        assert threads == "7"
        assert Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


# The check


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_check_can_fail(name, precision):
    problem = replace(PROBLEMS[name], precision=precision)
    for probes in problem.expected("reference").values():
        exact = [probe.values for probe in probes]
        assert checking.judge(exact, probes).right
        assert not checking.judge(exact[:-1], probes).right
        for index, values in enumerate(exact):
            for wrong in (values * 0, values * 1.6, np.roll(values, 1)):
                assert not checking.judge([*exact[:index], wrong, *exact[index + 1 :]], probes).right


@pytest.mark.parametrize("name", ["gemm TN", "training conv", "gru"])
def test_a_sample_is_part_of_the_whole(name, monkeypatch):
    problem = PROBLEMS[name]
    whole = problem.expected("reference")
    for module, sizes in {products: ["SIDE"], conv: ["IMAGES", "CHANNELS"], rnn: ["ROWS"]}.items():
        monkeypatch.setattr(module, "FULLY_CHECKED_FLOP", 0)
        for size in sizes:
            monkeypatch.setattr(module, f"_SAMPLED_{size}", 2)
    for part, probes in problem.expected("reference").items():
        values = whole[part][0].values
        error, _, checked = checking.judge([values], probes)
        assert (checked, error < 1e-14) == ("sample", True)
        values.flat[-1] += 1
        assert not checking.judge([values], probes).right


def test_no_back_end_is_its_own_oracle():
    assert all(LSTM.oracle_for(name) != name for name in ENTRIES)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "int8"])
def test_operands_are_seeded_and_uniform(precision):
    (x, w), (again, _) = (replace(Gemm(GemmShape(200, 150, 100)), precision=precision).operands() for _ in range(2))
    np.testing.assert_array_equal(x, again)
    for array in (x, w):
        counts = np.histogram(array, 4)[0]
        assert counts.min() > 0.9 * counts.max()


# The clock


class Device:
    """Calls return at once, and take a millisecond each when they are waited for. The first compiles for a while."""

    def __init__(self):
        self.now, self.queued, self.calls = 0.0, 0.0, 0

    def launch(self):
        self.queued += 0.001 if self.calls else 5
        self.calls += 1
        return self.calls

    def prepare(self):
        self.queued += 0.004

    def synchronise(self):
        self.now, self.queued = self.now + self.queued, 0


@pytest.mark.parametrize("prepared", [False, True])
def test_a_sample_has_the_calls_and_nothing_else(prepared):
    device = Device()
    watch = Stopwatch(
        Work(device.launch, before=device.prepare if prepared else None), device.synchronise, lambda: device.now
    )
    assert watch.warm_up() == device.calls > 1
    assert [watch.sample() for _ in range(3)] == pytest.approx([0.001] * 3)
    assert watch.calls == pytest.approx(timing.SAMPLE_SECONDS / (0.005 if prepared else 0.001), abs=1)


@pytest.mark.parametrize(("settings", "rounds"), [({"repeats": 50}, 50), ({"seconds": 0}, 3), ({"seconds": 4.6}, 9)])
def test_rounds(settings, rounds):
    assert len(list(Settings("", 1, **settings).rounds(2, iter(range(99)).__next__))) == rounds


def test_a_derived_time_says_so():
    whole, data, weights = (blank_row(Settings("rnn", 1), LSTM, p, ENTRIES["torch"]) for p in LSTM.training_parts[1:])
    row = derived_row(weights, replace(whole, samples=(5, 6, 3)), replace(data, samples=(3, 3, 4)))
    assert (row.part, row.median, row.derived) == ("backward_weights", 2, "backward less backward_data")
    assert row.flop == whole.flop / 2
    assert derived_row(weights, replace(whole, samples=(3,)), replace(data, samples=(4,))).status == "skipped"
    assert derived_row(weights, replace(whole, status="wrong"), replace(data, samples=(4,))).status == "wrong"


# The problems


def test_the_flop_rules():
    lstm = Rnn(RnnShape(512, 16, 25, "lstm"))
    assert (replace(lstm, skip_input=True).flop("forward"), lstm.flop("forward")) == (838_860_800, 2 * 838_860_800)
    assert CONV.flop("backward_data") == 2 * 3 * 7 * 5 * 4 * 3 * 8 * 7


def test_width_comes_before_height():
    assert Conv(ConvShape(700, 161, 1, 4, 32, 20, 5, 0, 0, 2, 2)).shapes["y"] == (4, 32, 79, 341)


# torchvision's published counts, less the biases that these networks lack
@pytest.mark.parametrize(
    ("depth", "count"),
    [
        (0, 61_100_840 - 9344),
        (18, 11_689_512),
        (34, 21_797_672),
        (50, 25_557_032),
        (101, 44_549_160),
        (152, 60_192_808),
    ],
)
def test_the_networks_have_their_parameters(depth, count):
    network = Network(architectures.resnet(depth, 2) if depth else architectures.alexnet(2), training=True)
    shapes = {f"{node.name}.{kind}": shape for node in network.nodes for kind, shape in node.layer.parameters.items()}
    assert sum(math.prod(shapes[name]) for name in network.differentiated()[1:]) == count - 1000
    layers = network.layers()
    assert sum(layer.count for layer in layers) == len(network.nodes)
    assert sum(layer.count * layer.forward_flop for layer in layers) == network.forward_flop


@pytest.mark.parametrize(("kind", "make"), [(GemmShape, Gemm), (ConvShape, Conv), (RnnShape, Rnn)])
def test_quick_takes_a_spread_of_every_set(kind, make):
    for shapes in selection.sets_of(kind).values():
        problems = [make(shape, label=str(index)) for index, shape in enumerate(shapes)]
        flops = [problem.forward_flop for problem in selection.quick_subset(problems)]
        assert 3 <= len(flops) <= 10
        assert min(flops) == min(problem.forward_flop for problem in problems) < max(flops) / 2
