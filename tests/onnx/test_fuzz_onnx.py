"""Damaged ONNX models, and small ones that ask for absurd amounts of work."""

import copy
import math

import numpy as np
import onnx
import pytest
from fuzzing import Trials, damaged_bytes, seeded
from onnx import helper, numpy_helper
from support import assert_close
from test_onnx import branching_model, model_of, random_node, runtime

from fusedrnn.onnx import Backend, budget, load
from fusedrnn.onnx.constants import SIMPLE_OPERATORS

ODD = {
    int: [0, 1, 2, 3, 7, 8, 10, 16, 22, 99, -1, 2**31 - 1, 2**62],
    float: [0.0, -1.0, 1e38, math.inf, math.nan],
    str: ["", "X", "W", "R", "Y", "GRU", "LSTM", "clip", "activations", "ai.onnx", *sorted(SIMPLE_OPERATORS)[::4]],
    bytes: [b"", b"\xff", b"reverse", b"Affine", bytes(8)],
}


def computed_model():
    """Its weights come from other nodes, and its recurrent node is in a function."""
    call = helper.make_node("Own", ["X", "W", "R"], ["Y"], domain="own")
    steps = [
        helper.make_node("DequantizeLinear", ["bytes", "scale"], ["wide"]),
        helper.make_node("Reshape", ["wide", "shape"], ["W"]),
        helper.make_node("ConstantOfShape", ["shape"], ["zeros"]),
        helper.make_node("Constant", [], ["one"], value=helper.make_tensor("one", 1, [1], [1])),
        helper.make_node("Add", ["zeros", "one"], ["R"]),
    ]
    body, opsets = [helper.make_node("RNN", ["X", "W", "R"], ["Y"], hidden_size=2)], [helper.make_opsetid("", 14)]
    function = helper.make_function("own", "Own", ["X", "W", "R"], ["Y"], body, opsets)
    feed, constants = {"X": np.ones((3, 1, 2), "f")}, {"bytes": np.ones(4, "int8"), "scale": np.float32(0.1)}
    model = model_of([*steps, call], feed, ["Y"], constants | {"shape": [1, 2, 2]}, functions=[function])
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model, feed


def originals():
    changes = {"activations": ["HardSigmoid", "Tanh", "Elu"], "activation_alpha": [0.2, 0.5], "clip": 3.0}
    nodes = [random_node("LSTM", **changes), random_node("GRU", direction="bidirectional", linear_before_reset=1)]
    return [*nodes, branching_model(), computed_model(), computed_model()]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name
        for part in () if field.message_type is None else value if hasattr(value, "extend") else [value]:
            yield from _fields(part)


def damaged_model(rng, original):
    if rng.random() < 0.25:
        return damaged_bytes(rng, original.SerializeToString())
    model = copy.deepcopy(original)
    for _ in range(rng.choice([1, 1, 2])):
        message, name = rng.choice(list(_fields(model)))
        value = getattr(message, name)
        try:
            if rng.random() < 0.15:
                message.ClearField(name)
            elif type(value) in ODD:
                setattr(message, name, rng.choice(ODD[type(value)]))
            elif hasattr(value, "extend"):
                index = rng.randrange(len(value))
                if type(value[index]) in ODD and rng.random() < 0.6:
                    value[index] = rng.choice(ODD[type(value[index])])
                else:
                    value.append(value[index]) if rng.random() < 0.5 else value.pop(index)
        except ValueError:  # the field cannot hold it
            continue
    return model.SerializeToString()


@pytest.mark.filterwarnings("ignore:no layer was loaded")
def test_damaged_models(tmp_path):
    trials, models, path = Trials(ValueError), originals(), tmp_path / "model.onnx"
    for rng in seeded(150):
        model, feed = rng.choice(models)
        path.write_bytes(contents := damaged_model(rng, model))
        with trials.of(contents):
            load(path, "reference")
        with trials.of(contents), np.errstate(all="ignore"):
            Backend.prepare(path, backend="reference").run(feed)
    trials.check()


def with_weights_from(*steps, layers=1):
    one, count = np.ones((1, 1, 1), "f"), 1 << 17
    constants = {"R": one, "column": np.ones((count, 1), "f"), "row": np.ones((1, count), "f"), "side": [1, count]}
    constants |= {
        "picks": np.zeros(count, int),
        "empty": np.ones((0, 1 << 40), "f"),
        "first": [0],
        "end": 2**60,
        "1": 1,
    }
    constants |= {"bytes": np.ones((1, count), "int8"), "scales": np.ones(count, "f")}
    made = [helper.make_node(operator, inputs, [output], **dict(rest)) for operator, inputs, output, *rest in steps]
    made += [helper.make_node("RNN", ["X", "W", "R"], [f"Y{index}"], "same") for index in range(layers)]
    return model_of(made, {"X": one}, ["Y0"], constants)


