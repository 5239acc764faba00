"""`fusedrnn bench model`: the state that it feeds back, what it times and prints, and what it calls wrong."""

import json
import re
import time
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper
from test_onnx import MODELS, model_of, random_node
from test_onnx_session import around, gru, needs_models, node, retyped, uniform
from test_onnx_takeover import cached, sandwich
from typer.testing import CliRunner

import fusedrnn
from fusedrnn.bench import load
from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.checking import judge
from fusedrnn.bench.model import backends
from fusedrnn.bench.model.comparison import Comparison
from fusedrnn.bench.model.extents import extents
from fusedrnn.bench.model.feeds import FeedOptions
from fusedrnn.bench.model.node import alone
from fusedrnn.bench.model.state import find_state
from fusedrnn.bench.model.whole import Whole
from fusedrnn.bench.rows import Settings
from fusedrnn.bench.timing import Stopwatch, Work
from fusedrnn.cli.main import app
from fusedrnn.onnx import Backend, ModelStream, export, loading


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    """With one thread no back end tries two counts, and only one test pays for importing OpenVINO."""
    fusedrnn.set_num_threads(1)
    if "openvino" not in request.node.name:
        monkeypatch.setitem(ENTRIES, "openvino", ENTRIES["openvino"]._replace(needs=["absent_openvino"]))


