"""Against float64, a compiled model's error is at most 3 times ONNX Runtime's, or 1e-6 of the largest value."""

import json
import math

import numpy as np
import onnx
import pytest
import torch
from compiled_support import model_from, runtime, session_of
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_gru
from scipy import special
from support import ROOT

import fusedrnn.onnx
from fusedrnn.onnx.graphs import every_node, subgraphs

MODELS = ROOT.parent / "shared" / "data" / "models"
CALLS = json.loads((MODELS / "calls.json").read_text()) if MODELS.exists() else {}
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30, 1e-30])


def assert_as_accurate(got, theirs, exact, axis=None):
    """With an axis, each slice along it is judged against its own largest value."""
    ours, theirs = (np.abs(result - exact).max(axis) for result in (got, theirs))
    allowed = np.maximum(3 * theirs, 1e-6 * np.abs(exact).max(axis))
    assert (ours <= allowed).all(), f"the error is {np.max(ours / allowed):.2f} of what is allowed"


def one_node(operator, feed, *constants, **attributes):
    """Returns a function of a feed, which gives our result and ONNX Runtime's."""
    constants = {f"c{number}": array for number, array in enumerate(constants)}
    model = model_from([helper.make_node(operator, [*feed, *constants], ["z"], **attributes)], feed, ["z"], constants)
    compiled = fusedrnn.onnx.compile(model)
    return lambda **arrays: (*compiled.run(None, arrays), *runtime(model, arrays))


def by_magnitude(low, high, columns=256):
    """Each row has normally distributed numbers of its own scale, from 10^low to 10^high."""
    return (np.random.default_rng(0).standard_normal((16, columns)) * np.logspace(low, high, 16)[:, None]).astype("f")


def gelu_by_tanh(x):
    return x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@pytest.mark.parametrize(
    ("operator", "attributes", "exact", "highest"),
    [
        ("Erf", {}, special.erf, 30),
        ("Gelu", {}, lambda x: x * special.ndtr(x), 30),
        ("Gelu", {"approximate": "tanh"}, gelu_by_tanh, 30),
        ("Elu", {}, lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)), 30),
        ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0)), 30),
        ("Atan", {}, np.arctan, 30),
        ("Sin", {}, np.sin, 6),
        ("Cos", {}, np.cos, 6),
    ],
)
def test_curves(operator, attributes, exact, highest):
    both = one_node(operator, {"x": by_magnitude(0, 0)}, **attributes)
    for x in (by_magnitude(-30, highest), by_magnitude(-2, 1), by_magnitude(1, 6)):
        assert_as_accurate(*both(x=x), exact(x.astype(float)), axis=1)
    x = np.resize(np.where(np.isinf(SPECIAL) | ~(np.abs(SPECIAL) > 10.0**highest * 2), SPECIAL, 0), x.shape)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(both(x=x)[0], exact(x.astype(float)), rtol=1e-6, atol=1e-6)


def test_an_angle_too_large_to_reduce_gives_nan_and_no_wrong_number():
    x = np.float32([2**22, -(2**22), 2**22 + 1, -1e30])
    np.testing.assert_allclose(one_node("Sin", {"x": x})(x=x)[0], [*np.sin(x[:2]), np.nan, np.nan], atol=1e-6)


@pytest.mark.parametrize("exponent", [0.3, 1 / 0.3, -0.7, 1.5, -2, 7])
def test_powers(exponent):
    x, y = np.abs(by_magnitude(*np.array([-27, 27]) / max(abs(exponent), 1))), np.float32(exponent)
    x = np.maximum(x, x.mean(1, keepdims=True))
    exact = x.astype(float) ** y
    assert_as_accurate(*one_node("Pow", {"x": x}, y)(x=x), exact, axis=1)
    y = np.full_like(x, y)
    assert_as_accurate(*one_node("Pow", {"x": x, "y": y})(x=x, y=y), exact, axis=1)


def test_powers_of_special_values():
    x, y = SPECIAL[:, None], SPECIAL[None]
    np.testing.assert_allclose(*one_node("Pow", {"x": x, "y": y})(x=x, y=y), rtol=1e-6, atol=1e-37)
    for y in np.float32([0.3, -0.3, 0, -1, 1.5]):
        np.testing.assert_allclose(*one_node("Pow", {"x": x}, y)(x=x), rtol=1e-6, atol=1e-37)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5))


