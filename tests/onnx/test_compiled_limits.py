"""Models that the compiler must refuse: damaged ones, absurdly large ones, and those that it cannot run."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest
from compiled_support import model_from
from fuzzing import Trials, seeded
from onnx.helper import make_graph, make_node
from random_graphs import RandomGraph
from test_fuzz_onnx import damaged_model, originals

import fusedrnn.onnx
from fusedrnn.graph import ir
from fusedrnn.onnx import importing

X, HUGE = {"x": np.ones((1, 2, 2), "f")}, 2**40


def refusal(steps, constants=(), feed=X, outputs=("y",), opset=20):
    with pytest.raises(ValueError, match="cannot be compiled") as caught:
        fusedrnn.onnx.compile(model_from(steps, feed, outputs, constants, opset))
    return str(caught.value)


def test_damaged_models():
    trials = Trials(ValueError)
    models = [(RandomGraph(seed, 4).model(), {}) for seed in range(6)] + originals()[:4]
    for rng in seeded(60):
        model, feed = rng.choice(models)
        shapes = {name: array.shape for name, array in feed.items() if array.dtype == np.float32}
        constants = {name: array for name, array in feed.items() if name not in shapes}
        with trials.of(contents := damaged_model(rng, model)):
            compiled = fusedrnn.onnx.compile(contents, shapes, constants)
            compiled.run(None, {name: np.ones(shape, "f") for name, shape in compiled.inputs.items()})
    trials.check()


@pytest.mark.parametrize(
    ("operator", "constants", "attributes"),
    [
        ("Tile", [[1, HUGE, HUGE]], {}),
        ("Expand", [[HUGE, 2, 2]], {}),
        ("Pad", [[0, 0, 0, 0, 0, HUGE]], {}),
        ("Pad", [[0, 0, 2**63 - 1, 0, 0, 2**63 - 1]], {"mode": "edge"}),
        ("DFT", [HUGE], {}),
        ("DFT", [100_003], {}),
        ("Resize", [np.ones(0, "f"), np.float32([1, 1, 1e30])], {}),
        ("Resize", [np.ones(0, "f"), np.float32([1, 1, 1e30])], {"mode": "cubic"}),
        ("Conv", [np.ones((1, 2, 1), "f")], {"pads": [0, HUGE]}),
        ("ConvTranspose", [np.ones((2, 1, 2), "f")], {"strides": [HUGE]}),
        ("ConvTranspose", [np.ones((2, 1, 2), "f")], {"dilations": [2**62]}),
        ("ConvTranspose", [np.ones((2, 1, 2), "f")], {"output_padding": [HUGE]}),
        ("MaxPool", [], {"kernel_shape": [10_000], "pads": [9999, 9999]}),
        ("AveragePool", [], {"kernel_shape": [HUGE], "auto_pad": "SAME_UPPER"}),
        ("Col2Im", [[HUGE], [2]], {}),
        ("Einsum", [np.ones(30_000, "f")] * 2, {"equation": "abc,d,e->abcde"}),
        ("Add", [np.ones((HUGE, 0, 1, 1), "f")], {}),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(operator, constants, attributes):
    constants = {f"c{number}": value for number, value in enumerate(constants)}
    tracemalloc.start()
    try:
        message = refusal([make_node(operator, ["x", *constants], ["y"], **attributes)], constants)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert re.search(rf"\({operator}\): .* more than [\d,]+ elements", message)


@pytest.mark.parametrize("operator", ["ConstantOfShape", "HannWindow", "Range", "Max", "Clip", "MatMul"])
def test_a_huge_constant_is_refused_before_it_is_made(operator):
    column = np.ones((1 << 17, 1), "f")
    inputs = {"ConstantOfShape": [[HUGE]], "HannWindow": [HUGE], "Range": [0, HUGE, 1]}.get(
        operator, [column, column.T]
    )
    constants = {f"c{number}": value for number, value in enumerate(inputs)}
    assert re.search(r"more than [\d,]+ elements", refusal([make_node(operator, constants, ["y"])], constants))


def chain(operator, length, *others):
    names = ["x", *(f"v{number}" for number in range(length - 1)), "y"]
    return [make_node(operator, [names[number], *others], [names[number + 1]]) for number in range(length)]


def test_the_limits_are_on_the_whole_model(monkeypatch):
    monkeypatch.setattr(importing, "MOST_READ", 1000)
    monkeypatch.setattr(ir, "MOST_ELEMENTS", 2000)
    monkeypatch.setattr(ir, "MOST_OPERATIONS", 100)
    assert (
        "one of its nodes is refused:\n  'v250' (Transpose): the model's nodes would read more than 1,000"
        in refusal(chain("Transpose", 300))
    )
    assert "more than 100 operations" in refusal(chain("Tanh", 50))
    views = [make_node("Identity", ["c"], [f"y{number}"]) for number in range(3)]
    assert "more than 2,000 elements" in refusal([], {"c": np.ones(2001)}, outputs=["c"])
    assert "read more than 1,000" in refusal(views, {"c": np.ones(400)}, outputs=["y0", "y1", "y2"])
    weights = {"w": np.ones((1, 25, 2), "f"), "r": np.ones((1, 25, 25), "f")}  # the loop's body has its own copy
    steps = [make_node("RNN", ["x", "w", "r"], ["y"], hidden_size=25)]
    assert "more than 2,000 elements" in refusal(steps, weights, {"x": np.ones((2, 2, 2), "f")})


def test_too_many_nodes_inputs_or_outputs():
    names = [f"x{number}" for number in range(1001)]
    assert "20,001 nodes, and at most 20,000" in refusal(chain("Neg", 20_001))
    assert "1,001 inputs or outputs" in refusal([], feed=dict.fromkeys(names, X["x"]), outputs=["x0"])
    assert "1,001 inputs or outputs" in refusal([], dict.fromkeys(names, 1), outputs=names)
    assert "(Sum): it has 1,001 inputs or outputs" in refusal([make_node("Sum", ["x"] * 1001, ["y"])])


def branch(*steps):
    return make_graph(steps, "branch", [], [onnx.ValueInfoProto(name=steps[-1].output[0])])


@pytest.mark.parametrize("depth", [30, 40])
def test_nested_branches_run_as_deep_as_protobuf_reads(depth):
    model = model_from([], X, ["y"], {"yes": True})
    graph = model.graph
    for _ in range(depth):
        graph.node.append(make_node("If", ["yes"], ["y"], else_branch=branch(make_node("TopK", ["x"], ["y"]))))
        graph = graph.node[0].attribute.add(name="then_branch", type="GRAPH").g
        graph.output.add(name="y")
    graph.node.append(make_node("Neg", ["x"], ["y"]))
    if depth == 30:
        np.testing.assert_array_equal(fusedrnn.onnx.compile(model).run(None, X)[0], -X["x"])
    else:
        with pytest.raises(ValueError, match="not a whole ONNX model"):
            fusedrnn.onnx.compile(model)


def test_every_refused_node_is_named_and_no_other():
    branches = {f"{side}_branch": branch(make_node("Det", ["x"], [side], side)) for side in ("then", "else")}
    steps = [
        make_node("Cast", ["x"], ["integers"], "to integers", to=7),
        make_node("Tile", ["x", "huge"], ["tiled"], "too large"),
        make_node("Hardmax", ["tiled"], ["a"], "unknown"),
        make_node("Relu", ["a"], ["b"], "innocent"),
        make_node("Relu", ["b"], ["c"], "foreign", domain="own"),
        make_node("Relu", ["c"], ["d"], "odd attribute", slope=2),
        make_node("ArgMax", ["d"], ["e"], "only on constants"),
        make_node("Shape", ["d"], ["shape"], "innocent"),
        make_node("Mod", ["shape", "shape"], ["f"], "innocent"),
        make_node("If", ["e"], ["g"], "run-time branch", **branches),
        make_node("Det", ["x"], ["unused"], "innocent"),
        make_node("Sum", ["integers", "f", "g"], ["y"], "innocent"),
    ]
    named = re.findall(r"^  '(.*?)' \(", refusal(steps, {"huge": [1, 1, HUGE]}), re.MULTILINE)
    assert sorted(named) == sorted({node.name for node in steps} - {"innocent"} | {"then", "else"})