def bench(model, folder, *arguments):
    onnx.save(model, folder / "model.onnx")
    command = ["bench", "model", str(folder / "model.onnx"), "--repeats", "1", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def cells(result, label):
    """Returns the cells of each line with that label in the whole model's table."""
    return [found.split() for found in re.findall(rf"^{label}  +(.*)", result.stdout, re.MULTILINE)]


def compared(path, *settings):
    return Comparison(path, FeedOptions(100, 1, *settings), "native", Settings("model", 1), "float32", "auto")


def leaky(gain=0.5):
    """A cell that is written out, so that the model has no recurrent node."""
    steps = [node("MatMul", ["h", "R"], ["r"]), node("Add", ["x", "r"], ["sum"])]
    steps += [node("Neg", ["sum"], ["y"]), node("Tanh", ["sum"], ["hn"])]
    weights, frame = {"R": uniform(64, 64, scale=gain * (3 / 64) ** 0.5)}, uniform(1, 64)
    model = declared(model_of(steps, {"x": frame, "h": frame}, ["y", "hn"], weights), [1, 64])
    model.graph.input[1].type.CopyFrom(model.graph.input[0].type)
    return model


def declared(model, shape):
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    return model


def chaotic(direction="forward", gain=4):
    """With tanh, recurrent weights of a gain well above 1 give chaos."""
    lanes = 1 + (direction == "bidirectional")
    weights = {"W": uniform(lanes, 64, 4), "R": uniform(lanes, 64, 64, scale=gain * (3 / 64) ** 0.5)}
    steps = [node("RNN", ["x", "W", "R"], ["y"], "y", hidden_size=64, direction=direction)]
    return declared(model_of(steps, {"x": uniform(1)}, ["y"], weights), ["T", "N", 4])


def is_right(model, precision="float32", spoil=lambda layer: None, steps=200):
    problem = alone(next(loading.find(model, "native")), steps, 2, precision)
    spoil(layer := problem.layer("native"))
    results = problem.like_onnx(layer.freeze(precision)(problem.x(), problem.state()))
    return judge(results, problem.expected("")["forward"]).right, problem.compared_steps


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_chaotic_layer_is_right_and_a_spoilt_one_wrong(direction, precision):
    def spoil(layer):
        weights = layer.params["weight_hh_l0" + "_reverse" * layer.bidirectional]
        weights[...] = weights * 1.01 if precision == "float32" else weights.T.copy()

    right, steps = is_right(chaotic(direction), precision)
    assert (right, 2 <= steps < 100) == (True, True)
    assert is_right(chaotic(direction), precision, spoil) == (False, steps)


def test_onnx_runtime_is_far_from_float64_on_that_layer():
    problem = alone(next(loading.find(model := chaotic(), "native")), 200, 2, "float32")
    (exact,) = Backend.run_model(*retyped(model, {"x": problem.x()}, "float64"), backend="reference")
    errors = np.abs(problem._theirs() - exact)
    assert errors[: problem.compared_steps].max() < 1e-3 < 0.5 < errors.max()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_stable_layer_is_compared_at_every_step(precision):
    assert is_right(chaotic(gain=0.5), precision) == (True, 200)


@pytest.mark.parametrize("operator", ["GRU", "LSTM"])
def test_a_single_step_checks_the_recurrent_weights(operator):
    model = random_node(operator)[0]
    assert is_right(model, steps=1) == (True, 1)
    assert is_right(model, spoil=lambda layer: layer.params["weight_hh_l0"].fill(0), steps=1) == (False, 1)


def test_only_the_chaotic_outputs_of_a_model_are_excused(tmp_path):
    model = chaotic()
    model.graph.node.append(node("Neg", ["x"], ["minus"]))
    model.graph.output.add(name="minus")
    onnx.save(model, tmp_path / "model.onnx")
    whole = Whole(tmp_path / "model.onnx", {"x": uniform(200, 2, 4)}, "float32", "all", ["y", "minus"])
    (y, minus), probes = whole.roll_out(partial(whole.our_session(1).run, None)), whole.expected("")["run"]
    results = [[y, minus], [y, minus * 1.01], [y * np.nan, minus]]
    assert [judge(arrays, probes).right for arrays in results] == [True, False, False]


def test_the_command_on_a_chaotic_node_beside_one_of_a_fixed_length(tmp_path):
    model = chaotic("bidirectional")
    model.graph.input.append(helper.make_tensor_value_info("frame", onnx.TensorProto.FLOAT, [3, "N", 4]))
    model.graph.node.append(node("RNN", ["frame", "W", "R"], ["z"], hidden_size=64, direction="bidirectional"))
    model.graph.output.add(name="z")
    result = bench(model, tmp_path, "--steps", "200", "--batch-size", "2", "--move", "all")
    assert result.exit_code == 0, result.stderr
    for text in ["T=200, N=2", "T=3, N=2", "y: it amplifies rounding", "so the check is loose"]:
        assert text in result.stdout
    assert "z: " not in result.stdout


def test_extents_are_declared_or_seen_in_a_run():
    branch = helper.make_graph([gru("kept", "inner")], "branch", [], [onnx.ValueInfoProto(name="inner")])
    steps = [
        gru("x", "y"),
        node("Compress", ["x", "keep"], ["kept"], axis=0),
        node("If", ["test"], ["z"], then_branch=branch, else_branch=branch),
    ]
    model, feed = around(steps, ["y", "z"], (), {"keep": np.arange(5) < 3, "test": np.array(True)})
    model = declared(model, [5, "N", 4])
    assert extents(model, None) == [(5, 0), (0, 0), (0, 0)]
    assert extents(model, feed) == [(5, 2), (0, 0), (3, 2)]  # the attribute else_branch comes first
    assert extents(declared(around([gru("x", "y", layout=1)], ["y"])[0], [2, 7, 4]), None) == [(7, 2)]


@needs_models
@pytest.mark.parametrize(("name", "expected"), [("dtln_1", {(1, 1)}), ("gtcrn_simple", {(1, 1), (33, 1), (1, 33)})])
def test_the_extents_of_real_models(name, expected):
    model, call = onnx.load(MODELS / f"{name}.onnx"), json.loads((MODELS / "calls.json").read_text())[name]
    assert set(extents(model, {name: uniform(*shape) for name, shape in call["shapes"].items()})) == expected


def test_external_data_behind_links(tmp_path):
    path = cached(declared(sandwich()[0], [5, 2, 4]), tmp_path)
    comparison = Comparison(path, FeedOptions(100, 1), "native", Settings("model", 1), "float32", "all")
    assert (comparison.left_out, comparison.placements["y"].moved) == ("", True)


def test_the_whole_model_comes_first_beside_openvino(tmp_path):
    pytest.importorskip("openvino")
    result = bench(leaky(), tmp_path, "--precision", "int8", "--kernels", "1")
    assert result.exit_code == 0, result.stderr
    assert result.stdout.startswith("The whole model in int8, on x (1, 64), h (1, 64)\nState fed back: h=hn\n")
    (errors,), medians, tails = (cells(result, label) for label in ("difference", ".*median", "  99th percentile"))
    assert [0 < float(error) < 0.05 for error in errors] == [True, True, False, True]
    medians, tails = (np.array([[float(re.sub("[,!]", "", c)) for c in row] for row in t]) for t in (medians, tails))
    assert (medians.shape, (medians <= tails).all()) == ((2, 4), True)
    assert [row[2] for row in cells(result, "  gain")] == ["1.00x", "1.00x"]
    for text in ["in 100 calls", "InferenceSession compiled the model", "fused kernel", "no RNN, GRU or LSTM node"]:
        assert text in result.stdout


def test_a_model_that_cannot_be_compiled_keeps_its_other_reports(tmp_path, monkeypatch):
    loads = iter([1.5, 0])  # during the whole model's rounds, and during the node's
    monkeypatch.setattr(load.Watch, "read", lambda _: {"cpus": 1, "other_load": next(loads)})
    model = export(fusedrnn.GRU(3, 4, seed=0), state=True, lengths=True)
    model.graph.node.append(node("NonZero", ["x"], ["places"], "odd"))
    model.graph.output.add(name="places")
    np.save(tmp_path / "h0.npy", uniform(1, 2, 4))
    arguments = ["--steps", "7", "--batch-size", "2", "--move", "all", "--value", f"h0={tmp_path / 'h0.npy'}"]
    result = bench(model, tmp_path, *arguments)
    assert result.exit_code == 0, result.stderr
    ((stream, session, _, openvino),) = cells(result, "threads")
    assert (stream, session, openvino) == ("skipped", "1", "skipped")
    assert 0 < float(cells(result, "difference")[0][0]) < 1e-5
    assert re.search("compiled stream: skipped: .*'odd'", result.stdout)
    for text in ["x (7, 2, 3), h0 (1, 2, 4)", "h0=h", "OpenVINO: skipped: it needs", "moved: GRU_y_0", "GRU 3>4"]:
        assert text in result.stdout
    assert "fused kernel" not in result.stdout
    whole, nodes, warning = re.split("Each recurrent node|! marks", result.stdout)
    assert (whole.count("!"), nodes.count("!"), "busy during 4 of 6 timed rows" in warning) == (4, 0, True)


def test_a_stream_that_loses_its_state_is_wrong(tmp_path, monkeypatch):
    onnx.save(leaky(), tmp_path / "model.onnx")
    whole, step = compared(tmp_path / "model.onnx").whole, ModelStream.step

    def stream_is_right():
        return judge(backends.Ours("native", 1).whole(whole)["step"].results(None), whole.expected("")["step"]).right

    assert stream_is_right()
    monkeypatch.setattr(ModelStream, "step", lambda self, x: (self.reset(), step(self, x))[1])
    assert not stream_is_right()


def test_a_wrong_result_fails_the_command_and_gets_no_time(tmp_path, monkeypatch):
    right_answers = Whole.right_answers  # which only this process calls
    monkeypatch.setattr(Whole, "right_answers", lambda self: [array * 1.01 for array in right_answers(self)])
    result = bench(leaky(), tmp_path)
    assert (result.exit_code, cells(result, "threads")) == (1, [["failed", "failed", "failed", "skipped"]])
    assert "compiled stream: wrong result" in result.stderr


def test_calls_are_compared_only_until_rounding_has_grown(tmp_path):
    onnx.save(leaky(gain=4), tmp_path / "model.onnx")
    found = compared(tmp_path / "model.onnx")
    assert (found.is_shortened, 1 < found.whole.calls < 100, found.whole.chaos) == (True, True, 0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "given", "expected"),
    [
        ("x h0 c0", "y cn hn", [], {"h0": "hn", "c0": "cn"}),
        ("x prev_a b_in", "y b_out next_a", [], {"prev_a": "next_a", "b_in": "b_out"}),
        ("input_1 input_2 input_3", "output_0 output_1 output_2", [], {"input_2": "output_1", "input_3": "output_2"}),
        ("audio_in far", "audio_out", [], {}),
        ("mic far", "clean echo", [], {}),
        ("h x", "h_out y", [], {"h": "h_out"}),
        ("x h", "hn", [], {"h": "hn"}),
        ("x h", "y hn", ["none"], {}),
        ("h x", "y z", ["h=y"], {"h": "y"}),
    ],
)
def test_state_is_paired_by_name_and_then_in_order(inputs, outputs, given, expected):
    feed, results = (dict.fromkeys(names.split(), uniform(1, 4)) for names in (inputs, outputs))
    feed |= {"input_1": uniform(1, 5)} if "input_1" in feed else {}  # an input shaped like the signal is no state
    assert find_state(feed, results, given) == expected


