"""Each CPU back end gives right answers for what it can do, and a reason for what it cannot."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from bench_support import CONV, GEMM, GRU, LSTM, PROBLEMS, measure
from support import needs_onednn

from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.backends.native import Native
from fusedrnn.bench.backends.streaming import streamed
from fusedrnn.bench.checking import judge
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.rows import Settings
from fusedrnn.bench.runner import Runner
from fusedrnn.bench.shapes.kinds import RnnShape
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
    ("problem", "able"),
    [
        (GEMM, f"torch onednn {GRAPHS}"),
        (CONV, "onednn onnxruntime"),
    ],
)
def test_int8(runner, problem, able):
    rows = measure(runner, replace(problem, precision="int8"))
    assert timed(rows) >= set(able.split())
    assert all(row.error == 0 for row in rows if row.samples)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn_tanh"])
def test_int8_layers(runner, cell, stream):
    shape = RnnShape(20, 3, 1, cell, 9, 2) if stream else GRU.shape._replace(cell=cell)
    rows = measure(runner, Rnn(shape, stream=stream, precision="int8"))
    able = {"native": True, "torch": stream or cell != "rnn_tanh", "onnxruntime": cell == "lstm"}
    able["torch-unfused"] = stream
    assert timed(rows) == {name for name in able if able[name]}
    assert all(row.error > 1e-3 for row in rows if row.samples)
    assert cell == "lstm" or any("ONNX Runtime quantises only LSTM" in row.reason for row in rows)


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
    assert (half.peak_gflops, byte.peak_gflops) == (runner.devices["cpu"].peak_gflops, None)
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
@pytest.mark.parametrize("name", ["gemm", "training conv", "gru", "training network"])
def test_half_types_are_really_used(runner, name, precision):
    rows = measure(runner, replace(PROBLEMS[name], precision=precision))
    assert "torch" in timed(rows)
    assert all(row.error > 1e-5 for row in rows if row.samples)


def test_backward_passes_say_how_they_were_split(runner):
    rows = {(row.backend, row.part): row for row in measure(runner, replace(LSTM, training=True), ["native", "torch"])}
    assert all(rows["native", part].samples and not rows["native", part].derived for part in LSTM.training_parts)
    assert rows["torch", "forward"].algorithm == "oneDNN"
    assert "one backward pass" in rows["torch", "backward_weights"].reason

    (row,) = runner.measure(replace(GRU, training=True), [("backward_weights", "torch")])
    assert row.derived == "backward less backward_data" or "lost in their noise" in row.reason


def test_a_run_knows_its_libraries_and_peak(runner):
    assert runner.libraries.keys() >= {"PyTorch", "oneDNN", "ONNX Runtime", "OpenVINO", "SciPy", "BLAS"}
    (row,) = measure(runner, GEMM, ["numpy"])
    assert row.share_of_peak == pytest.approx(2 * 40 * 24 * 56 / row.median / 1e9 / runner.devices["cpu"].peak_gflops)
