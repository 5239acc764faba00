"""`fusedrnn bench model`: the sizes at which it times nodes, and what it calls wrong."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from test_onnx import MODELS, model_of, random_node
from test_onnx_session import around, bench, gru, needs_models, node, retyped, uniform
from test_onnx_takeover import cached, sandwich

from fusedrnn.bench import load
from fusedrnn.bench.checking import judge
from fusedrnn.bench.model.comparison import Comparison
from fusedrnn.bench.model.extents import extents
from fusedrnn.bench.model.feeds import FeedOptions
from fusedrnn.bench.model.node import alone
from fusedrnn.bench.model.whole import Whole
from fusedrnn.bench.results import records
from fusedrnn.onnx import Backend, loading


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
    whole = Whole(tmp_path / "model.onnx", {"x": uniform(200, 2, 4)}, 1, "float32", "all")
    (y, minus), probes = whole.our_session().run(None, whole.feed), whole.expected("")["forward"]
    results = [[y, minus], [y, minus * 1.01], [y * np.nan, minus]]
    assert [judge(arrays, probes).right for arrays in results] == [True, False, False]


def test_the_command_on_a_chaotic_node_beside_one_of_a_fixed_length(tmp_path):
    model = chaotic("bidirectional")
    model.graph.input.append(helper.make_tensor_value_info("frame", onnx.TensorProto.FLOAT, [3, "N", 4]))
    model.graph.node.append(node("RNN", ["frame", "W", "R"], ["z"], hidden_size=64, direction="bidirectional"))
    model.graph.output.add(name="z")
    result = bench(model, tmp_path, "--steps", "200", "--batch-size", "2", "--move", "all")
    assert result.exit_code == 0, result.stderr
    for text in ["T=200, N=2", "T=3, N=2", "y: it amplifies rounding", "the whole model: rounding its inputs"]:
        assert text in result.stdout
    assert "z: " not in result.stdout


def test_only_the_times_of_a_busy_machine_are_marked(tmp_path, monkeypatch):
    loads = iter([0, 1.5])  # during the node's rounds, and during the whole model's
    monkeypatch.setattr(load.Watch, "read", lambda _: {"cpus": 1, "other_load": next(loads)})
    monkeypatch.setattr(records, "UNSTABLE_SPREAD", np.inf)
    result = bench(chaotic(gain=0.5), tmp_path, "--steps", "3")
    table, whole = result.stdout.split("The whole model")
    assert (result.exit_code, "!" in table) == (0, False)
    assert re.search(r"ours [\d,.]+! µs, ONNX Runtime [\d,.]+! µs", whole)
    assert "warning: the machine was busy during 2 of 4 timed rows" in whole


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
    comparison = Comparison(MODELS / f"{name}.onnx", FeedOptions(100, 1), "native", 1, "float32", "auto")
    assert set(comparison._extents) == expected


def test_external_data_behind_links(tmp_path):
    path = cached(declared(sandwich()[0], [5, 2, 4]), tmp_path)
    comparison = Comparison(path, FeedOptions(100, 1), "native", 1, "float32", "all")
    assert (comparison.left_out, comparison.placements["y"].moved) == ("", True)
