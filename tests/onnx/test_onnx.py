import importlib
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import ROOT, Case, assert_close, assert_same_bits, flat
from typer.testing import CliRunner

import fusedrnn
from fusedrnn.cli.main import app
from fusedrnn.onnx import Backend, export, load, nodes

MODELS = ROOT.parent / "shared" / "data" / "models"
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def model_of(steps, inputs, outputs, constants=(), **options):
    def values(arrays):
        kinds = {name: helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype) for name, array in arrays.items()}
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]

    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(constants).items()]
    graph = helper.make_graph(steps, "graph", values(inputs), [onnx.ValueInfoProto(name=n) for n in outputs], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8, **options)


def runtime(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def random_node(operator, absent=(), **attributes):
    """A model of one node, and its inputs. T is 5, N 4, I 3 and H 9."""
    rng, lanes, rows = (
        np.random.default_rng(0),
        1 + (attributes.get("direction") == "bidirectional"),
        9 * GATES[operator],
    )
    shapes = [(5, 4, 3), (lanes, rows, 3), (lanes, rows, 9), (lanes, 2 * rows), 4, *[(lanes, 4, 9)] * 2, (lanes, 27)]
    roles = nodes.INPUTS[: 8 if operator == "LSTM" else 6]
    arrays = {role: rng.uniform(-0.7, 0.7, shape).astype("f") for role, shape in zip(roles, shapes, strict=False)}
    arrays = {r: a for r, a in (arrays | {"sequence_lens": np.array([3, 5, 0, 1], "i")}).items() if r not in absent}
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (operator == "LSTM")]
    node = helper.make_node(operator, [r * (r in arrays) for r in roles], outputs, "node", hidden_size=9, **attributes)
    constants = {role: arrays.pop(role) for role in nodes.WEIGHTS if role in arrays}
    return model_of([node], arrays, outputs, constants), arrays


def test_onnxs_own_conformance_cases():
    with warnings.catch_warnings(action="ignore"):
        collected = importlib.import_module("onnx.backend.test.case.node")
        for name in ("rnn", "gru", "lstm"):
            importlib.import_module(f"{collected.__name__}.{name}")
    conformance = [case for case in collected._NodeTestCases if nodes.is_recurrent(case.model.graph.node[0])]
    assert len(conformance) >= 18
    for case in conformance:
        for inputs, expected in case.data_sets:
            for got, want in zip(Backend.run_model(case.model, inputs), expected, strict=True):
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol, err_msg=case.name, strict=True)


BOTH = {"direction": "bidirectional"}
ATTRIBUTES = [
    *((operator, {"direction": way}) for operator in GATES for way in ("forward", "reverse", "bidirectional")),
    *((operator, {"clip": 0.4}) for operator in GATES),
    ("GRU", {"linear_before_reset": 1, "clip": 0.5, **BOTH}),
    ("LSTM", {"input_forget": 1, **BOTH}),
    ("RNN", {"activations": ["Relu", "Softplus"], **BOTH}),
    ("RNN", {"activations": ["ThresholdedRelu", "LeakyRelu"], "activation_alpha": [0.2, 0.1], **BOTH}),
    ("GRU", {"activations": ["HardSigmoid", "Softsign"], "linear_before_reset": 1}),
    (
        "LSTM",
        {
            "activations": ["Sigmoid", "Elu", "ScaledTanh", "HardSigmoid", "Tanh", "Affine"],
            "activation_alpha": [0.7, 1.2, 0.3, 0.8],
            "activation_beta": [0.6, 0.4, 0.1],
            **BOTH,
        },
    ),
]


@pytest.mark.parametrize(("operator", "attributes"), ATTRIBUTES)
def test_against_onnx_runtime(operator, attributes):
    model, feed = random_node(operator, **attributes)
    expected, prepared = runtime(model, feed), Backend.prepare(model)
    assert_close([prepared.run(feed), prepared.run(list(feed.values()))], [expected, expected])

    layer = load(model)["node"]
    exported = export(layer, state=True, lengths=True)
    onnx.checker.check_model(exported, full_check=True)
    names = {"X": "x", "sequence_lens": "lengths", "initial_h": "h0", "initial_c": "c0"}
    y, *states = runtime(exported, {names[role]: array for role, array in feed.items()})
    assert_same_bits([y.reshape(5, 4, -1, 9).swapaxes(1, 2), *states], expected)