@pytest.mark.parametrize(
    "step",
    [
        ("Add", ["column", "row"], "W"),
        ("MatMul", ["column", "row"], "W"),
        ("Gemm", ["row", "column"], "W", ("transA", 1), ("transB", 1)),
        ("Expand", ["column", "side"], "W"),
        ("Tile", ["row", "side"], "W"),
        ("Gather", ["row", "picks"], "W"),
        ("Concat", ["row"] * 100_000, "W", ("axis", 0)),
        ("Range", ["1", "end", "1"], "W"),
        ("ReduceSum", ["empty", "first"], "W"),
        ("Split", ["R"], "W", ("num_outputs", 2**40)),
        ("DequantizeLinear", ["bytes", "scales"], "W", ("axis", 0)),
        ("DequantizeLinear", ["bytes", "row"], "W", ("block_size", 2**20)),
    ],
    ids=lambda step: step[0],
)
def test_an_absurd_weight_is_refused_before_it_is_made(step):
    with pytest.raises(ValueError, match="more than 268,435,456 elements"):
        load(with_weights_from(step))


def test_the_limit_is_on_the_whole_model(monkeypatch):
    monkeypatch.setattr(budget, "MOST_ELEMENTS", 10)
    chain = [("Neg", ["R" if index == 0 else f"v{index}"], f"v{index + 1}") for index in range(30)]
    assert list(load(with_weights_from(("Neg", ["R"], "W"), layers=3))) == ["same", "same#2", "same#3"]
    for model in (with_weights_from(*chain, ("Neg", ["v30"], "W")), with_weights_from(("Neg", ["R"], "W"), layers=30)):
        with pytest.raises(ValueError, match="more than 10 elements"):
            load(model)


def calling(depth, body):
    """`body` gives a function's nodes, from a maker of calls to the next function."""

    def call(level):
        name, domain = (f"F{level}", "own") if level < depth else ("Identity", "")
        return lambda source, result: helper.make_node(name, [source], [result], domain=domain)

    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("own", 1)]
    functions = [helper.make_function("own", f"F{n}", ["a"], ["b"], body(call(n + 1)), opsets) for n in range(depth)]
    model = model_of([call(0)("X", "Y")], {"X": np.ones(1, "f")}, ["Y"], functions=functions)
    model.opset_import.append(opsets[1])
    return model


def passing_its_graph_on_twice(call):
    branches = [
        onnx.AttributeProto(name=f"{name}_branch", ref_attr_name="g", type="GRAPH") for name in ("then", "else")
    ]
    node, choice = call("a", "b"), onnx.NodeProto(op_type="If", input=["a"], output=["c"], attribute=branches)
    node.attribute.append(helper.make_attribute("g", helper.make_graph([choice], "g", [], [])))
    return [node]


@pytest.mark.parametrize(
    ("depth", "body", "message"),
    [
        (40, lambda call: [call("a", "m"), call("m", "b")], "would add more than 256 MiB"),
        (40, passing_its_graph_on_twice, "would add more than 256 MiB"),
        (65, lambda call: [call("a", "b")], "more than 64 deep"),
        (1, lambda call: [helper.make_node("F0", ["a"], ["b"], domain="own")], "call themselves"),
    ],
)
def test_functions_that_grow_without_bound(depth, body, message):
    with pytest.raises(ValueError, match=message):
        load(calling(depth, body))


def test_functions_at_the_limit():
    assert Backend.prepare(calling(64, lambda call: [call("a", "b")])).run([np.float32([3])])[0] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph.node[0].attribute.append(helper.make_attribute("activations", 3)), "STRINGS, got INT"),
        (lambda graph: graph.node[0].attribute.append(graph.node[0].attribute[0]), "hidden_size twice"),
        (lambda graph: graph.node[0].input.append("initial_h"), "at most 6 inputs"),
        (lambda graph: graph.node[0].input.__setitem__(0, ""), "no input X"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 99), "initializer 'W' is damaged"),
        (lambda graph: graph.initializer[0].MergeFrom(onnx.TensorProto(data_type=22, dims=[2**30])), "'W' is damaged"),
        (lambda graph: graph.initializer[2].CopyFrom(numpy_helper.from_array(np.ones((1, 54)), "B")), "W's type"),
    ],
)
def test_the_fault_in_a_node_is_named(change, message):
    model, _ = random_node("GRU")
    change(model.graph)
    with pytest.raises(ValueError, match=message):
        load(model)


def test_the_back_end_runs_quantised_weights_of_an_older_opset():
    model, feed = computed_model()
    assert_close(Backend.prepare(model).run(feed)[0], runtime(model, feed)[0])