@pytest.mark.parametrize("width", [37, 1000])
@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Softmax", lambda x: special.softmax(x, -1)),
        ("LogSoftmax", lambda x: special.log_softmax(x, -1)),
        ("LayerNormalization", standardised),
        ("InstanceNormalization", standardised),
    ],
)
def test_normalisations(operator, exact, width):
    constants = (
        {"L": [np.ones(width, "f")], "I": [np.ones(16, "f"), np.zeros(16, "f")]}[operator[0]]
        if exact is standardised
        else []
    )
    x = by_magnitude(-12, 12, width)[None]
    both = one_node(operator, {"x": x}, *constants)
    for values in (x, by_magnitude(-1, 2, width)[None]):
        assert_as_accurate(*both(x=values), exact(values.astype(float)), axis=-1)
    assert_as_accurate(*both(x=values + 100), exact((values + 100).astype(float)))
    values[0, :5, 3], values[0, 5], values[0, 6] = SPECIAL[:5], 0, -np.inf
    with np.errstate(all="ignore"):
        got, want = both(x=values)[0], exact(values.astype(float))
    assert np.isnan(got[0, :2]).any(1).all()
    np.testing.assert_allclose(got[0, 2:], want[0, 2:], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("length", "inverse"), [(512, 0), (960, 1), (257, 0)])
def test_fourier_transforms(length, inverse):
    x = by_magnitude(-20, 20, 2 * length)[::3].reshape(-1, length, 2).copy()
    x[1], x[2, :, 0] = 0, np.cos(0.3 * np.arange(length))
    both = one_node("DFT", {"x": x}, inverse=inverse)
    exact = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float).view(complex), axis=1).view(float)
    assert_as_accurate(*both(x=x), exact, axis=(1, 2))
    x[0, 5, 0], x[2, 7, 1] = np.nan, np.inf
    is_finite = np.isfinite(both(x=x)[0]).all(2)
    assert not is_finite[[0, 2]].any()
    assert is_finite[[1, 3]].all()


class BatchNormalization(OpRun):
    """onnx's own takes the batch's statistics at older opsets."""

    def _run(self, x, scale, bias, mean, variance, epsilon=1e-5, **_):
        scale, bias, mean, variance = (a.reshape(-1, *[1] * (x.ndim - 2)) for a in (scale, bias, mean, variance))
        return ((x - mean) / np.sqrt(variance + epsilon) * scale + bias,)


class GRU(op_gru.GRU):
    """onnx's own ignores the activations, and RNNoise has a ReLU."""

    op_domain = ""

    def g(self, x):
        return np.maximum(x, 0) if "Relu" in (self.activations or ()) else np.tanh(x)


class ConvTranspose(OpRun):
    """onnx's own is wrong with groups."""

    def _run(self, x, w, bias=None, pads=None, strides=None, dilations=None, group=1, output_padding=None, **_):
        function = getattr(torch.nn.functional, f"conv_transpose{x.ndim - 2}d")
        arrays = (None if array is None else torch.tensor(array) for array in (x, w, bias))
        y = function(*arrays, strides or 1, 0, output_padding or 0, group, dilations or 1).numpy()
        crops = np.reshape(pads or [0] * 2 * (x.ndim - 2), (2, -1)).T
        return (y[(..., *(slice(before, -after or None) for before, after in crops))],)


def in_float64(model):
    steps = list(every_node(model.graph.node))
    graphs = [model.graph, *(graph for node in steps for graph in subgraphs(node))]
    attributes = [attribute for node in steps for attribute in node.attribute]
    for tensor in [*(tensor for graph in graphs for tensor in graph.initializer), *(a.t for a in attributes)]:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(float), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.DOUBLE
    return ReferenceEvaluator(model, new_ops=[BatchNormalization, ConvTranspose, GRU])


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("name", CALLS)
def test_real_models(name):
    """The state is fed back, by each runtime to itself."""
    call, path, rng = CALLS[name], MODELS / f"{name}.onnx", np.random.default_rng(0)
    fixed = {name: np.array(value) for name, value in call.get("constants", {}).items()}
    compiled = fusedrnn.onnx.compile(path, call["shapes"], fixed)
    signals = [
        {name: (0.3 * rng.standard_normal(call["shapes"][name])).astype("f") for name in call["signals"]}
        for _ in range(3)
    ]

    def rolled_out(session, dtype):
        state, calls = {name: np.zeros(call["shapes"][name]) for name in call["state"]}, []
        for signal in signals:
            feed = {name: np.abs(x) if "abs" in call["signals"][name] else x for name, x in signal.items()} | state
            calls.append(session.run(None, {name: x.astype(dtype) for name, x in feed.items()} | fixed))
            results = dict(zip(compiled.outputs, calls[-1], strict=True))
            state = {name: results[source].reshape(state[name].shape) for name, source in call["state"].items()}
        return map(np.array, zip(*calls, strict=True))

    sessions = [(compiled, "f"), (session_of(onnx.load(path)), "f"), (in_float64(onnx.load(path)), "d")]
    for got, theirs, exact in zip(*(rolled_out(*session) for session in sessions), strict=True):
        assert exact.dtype == float
        np.testing.assert_allclose(theirs, exact, atol=1e-3 * np.abs(exact).max())  # so the reference is right
        assert_as_accurate(got, theirs, exact)