@pytest.mark.parametrize("absent", [("B", "P", "sequence_lens"), ("initial_h", "P"), ("initial_c", "initial_h")])
def test_absent_inputs(backend, absent):
    model, feed = random_node("LSTM", (*absent, "sequence_lens"), **BOTH)
    assert_close(Backend.prepare(model, backend=backend).run(feed), runtime(model, feed))


def test_layout_1_is_the_transposed_run():
    model, feed = random_node("LSTM", **BOTH)
    y, *states = runtime(model, feed)
    swapped = {role: array.swapaxes(0, 1) if array.ndim == 3 else array for role, array in feed.items()}
    got = Backend.run_model(random_node("LSTM", layout=1, **BOTH)[0], swapped)
    assert_close(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("attributes", "expected"), [({}, 0.995055), ({"activations": ["Relu"]}, 3), ({"clip": 0.5}, 0.462117)]
)
def test_a_single_node_whose_weights_are_inputs(attributes, expected, dtype):
    node = helper.make_node("RNN", ["X", "W", "R"], ["", "h"], **attributes)
    (h,) = Backend.run_node(node, [np.full((1, 1, 1), value, dtype) for value in (3, 1, 0)])
    assert (h.dtype, h.item()) == (dtype, pytest.approx(expected, abs=max(1e-6, float(np.finfo(dtype).eps))))


def test_weights_that_are_inputs_are_never_stale():
    feed = {name: np.ones((1, 1, 1), "f") for name in "XWR"}
    prepared = Backend.prepare(model_of([helper.make_node("RNN", list(feed), ["Y"])], feed, ["Y"]))
    assert prepared.run(feed).Y.any()
    feed["W"][...] = 0
    assert not prepared.run(feed)["Y"].any()
    with pytest.raises(ValueError, match="RNN node 'Y': x must have shape"):
        prepared.run(feed | {"X": np.ones((1, 1, 2), "f")})


