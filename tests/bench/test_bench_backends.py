"""Each CPU back end gives right answers for what it can do, and a reason for what it cannot."""

import multiprocessing
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from bench_support import CONV, GEMM, GRU, LSTM, PROBLEMS, measure
from support import linux_only, needs_onednn

from fusedrnn.bench import machine
from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.backends.native import Native
from fusedrnn.bench.backends.streaming import streamed
from fusedrnn.bench.checking import judge
from fusedrnn.bench.problems.base import ELEMENT_BYTES
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.results.records import Device
from fusedrnn.bench.rows import Settings
from fusedrnn.bench.runner import Runner
from fusedrnn.bench.shapes.kinds import ConvShape, GemmShape, RnnShape
from fusedrnn.bench.timing import Work

pytestmark = needs_onednn

GRAPHS, OURS = "onnxruntime openvino", "native native-winograd"
RECURRENT = "native native-torch reference torch torch-unfused onednn"
ABLE = {
    **dict.fromkeys(["gemm", "gemm TN", "training gemm NT"], f"native numpy torch onednn {GRAPHS}"),
    "conv": f"native torch onednn {GRAPHS}",
    "conv 3x3": f"{OURS} torch onednn {GRAPHS}",
    **dict.fromkeys(["training conv 3x3", "training conv 3x3 nhwc"], f"{OURS} torch onednn"),
    **dict.fromkeys(["training conv", "training conv nhwc"], "native torch onednn"),
    **dict.fromkeys(["gru", "lstm", "relu"], f"{RECURRENT} {GRAPHS}"),
    **dict.fromkeys(["training gru", "training lstm", "training relu"], RECURRENT),
    **dict.fromkeys(["skip", "training skip"], "native reference"),
    **dict.fromkeys(["sparse", "sparse vector"], "scipy scipy-dense torch"),
    "network": f"{OURS} torch {GRAPHS}",
    **dict.fromkeys(["training network", "training network nhwc"], f"{OURS} torch"),
    "training linear": "native torch",
    **dict.fromkeys(["add", "maxpool"], f"torch {GRAPHS}"),
    **dict.fromkeys(["training maxpool", "training batchnorm"], "torch"),
}

STREAM = Rnn(RnnShape(20, 3, 1, "lstm", 9, 2), stream=True)
# oneDNN and OpenVINO have bfloat16 on every CPU with AVX-512, if only by emulation. The second test heeds their switch.
HAS_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.fixture(scope="module")
def runner():
    names = dict.fromkeys(name for names in ABLE.values() for name in names.split())
    with closing(Runner([ENTRIES[name] for name in names], Settings("test", 1, repeats=1), "float32")) as started:
        assert started.absent == {}
        yield started


def timed(rows):
    assert [row for row in rows if row.status in ("wrong", "failed")] == []
    assert all(row.samples and row.error <= row.tolerance if row.status == "ok" else row.reason for row in rows)
    return {row.backend for row in rows if row.status == "ok"}


@pytest.mark.parametrize("name", PROBLEMS)
def test_float32(runner, name):
    assert timed(measure(runner, PROBLEMS[name])) == set(ABLE[name].split())


@pytest.mark.parametrize(
    ("problem", "others"),
    [
        *((PROBLEMS[name], "torch") for name in ("gemm", "gemm TN")),
        *((PROBLEMS[name], "") for name in ("conv", "conv 3x3")),
        *((Conv(ConvShape(9, 7, 16, 2, 8, 1, 1, pad, 2 * pad, 2, 3)), "") for pad in (0, 1)),
    ],
)
def test_int8(runner, problem, others):
    problem = replace(problem, precision="int8")
    rows = {row.backend: row for row in measure(runner, problem)}
    assert timed(rows.values()) == set(f"onednn {GRAPHS} {others}".split())
    assert all(row.error == 0 for row in rows.values() if row.samples)
    assert "_I8; float32 in and out" in rows["openvino"].algorithm
    assert rows["openvino"].bytes > rows["onednn"].bytes


