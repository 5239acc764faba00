"""Dropout between layers."""

import copy

import numpy as np
import pytest
from support import Case, arrays_of, assert_same_bits, forced_plan

import fusedrnn


def mask(probability, shape=(50, 40, 100), seed=0, layers=2, **options):
    """Read out of ReLU layers that pass their input on."""
    layer = fusedrnn.RNN(shape[2], shape[2], layers, "relu", False, dropout=probability, **options)
    layer.load_state_dict({name: np.eye(shape[2]) * ("ih" in name) for name in layer.params})
    return layer.forward(np.ones(shape, layer.dtype), seed=seed)[0]


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_it_drops_that_share_and_scales_the_rest(backend, probability):
    values = mask(probability, backend=backend)
    assert np.unique(values).tolist() == [0, pytest.approx(1 / (1 - probability))]
    assert (values == 0).mean() == pytest.approx(probability, abs=0.005)  # 4.5 standard errors


def test_elements_layers_and_seeds_are_independent():
    signs = mask(0.5) - 1
    others = [np.roll(signs, shift, axis) for axis in range(3) for shift in (1, 2, 16)] + [mask(0.5, seed=1) - 1]
    assert max(abs((signs * other).mean()) for other in others) < 0.01  # 4.5 standard errors
    assert (mask(0.5, layers=3) > 0).mean() == pytest.approx(0.25, abs=0.005)


def test_the_mask_depends_only_on_the_seed_and_position(target):
    expected = mask(0.5, backend="reference", dtype="float64")
    assert np.array_equal(mask(0.5), expected)
    assert np.array_equal(mask(0.5, (7, 3, 21)), expected[:7, :3, :21])


def test_one_seed_gives_one_output_on_any_threads():
    case = Case(steps=20, batch=16, hidden=64, layers=3, directions=2, ragged=True)
    fusedrnn.set_num_threads(1)
    expected = case.layer(dropout=0.5).forward(*case.inputs())[:2]
    with forced_plan(concurrent_directions=True, slices=3, partitions=2):
        assert_same_bits(case.layer(dropout=0.5).forward(*case.inputs())[:2], expected)


def test_each_pass_draws_a_new_mask_from_the_layers_seed(backend):
    case = Case(layers=3)
    layer, arguments = case.layer(dropout=0.5, backend=backend), case.inputs()
    first = layer.forward(*arguments)[0]
    twin = copy.deepcopy(layer)
    second = layer.forward(*arguments)[0]
    assert not np.array_equal(first, second)
    assert_same_bits(twin.forward(*arguments)[0], second)
    assert_same_bits(case.layer(dropout=0.5, backend=backend).forward(*arguments)[0], first)


def test_inference_has_none(backend):
    case = Case(layers=2)
    assert_same_bits(*(case.layer(dropout=p, backend=backend)(*case.inputs()) for p in (0, 0.5)))


def test_dropping_everything_feeds_zeros(backend):
    case = Case(layers=2, stateful=False)
    layer, x = case.layer(dropout=1.0, backend=backend), case.inputs()[0]
    upper = fusedrnn.GRU(7, 7, backend=backend)
    upper.load_state_dict({name: layer.params[name.replace("l0", "l1")] for name in upper.params})
    y, _, tape = layer.forward(x)
    grads = layer.backward(tape, np.ones_like(y))
    assert_same_bits(y, upper(np.zeros_like(y))[0])
    assert all(np.isfinite(array).all() for array in arrays_of(grads))
    assert not grads.x.any()