@pytest.mark.parametrize("cell", ["gru", "gru_reset_before", "lstm", "rnn_relu"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_exported_stack(cell, batch_first, tmp_path):
    case = Case(cell, layers=3, directions=2, bias=batch_first)
    layer, x = case.layer(batch_first=batch_first), case.inputs()[0]
    export(layer, tmp_path / "layer.onnx")
    assert_close(runtime(onnx.load(tmp_path / "layer.onnx"), {"x": x}), flat(layer(x)))
    assert_close(Backend.run_model(tmp_path / "layer.onnx", x), flat(layer(x)))


def test_what_onnx_lacks_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="nothing like proj_size"):
        export(fusedrnn.LSTM(2, 3, proj_size=1), tmp_path / "layer.onnx")
    assert not list(tmp_path.iterdir())


def branching_model():
    """A node in each branch of an If, with weights that are computed outside it."""
    inner = helper.make_node("RNN", ["X", "W", "R"], ["Y"], hidden_size=1)
    branch = helper.make_graph([inner], "branch", [], [onnx.ValueInfoProto(name="Y")])
    steps = [
        helper.make_node("Constant", [], ["two"], value=numpy_helper.from_array(np.full((1, 1, 1), 2, "f"))),
        helper.make_node("Mul", ["two", "R"], ["W"]),
        helper.make_node("If", ["test"], ["out"], then_branch=branch, else_branch=branch),
    ]
    feed = {"X": np.ones((1, 1, 1), "f"), "test": np.array(True)}
    return model_of(steps, feed, ["out"], {"R": np.full((1, 1, 1), 0.25, "f")}), feed


def test_a_function_with_a_default_attribute_and_another_opset():
    model, feed = random_node("GRU", absent=("sequence_lens", "initial_h"), clip=0.3)
    inner = onnx.NodeProto.FromString(model.graph.node[0].SerializeToString())
    del inner.input[4:]
    inner.attribute.append(onnx.AttributeProto(name="linear_before_reset", ref_attr_name="after", type="INT"))
    opsets, defaults = [helper.make_opsetid("", 15)], [helper.make_attribute("after", 1)]
    model.functions.append(helper.make_function("own", "F", inner.input, inner.output, [inner], opsets, None, defaults))
    model.graph.node[0].CopyFrom(helper.make_node("F", inner.input, inner.output, domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.ir_version = 9
    assert [(layer.reset_after, layer.clip > 0) for layer in load(model).values()] == [(True, True)]
    assert_close(Backend.run_model(model, feed), runtime(model, feed))


def test_quantised_weights_load_and_a_quantised_operator_is_named():
    steps = [
        helper.make_node("DequantizeLinear", ["Q", "scale"], ["W"]),
        helper.make_node("RNN", ["X", "W", "W"], ["Y"]),
        helper.make_node("DynamicQuantizeLSTM", ["X"], ["Z"], domain="com.microsoft"),
    ]
    model = model_of(steps, {"X": np.float32(0)}, ["Y"], {"Q": np.full((1, 1, 1), 3, "i1"), "scale": np.float32(0.5)})
    with pytest.warns(UserWarning, match="DynamicQuantizeLSTM node 'Z'"):
        assert load(model, strict=False)["Y"].params["weight_hh_l0"].item() == 1.5


@pytest.mark.parametrize(("of_node", "of_opset"), [("ai.onnx", "ai.onnx"), ("", "ai.onnx"), ("ai.onnx", "")])
def test_the_standard_domain_by_its_long_name(of_node, of_opset):
    model, feed = random_node("GRU")
    model.graph.node[0].domain, model.opset_import[0].domain = of_node, of_opset
    before = model.SerializeToString()
    assert Backend.is_compatible(model)
    assert_close(list(Backend.run_model(model, feed)), runtime(model, feed))
    assert list(load(model)) == ["node"]
    assert model.SerializeToString() == before


def test_the_back_end_refuses_other_operators_options_and_inputs():
    model, feed = random_node("RNN")
    with pytest.raises(TypeError, match="got 'backnd'"):
        Backend.prepare(model, backnd="onednn")
    with pytest.raises(ValueError, match="got 'h0'"):
        Backend.run_model(model, feed | {"h0": feed["initial_h"]})
    model.graph.node.append(helper.make_node("Softmax", ["Y"], ["P"]))
    assert not Backend.is_compatible(model)
    with pytest.raises(ValueError, match="cannot run Softmax"):
        Backend.prepare(model)


def test_subgraphs_and_computed_weights():
    model, feed = branching_model()
    assert {name: layer.params["weight_ih_l0"].item() for name, layer in load(model).items()} == {"Y": 0.5, "Y#2": 0.5}
    assert Backend.run_model(model, feed).out.item() == pytest.approx(np.tanh(0.5))


@pytest.mark.parametrize(
    ("steps", "attributes", "message"),
    [
        ([("Identity", ["X"])], {}, "W is not known, for it depends on 'X'"),
        ([("Identity", ["W"])], {}, "has a cycle"),
        ([("RandomUniformLike", ["R"])], {}, "RandomUniformLike node"),
        ([("ConstantOfShape", ["huge"])], {}, "more than 268,435,456 elements"),
        ([("Identity", ["R"])], {"activations": ["Gelu"]}, "the activation 'Gelu'"),
        ([("Identity", ["R"])], {"hidden_size": 10**9}, "W must have shape"),
        ([("Identity", ["R"])], {"activation_alpha": [0.3]}, "that no activation takes"),
        ([("Identity", ["R"])], {"layout": 2}, "layout must be from 0 to 1"),
        ([("Identity", ["R"])], {"zoneout": 0.5}, "unknown attribute 'zoneout'"),
    ],
)
def test_a_node_that_cannot_be_loaded_is_named(steps, attributes, message):
    steps = [helper.make_node(operator, inputs, ["W"]) for operator, inputs in steps]
    steps += [helper.make_node("RNN", ["X", "W", "R"], ["Y"], "bad", **attributes)]
    steps += [helper.make_node("RNN", ["X", "R", "R"], ["Z"], "good")]
    one = np.ones((1, 1, 1), "f")
    model = model_of(steps, {"X": one}, ["Y"], {"R": one, "huge": [10**6] * 3})
    with pytest.raises(ValueError, match=f"RNN node 'bad': .*{message}"):
        load(model)
    with pytest.warns(UserWarning, match="'bad'"):
        assert list(load(model, strict=False)) == ["good"]


@pytest.mark.parametrize(
    "contents", [b"", b"text, not a model", branching_model()[0].SerializeToString()[:-9]], ids=len
)
def test_a_file_that_is_no_model(contents, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    result = CliRunner().invoke(app, ["bench", "model", str(tmp_path / "model.onnx")], catch_exceptions=False)
    assert (result.exit_code, "not a whole ONNX model" in result.stderr) == (1, True)


def _with_weights_as_outputs(model, node):
    """ONNX Runtime works out the node's weights, from the nodes that they depend on in any graph."""
    graphs, steps, tensors = [model.graph], {}, {}
    for graph in graphs:
        tensors |= {tensor.name: tensor for tensor in graph.initializer}
        steps |= {name: step for step in graph.node for name in step.output}
        graphs += [a.g for step in graph.node for a in step.attribute if a.HasField("g")]

    def needed(name):
        return [*(s for source in steps[name].input for s in needed(source)), steps[name]] if name in steps else []

    alone = helper.make_node(node.op_type, ["X", *node.input[1:4]], ["Y"])
    alone.attribute.extend(node.attribute)
    earlier = {step.output[0]: step for name in node.input[1:4] for step in needed(name)}.values()
    result = model_of([*earlier, alone], {"X": np.float32(0)}, ["Y"])
    used = {name for step in result.graph.node for name in step.input}
    result.graph.initializer.extend(tensor for name, tensor in tensors.items() if name in used)
    result.opset_import[0].version = model.opset_import[0].version
    return result


@pytest.mark.parametrize(
    ("name", "count"), [("dtln_1", 2), ("gtcrn_simple", 14), ("silero_vad", 4), ("silero_vad_16k_sequence", 1)]
)
def test_real_models(name, count):
    if not MODELS.is_dir():
        pytest.skip("the models are not beside this checkout")
    model, layers = onnx.load(MODELS / f"{name}.onnx"), load(MODELS / f"{name}.onnx")
    assert len(layers) == count
    for found in fusedrnn.onnx.loading.find(model, "native"):
        layer = layers[found.name]
        x = np.random.default_rng(0).uniform(-1, 1, (20, 3, layer.input_size)).astype("f")
        (y,) = runtime(_with_weights_as_outputs(model, found.node), {"X": x})
        np.testing.assert_allclose(layer(x)[0], y.swapaxes(1, 2).reshape(20, 3, -1), rtol=0, atol=1e-5)


def test_bench_model(tmp_path):
    model, _ = random_node("LSTM", layout=1, **BOTH)
    model.graph.node[0].name = "[bold]first"
    model.graph.node.append(helper.make_node("GRU", ["X", "X", "R"], ["other"]))
    onnx.save(model, tmp_path / "model.onnx")
    result = CliRunner().invoke(
        app, ["bench", "model", str(tmp_path / "model.onnx"), "--steps", "7", "--batch-size", "2"]
    )
    first, other = (
        next(line for line in result.stdout.splitlines() if name in line) for name in ("[bold]first", "other")
    )
    assert "T=7, N=2" in result.stdout
    assert ("LSTM 3>9 x2" in first, first.strip()[-1], other.split()[-1]) == (True, "x", "failed")
    assert (result.exit_code, "other: W is not known" in result.stderr) == (1, True)