def test_openvino_is_judged_by_its_kernel(monkeypatch):
    """From a bare DequantizeLinear it runs a float32 kernel, which it reports as i8 where the weights are."""
    monkeypatch.setenv("CI", "true")  # as the import sets it
    from fusedrnn.bench.backends.graphs import Graph
    from fusedrnn.bench.backends.openvino import OpenVino

    (x, w), one = replace(GEMM, precision="int8").operands(), np.ones((), np.float32)
    graph = Graph({"x": x.astype(np.float32)}, (24, 40))
    graph.add("MatMul", "x", graph.add("DequantizeLinear", w, one))
    with pytest.raises(Unsupported, match=r"would not compute this in int8: it chose \w+_f32"):
        OpenVino("", 1).compile(graph, "int8")
    with pytest.raises(Unsupported, match="cannot hold such long sums"):
        OpenVino("", 1).prepare(Gemm(GemmShape(1, 1, 2_000_000), precision="int8"))


def test_avx2_has_int8_and_says_that_it_lacks_bfloat16(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # which OpenVINO heeds too
    monkeypatch.setattr(machine, "measure_cpu", lambda *_: Device("any"))
    entries = [ENTRIES["onednn"], ENTRIES["openvino"]]
    with closing(Runner(entries, Settings("test", 1, repeats=1), "int8")) as runner:
        for problem, able in {GEMM: {"onednn", "openvino"}, CONV: {"onednn", "openvino"}, LSTM: {"onednn"}}.items():
            assert timed(measure(runner, replace(problem, precision="int8"))) == able
        for problem in (GEMM, LSTM, PROBLEMS["maxpool"]):
            rows = measure(runner, replace(problem, precision="bfloat16"))
            assert timed(rows) == set()
            assert all("bfloat16 on this CPU" in row.reason for row in rows[problem.kind == "network" :])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn_tanh"])
def test_int8_layers(runner, cell, stream):
    shape = RnnShape(20, 3, 1, cell, 9, 2) if stream else GRU.shape._replace(cell=cell)
    rows = measure(runner, Rnn(shape, stream=stream, precision="int8"))
    able = {"native": True, "torch": stream or cell != "rnn_tanh", "onnxruntime": cell == "lstm"}
    able |= {"torch-unfused": stream, "onednn": cell == "lstm"}
    assert timed(rows) == {name for name in able if able[name]}
    assert all(row.error > 1e-3 for row in rows if row.samples)
    for reason in ("ONNX Runtime quantises only LSTM", "oneDNN has int8 only for LSTM"):
        assert cell == "lstm" or any(reason in row.reason for row in rows)


@pytest.mark.parametrize("shape", [RnnShape(256, 2, 4, "lstm", layers=4), RnnShape(512, 1, 6, "lstm", 3)])
def test_onednns_int8_scales_suit_small_states(runner, shape):
    (row,) = measure(runner, Rnn(shape, precision="int8"), ["onednn"])
    assert (row.status, 1e-3 < row.error < 0.035) == ("ok", True)


@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn_relu"])
def test_streams_name_their_paths(runner, cell):
    rows = measure(runner, Rnn(RnnShape(20, 3, 1, cell, 9, 2), stream=True))
    assert timed(rows) >= set(f"native native-torch torch onednn {GRAPHS}".split())
    paths = {"native": "Stream.step", "torch": "Cell", "onednn": "bound", "onnxruntime": "bound", "openvino": "bound"}
    assert all(paths.get(row.backend, "") in row.algorithm for row in rows)


def test_a_stream_that_forgets_its_state_is_wrong():
    problem = Rnn(RnnShape(20, 3, 1), stream=True, precision="int8")
    layer, x = problem.layer("native"), problem.x()
    (work,) = streamed(problem, Work(lambda: layer(x)[0]), partial(np.copyto, x), lambda: None).values()
    assert not judge(work.results(None), problem.expected("reference")["forward"]).right


def test_our_narrow_weights_are_counted_as_such(runner):
    (half,), (byte,) = (measure(runner, replace(LSTM, precision=name), ["native"]) for name in ("float16", "int8"))
    weights, sequences = 2 * 80 * 20, 2 * 5 * 3 * 20
    assert (half.bytes, byte.bytes) == (2 * weights + 4 * sequences, weights + 4 * sequences)
    assert byte.peak_gflops != half.peak_gflops == runner.devices["cpu"].peak_gflops
    assert "float16 weights" in half.algorithm
    refused = measure(runner, replace(LSTM, precision="float16", training=True), ["native"])
    assert {(row.status, "only for frozen layers" in row.reason) for row in refused} == {("skipped", True)}


def test_a_row_tells_of_a_matrix_that_was_kept_wider():
    class WithOutliers(Rnn):
        def parameters(self):
            parameters = super().parameters()
            parameters["weight_hh_l0"][:, 0] = 100
            return parameters

    (work,) = Native("", 1).prepare(WithOutliers(LSTM.shape, precision="int8")).values()
    assert work.algorithm.endswith("product; weight_ih_l0 kept in float16; weight_hh_l0 kept in float16")
    assert work.bytes == replace(LSTM, precision="int8").bytes("forward") + 2 * 80 * 20


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "with_bfloat16"),
    [
        *((name, "onednn openvino") for name in ["gemm", "training gemm NT", "conv", "gru", "lstm", "stream"]),
        *((f"training {name}", "onednn") for name in ["conv", "gru", "lstm", "relu"]),
        ("training network", ""),
    ],
)
def test_half_types_are_really_used(runner, name, with_bfloat16, precision):
    """A result that was not rounded to the half type would be as near as a float32 one."""
    rows = measure(runner, replace(PROBLEMS.get(name, STREAM), precision=precision))
    assert timed(rows) >= {"torch", *with_bfloat16.split() * (precision == "bfloat16" and HAS_BFLOAT16)}
    assert all(row.error > 1e-5 for row in rows if row.samples)


