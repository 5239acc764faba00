"""Cells with other activations, clipping, peepholes and so on."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from support import Case, assert_close, assert_gradients_match_reference, assert_matches_reference, forced_plan, plans
from torch.nn import functional

import fusedrnn

EVERYTHING = {"peepholes": True, "clip": 0.9, "state_clip": (-0.5, 0.4)}
VARIANTS = [
    ("lstm", EVERYTHING),
    ("lstm_projected", {"peepholes": True, "coupled": True}),
    ("lstm", {"activations": ["hard_sigmoid", "softsign", "elu", "sigmoid", ("scaled_tanh", 1.5, 0.6), "softplus"]}),
    ("gru", {"activations": [("hard_sigmoid", 0.6), ("leaky_relu", 0.2)], "clip": 0.9}),
    ("gru_reset_before", {"activations": ["sigmoid", ("affine", 0.5, 0.1)], "clip": 0.9}),
]


@pytest.mark.parametrize(("cell", "changes"), VARIANTS)
@given(plans)
@settings(max_examples=6)
def test_against_the_reference(cell, changes, plan):
    case = Case(cell, 6, 5, 7, 11, layers=2, directions=2, ragged=True, changes=tuple(changes.items()))
    with forced_plan(**plan):
        assert_matches_reference(case)
        assert_gradients_match_reference(case, recompute=plan["concurrent_directions"])


@pytest.mark.parametrize(("cell", "changes"), VARIANTS)
def test_the_reference_against_finite_differences(cell, changes):
    case = Case(cell, directions=2, dtype="float64", changes=tuple(changes.items()))
    layer, (x, state, _), (dy, _) = case.layer(backend="reference"), case.inputs(), case.arriving()
    grads, rng = layer.backward(layer.forward(x, state)[2], dy), np.random.default_rng(0)
    for name, array in layer.params.items():
        step, losses = 1e-7 * rng.standard_normal(array.shape), []
        for multiple in (1, -2, 1):
            array += multiple * step
            losses.append((layer(x, state)[0] * dy).sum())
        assert (losses[0] - losses[1]) / 2 == pytest.approx((grads.params[name] * step).sum(), rel=1e-5, abs=1e-14)


@pytest.mark.parametrize(
    ("choice", "function"),
    [
        (("thresholded_relu", 0.5), lambda x: functional.threshold(x, 0.5, 0)),
        (("elu", 1.5), lambda x: functional.elu(x, 1.5)),
        ("softplus", lambda x: functional.softplus(x, threshold=100)),
        ("softsign", functional.softsign),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_and_their_slopes_against_pytorch(choice, function, dtype):
    magnitudes = np.concatenate([np.geomspace(1e-20, 1, 500), np.linspace(1, 40, 500)])
    x = np.concatenate([magnitudes, -magnitudes, [np.nan]]).astype(dtype).reshape(1, -1, 1)
    layer = fusedrnn.RNN(1, 1, bias=False, activations=[choice], dtype=dtype)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0]]})
    y, _, tape = layer.forward(x)
    wide, eps = torch.tensor(x, dtype=torch.float64, requires_grad=True), np.finfo(dtype).eps
    function(wide).sum().backward()
    np.testing.assert_allclose(y, function(wide).detach(), rtol=6 * eps)
    np.testing.assert_allclose(layer.backward(tape, np.ones_like(y)).x[:, :-1], wide.grad[:, :-1], 6 * eps, 6 * eps)


def test_a_reverse_layer_is_the_second_direction(backend):
    case = Case("lstm", directions=2, stateful=False)
    both, reverse, x = case.layer(), fusedrnn.LSTM(6, 7, reverse=True, backend=backend), case.inputs()[0]
    reverse.load_state_dict({name: both.params[f"{name}_reverse"] for name in reverse.params})
    assert_close(reverse(x)[0], both(x)[0][..., 7:])
    assert_gradients_match_reference(Case("gru", layers=2, changes=(("reverse", True),)), backend=backend)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("nan_too", "expected"), [(False, [0.25, np.nan]), (True, [0.25, -0.5])])
def test_state_clipping(backend, nan_too, expected):
    layer = fusedrnn.LSTM(1, 1, state_clip=(-0.5, 0.25), state_clip_nan=nan_too, backend=backend, seed=0)
    c = np.array([[[100], [np.nan]]], "f")
    np.testing.assert_array_equal(layer(np.zeros((1, 2, 1), "f"), (np.zeros_like(c), c))[1][1].ravel(), expected)


def test_a_frozen_layer_keeps_its_own_peepholes():
    case = Case("lstm", changes=tuple(EVERYTHING.items()))
    layer, x = case.layer(), case.inputs()[0]
    frozen, before = layer.freeze(), layer(x)[0]
    layer.params["peephole_o_l0"] += 1
    assert_close(frozen(x)[0], before)
    assert abs(layer(x)[0] - before).max() > 1e-3


def test_the_usual_cell_is_recognised_and_options_are_shown():
    assert repr(fusedrnn.RNN(2, 3, activations="relu")) == "RNN(2, 3, nonlinearity='relu')"
    assert repr(fusedrnn.GRU(2, 3, activations=["sigmoid", "tanh"], clip=np.inf)) == "GRU(2, 3)"
    assert repr(fusedrnn.RNN(2, 3, activations=["elu"], clip=2)) == "RNN(2, 3, activations=(('elu', 1.0),), clip=2.0)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": ["tanh"] * 6}, "a list of 3 activations"),
        ({"activations": ["tanh", "tanh", "gelu"]}, "an activation must be one of"),
        ({"activations": ["tanh", "tanh", ("elu", 1, 2)]}, "takes 1 parameters"),
        ({"activations": ["tanh", "tanh", ("elu", np.nan)]}, "a parameter of 'elu' must be"),
        ({"clip": 0}, "clip must be positive"),
        ({"clip": "1"}, "clip must be a number"),
        ({"state_clip": (1, 0)}, "lower bound first"),
        ({"state_clip": 1}, "must be a pair"),
        ({"state_clip_nan": True}, "needs a state_clip"),
        ({"reverse": True, "bidirectional": True}, "reverse must be False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusedrnn.LSTM(2, 3, **options)