@needs_models
def test_the_state_of_real_models_is_guessed():
    for name, call in json.loads((MODELS / "calls.json").read_text()).items():
        session = Whole(MODELS / f"{name}.onnx", {}, "float32", "auto").their_session()
        given = {name: uniform(*shape) for name, shape in call["shapes"].items()} | call.get("constants", {})
        feed = {value.name: np.array(given[value.name]) for value in session.get_inputs()}
        results = dict(zip((value.name for value in session.get_outputs()), session.run(None, feed), strict=True))
        assert find_state(feed, results, []) == call["state"]


@pytest.mark.parametrize("period", [0, 0.25])
def test_single_calls_are_timed_at_their_pace(period, monkeypatch):
    now, starts = [0.0], []

    def spend(seconds):
        now[0] += seconds

    def call():
        starts.append(now[0])
        spend(2**-9 if len(starts) % 5 else 2**-7)

    monkeypatch.setattr(time, "sleep", spend)
    watch = Stopwatch(Work(call, period=period), lambda: None, lambda: now[0])
    watch.warm_up()
    samples = watch.samples()
    assert (len(samples) >= 10, set(samples)) == (True, {2**-9, 2**-7})
    assert list(np.diff(starts[-10:])) == ([period] * 9 if period else samples[-10:-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "z=1"], "one of the inputs x, count"),
        (["--shape", "x=1,-2"], "--shape must be like"),
        (["--shape", "x=99999,99999,4"], "more than 268,435,456 elements"),
        (["--shape", "x=5,2,4"], "give --value count=?"),
        (["--value", "count=1", "--shape", "x=5,0,4"], "must not be empty"),
        (["--value", "count=1.5"], "a number that suits int64"),
        (["--value", "count=absent.npy"], "absent.npy: No such file"),
        (["--value", "count=1", "--shape", "x=5,2,3"], "ONNX Runtime fails on these inputs"),
        (["--value", "count=1", "--shape", "x=5,2,4", "--state", "y=x"], "one of the inputs x, count"),
        (["--value", "count=1", "--shape", "x=5,2,4", "--state", "count=y"], "size and type (there is none), got 'y'"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path):
    model, _ = around([gru("x", "y")], ["y"], (), {"count": np.array(1)})
    result = bench(model, tmp_path, *arguments)
    assert (result.exit_code, message in result.stderr, len(result.stderr.splitlines())) == (1, True, 1)


@pytest.mark.parametrize(
    "header",
    [b"{'descr': '<i8', ", b"{[]: 1}", b"{'descr': '<i8', 'fortran_order': False, 'shape': (%d,)}" % 10**30, b"{}"],
)
def test_a_damaged_array_is_refused(header, tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header)
    model, _ = around([gru("x", "y")], ["y"], (), {"count": np.array(1)})
    result = bench(model, tmp_path, "--value", f"count={tmp_path / 'a.npy'}")
    assert (result.exit_code, "is not a NumPy array" in result.stderr) == (1, True)