def test_precisions_share_a_process(runner):
    before, names = set(multiprocessing.active_children()), ["torch", "onednn", "openvino"]
    wanted = [("forward", name) for name in names]
    rows = runner.measure_together({replace(LSTM, precision=name): wanted for name in ELEMENT_BYTES})
    assert timed(rows) == set(names)
    assert set(multiprocessing.active_children()) == before
    errors = {row.precision: row.error for row in rows if row.backend == "torch"}
    assert errors["float32"] < errors["float16"] < errors["bfloat16"]


def test_backward_passes_say_how_they_were_split(runner):
    rows = {(row.backend, row.part): row for row in measure(runner, replace(LSTM, training=True), ["native", "torch"])}
    assert all(rows["native", part].samples and not rows["native", part].derived for part in LSTM.training_parts)
    assert rows["torch", "forward"].algorithm == "oneDNN"
    assert "one backward pass" in rows["torch", "backward_weights"].reason

    (row,) = runner.measure(replace(GRU, training=True), [("backward_weights", "torch")])
    assert row.derived == "backward less backward_data" or "lost in their noise" in row.reason


@linux_only
def test_a_row_knows_what_else_ran(runner):
    (row,) = measure(runner, GEMM, ["numpy"])
    assert (row.cpus >= 1, row.other_load is None) == (True, False)


def test_a_run_knows_its_libraries_and_peak(runner):
    assert runner.libraries.keys() >= {"PyTorch", "oneDNN", "ONNX Runtime", "OpenVINO", "SciPy", "BLAS"}
    (row,) = measure(runner, GEMM, ["numpy"])
    assert row.share_of_peak == pytest.approx(2 * 40 * 24 * 56 / row.median / 1e9 / runner.devices["cpu"].peak_gflops)
