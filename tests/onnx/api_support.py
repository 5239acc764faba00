"""Small models for the tests of `compile` and of sessions that compile, and ONNX Runtime's answers for them."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from support import ROOT

MODELS = ROOT.parent / "shared" / "data" / "models"
CALLS = json.loads((MODELS / "calls.json").read_text()) if (MODELS / "calls.json").is_file() else {}
node = helper.make_node


def normal(*shape, seed=0):
    return np.array(np.random.default_rng([seed, *shape]).standard_normal(shape) / 4, "f")


def built(steps, inputs, outputs, constants=()):
    """Each input has a shape, or a pair of an element type and a shape in a list."""
    typed = {name: kind if isinstance(kind, list) else [onnx.TensorProto.FLOAT, kind] for name, kind in inputs.items()}
    values = [helper.make_tensor_value_info(name, *kind) for name, kind in typed.items()]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(constants).items()]
    graph = helper.make_graph(steps, "graph", values, [onnx.ValueInfoProto(name=name) for name in outputs], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


def cell(batch=1, width=8):
    """A written-out cell from x and the state h, to y and the new state."""
    steps = [
        node("MatMul", ["h", "W"], ["product"]),
        node("Add", ["product", "x"], ["sum"]),
        node("Tanh", ["sum"], ["new"]),
        node("Mul", ["new", "x"], ["y"]),
    ]
    return built(steps, {"x": (batch, width), "h": (batch, width)}, ["y", "new"], {"W": normal(width, width) / 2})


def options_of(**attributes):
    options = onnxruntime.SessionOptions()
    for name, value in ({"intra_op_num_threads": 1, "log_severity_level": 4} | attributes).items():
        setattr(options, name, value)
    return options


def theirs(model, options=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options or options_of())
