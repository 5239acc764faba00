"""Live weights, padding, repeatability, and faults that other recurrent layers are known for."""

import numpy as np
import pytest
from hypothesis import given, settings
from support import CELLS, Case, assert_close, assert_same_bits, cases, each, flat, forced_plan, plans

import fusedrnn
from fusedrnn.kernels.parallel import job


def _zero_by_slice(layer, name):
    layer.params[name][...] = 0


def _zero_by_step(layer, name):
    layer.params[name] -= layer.params[name].copy()


def _zero_by_view(layer, name):
    layer.params[name].view(np.uint8).ravel()[:] = 0


def _zero_by_tensor(layer, name):
    import torch

    torch.from_numpy(layer.params[name]).data.zero_()


def _zero_by_loading(layer, name):
    layer.load_state_dict(layer.state_dict() | {name: np.zeros(layer.params[name].shape)})


@pytest.mark.parametrize("zero", [_zero_by_slice, _zero_by_step, _zero_by_view, _zero_by_tensor, _zero_by_loading])
def test_live_weights_are_never_stale_and_frozen_ones_never_change(backend, zero):
    case = Case("lstm", layers=2, directions=2)
    layer, (x, _, _) = case.layer(backend=backend), case.inputs()
    before, frozen = layer(x), layer.freeze()
    assert before[0].all()
    for name in layer.params:
        zero(layer, name)
    assert not layer(x)[0].any()
    assert_same_bits(frozen(x), before)


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.231059), (False, 0.380797)])
def test_the_two_gru_variants(backend, reset_after, expected):
    layer = fusedrnn.GRU(1, 1, reset_after=reset_after, backend=backend)
    layer.load_state_dict({name: 0 * array for name, array in layer.params.items()} | {"bias_hh_l0": [0, 0, 1]})
    assert layer(np.zeros((1, 1, 1), "f"))[0].item() == pytest.approx(expected, abs=1e-6)


def test_the_second_gate_is_the_update_gate(backend):
    layer = fusedrnn.GRU(1, 1, backend=backend)
    layer.load_state_dict({name: 0 * array for name, array in layer.params.items()} | {"bias_ih_l0": [0, 20, 0]})
    assert layer(np.zeros((1, 1, 1), "f"), np.ones((1, 1, 1), "f"))[0].item() == 1


@pytest.mark.parametrize(("nonlinearity", "expected"), [("tanh", 0.995055), ("relu", 3)])
def test_the_nonlinearity_acts(backend, nonlinearity, expected):
    layer = fusedrnn.RNN(1, 1, nonlinearity=nonlinearity, bias=False, backend=backend)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0]]})
    assert layer(np.full((1, 1), 3, "f"))[0].item() == pytest.approx(expected, abs=1e-6)


def test_a_stack_is_its_layers_chained(backend):
    stack, x = fusedrnn.GRU(5, 10, 2, backend=backend, seed=0), Case(steps=3, batch=1, width=5).inputs()[0]
    y = x
    for number, width in enumerate([5, 10]):
        single = fusedrnn.GRU(width, 10, backend=backend)
        single.load_state_dict({name: stack.params[name.replace("l0", f"l{number}")] for name in single.params})
        y = single(y)[0]
    assert_same_bits(stack(x)[0], y)


@pytest.mark.parametrize("cell", CELLS)
def test_each_padded_sequence_equals_its_own_run(backend, cell):
    case, lengths = Case(cell, batch=4, layers=2, directions=2), [2, 5, 0, 3]
    layer, (x, state, _) = case.layer(backend=backend), case.inputs()
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan
    y, final = layer(x, state, lengths, out=np.full_like(layer(x)[0], np.nan))
    for row, length in enumerate(lengths):
        pick = lambda array, row=row: array[:, row]  # noqa: E731
        assert_close((y[:length, row], each(pick, final)), layer(x[:length, row], each(pick, state)))
        assert not y[length:, row].any()
    assert_same_bits(each(lambda array: array[:, 2], final), each(lambda array: array[:, 2], state))


@settings(max_examples=150)
@given(cases(), plans)
def test_no_split_of_the_work_changes_a_bit(case, plan):
    arguments = case.inputs()
    fusedrnn.set_num_threads(1)
    expected = case.layer()(*arguments)
    with forced_plan(**plan):
        layer = case.layer()
        for _ in range(3):
            assert_same_bits(layer(*arguments), expected)


def test_a_sequence_has_the_same_bits_in_any_batch():
    case = Case("lstm", batch=23, width=200, hidden=150, stateful=False)
    layer, (x, _, _) = case.layer().freeze(), case.inputs()
    y = layer(x)[0]
    for rows in (slice(5, 6), slice(3, 5), slice(9, 20)):
        assert_same_bits(layer(x[:, rows])[0], y[:, rows])


def test_inputs_are_untouched_and_results_are_the_callers(backend):
    case = Case("lstm", ragged=True).within(backend)
    layer, arguments = case.layer(backend=backend), case.inputs()
    first = layer(*arguments)
    kept = each(np.copy, first)
    layer(*case._replace(seed=9).inputs())
    assert_same_bits(arguments, case.inputs())
    assert_same_bits(first, kept)
    assert all(array.flags.owndata and array.flags.writeable for array in flat(first))


@pytest.mark.parametrize("ragged", [False, True])
def test_one_layers_scratch_does_not_grow_with_the_steps(monkeypatch, ragged):
    sizes, take = [], job.take_scratch
    monkeypatch.setattr(job, "take_scratch", lambda size: sizes.append(size) or take(size))
    for steps in (2400, 24_000):
        case = Case("lstm", steps, batch=2, directions=2, ragged=ragged)
        case.layer()(*case.inputs())
    assert sizes[0] == sizes[1] < 200_000
