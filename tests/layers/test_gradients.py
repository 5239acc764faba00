"""Gradients, against float64 PyTorch, the reference back end and finite differences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CELLS,
    TORCH_CELLS,
    Case,
    arrays_of,
    assert_close,
    assert_gradients_match_reference,
    assert_same_bits,
    cases,
    each,
    flat,
    forced_plan,
    plans,
    torch_gradients,
    weights_read,
)

import fusedrnn
from fusedrnn.kernels.parallel.job import Job
from fusedrnn.runtime import memory


@pytest.fixture
def kernels_run(monkeypatch):
    runs, run = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job, **buffers: runs.append(buffers) or run(job, **buffers))
    return runs


@pytest.mark.parametrize("cell", TORCH_CELLS)
@pytest.mark.parametrize("layers", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_against_pytorch(backend, kernels_run, cell, layers, dtype):
    for directions, ragged in [(1, False), (2, False), (2, backend != "onednn")]:
        case = Case(cell, 6, 4, 5, 19, layers, directions, dtype=dtype, ragged=ragged)
        layer, (x, state, lengths), (dy, dstate) = case.layer(backend=backend), case.inputs(), case.arriving()
        if ragged:
            x, dy, lengths = np.nan_to_num(x), np.nan_to_num(dy), np.maximum(lengths, 1)
        tape = layer.forward(x, state, lengths)[2]
        for arriving in [(dy, None), (None, dstate), (dy, dstate)]:
            kernels_run.clear()
            grads = layer.backward(tape, *arriving)
            assert_close(
                arrays_of(grads), torch_gradients(case.torch_module(layer), x, state, lengths, *arriving), dtype
            )
            written_by_kernels = {id(array) for buffers in kernels_run for array in flat(*buffers.values())}
            assert (set(map(id, arrays_of(grads)[-len(layer.params) :])) <= written_by_kernels) == (backend == "native")


@settings(max_examples=150)
@given(cases(), st.booleans(), st.sampled_from([0, 0, 0.3]))
def test_against_the_reference(case, recompute, dropout):
    assert_gradients_match_reference(case, recompute, dropout)


@settings(max_examples=100)
@given(cases(), st.booleans(), plans)
def test_any_split_of_the_work(case, recompute, plan):
    with forced_plan(**plan):
        assert_gradients_match_reference(case, recompute, dropout=0.3)


def test_small_gradients_are_held_to_a_relative_tolerance():
    case = Case("lstm", layers=2)
    layer, (x, state, _), dy = case.layer(), case.inputs(), case.arriving()[0] * 1e-12
    expected = torch_gradients(case.torch_module(layer), x, state, None, dy)
    got = arrays_of(layer.backward(layer.forward(x, state)[2], dy))
    assert_close(got, expected)
    with pytest.raises(AssertionError):
        assert_close([array * 1.0001 for array in got], expected)


def test_chunks_shorter_than_a_products_depth_unit():
    with forced_plan(concurrent_directions=False, slices=1, partitions=1, chunk_steps=1):
        assert_gradients_match_reference(Case(batch=1, directions=2))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("recompute", [False, True])
def test_large_enough_for_chunks_and_threads(cell, recompute):
    case = Case(cell, 45, 21, 130, 270, layers=2, directions=2, ragged=True, dtype="float64")
    assert_gradients_match_reference(case, recompute, dropout=0.2)


@pytest.mark.parametrize("cell", CELLS)
def test_against_finite_differences(backend, cell):
    case = Case(cell, 4, 3, 3, 5, layers=3, directions=2, dtype="float64", ragged=True, seed=2)
    layer, (x, state, lengths) = case.layer(backend=backend, dropout=0.25), case.inputs()
    arriving, rng, step = flat(case.arriving()), np.random.default_rng(0), 1e-6

    def loss():
        results = flat(layer.forward(x, state, lengths, seed=7)[:2])
        return sum(np.nansum(result * weight) for result, weight in zip(results, arriving, strict=True))

    grads = layer.backward(layer.forward(x, state, lengths, seed=7)[2], *case.arriving())
    for array, gradient in zip(flat(x, state, list(layer.params.values())), arrays_of(grads), strict=True):
        direction, original, ends = rng.standard_normal(array.shape), array.copy(), []
        for sign in (1, -1):
            array[...] = original + sign * step * direction
            ends.append(loss())
        array[...] = original
        assert (ends[0] - ends[1]) / (2 * step) == pytest.approx((gradient * direction).sum(), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize(
    ("case", "mean_loss"),
    [
        *((Case(cell, 200, 16, 90, 120), False) for cell in TORCH_CELLS),
        (Case("gru", 100, 8192, 16, 16), False),
        (Case("gru", 100, 8192, 16, 16), True),
        (Case("rnn_tanh", 3000, 256, 16, 16), True),
        (Case("lstm", 300, 256, 32, 32), True),
    ],
)
def test_float32_gradients_are_as_accurate_as_pytorchs(case, mean_loss):
    layer, (x, _, _), (dy, _) = case.layer(), case.inputs(), case.arriving()
    if mean_loss:
        dy[...] = 1 / dy.size
    exact, theirs = (
        torch_gradients(case.torch_module(layer, t), x, None, None, dy) for t in (torch.float64, torch.float32)
    )
    grads = layer.backward(layer.forward(x)[2], dy)
    for ours, want, peer in zip([grads.x, *grads.params.values()], exact, theirs, strict=True):
        assert np.abs(ours - want).max() <= max(3 * np.abs(peer - want).max(), 1e-6 * np.abs(want).max())


@settings(max_examples=40)
@given(cases())
def test_every_route_gives_the_same_bits(case):
    """Forward is inference with a tape, and backward does not spoil the tape. Recomputed gates are the same gates,
    though on larger problems they are summed in other chunks."""
    layer, arguments, arriving = case.layer(), case.inputs(), case.arriving()
    assert_same_bits(case.layer().forward(*arguments)[:2], case.layer()(*arguments))
    with weights_read("packed"):
        tape, lean_tape = (layer.forward(*arguments, recompute=recompute)[2] for recompute in (False, True))
    expected = arrays_of(layer.backward(tape, *arriving))
    for recorded in (tape, lean_tape):
        assert_same_bits(arrays_of(layer.backward(recorded, *arriving)), expected)
        grads, deltas = layer.backward_data(recorded, *arriving)
        assert grads.params == {}
        for _ in range(2):
            assert_same_bits(arrays_of(layer.backward_weights(deltas, into=grads)), expected)


@pytest.mark.parametrize("cell", CELLS)
def test_sums_long_enough_to_be_done_in_two_levels(cell):
    with forced_plan(concurrent_directions=True, slices=2, partitions=2, chunk_steps=1):
        assert_gradients_match_reference(Case(cell, steps=150, directions=2, dtype="float64", ragged=True))


def test_many_python_threads_share_one_tape():
    case = Case("lstm", 20, 16, 64, 96, layers=2, ragged=True)
    layer, arriving = case.layer(), case.arriving()
    tape = layer.forward(*case.inputs(), recompute=True)[2]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: arrays_of(layer.backward(tape, *arriving)), range(20)))
    assert_same_bits(results, [arrays_of(layer.backward(tape, *arriving))] * 20)


def test_denormal_gradients_are_flushed():
    case = Case()
    layer, (dy, _) = case.layer(), case.arriving()
    tiny = dy * np.float32(1e-39)
    assert tiny.all()
    assert not any(array.any() for array in arrays_of(layer.backward(layer.forward(*case.inputs())[2], tiny)))


def test_released_tapes_are_kept_only_up_to_a_limit():
    leases = [memory.Lease(size << 20) for size in (20, 40, 60, 100, 100, 30, 200, 90)]
    del leases
    assert 0 < sum(map(len, memory._spare_leases.values())) <= 384 << 20


def test_threads_repeat_their_bits():
    case = Case("lstm", 30, 24, 100, 200, layers=2, directions=2, ragged=True)
    layer, arguments, arriving = case.layer(), case.inputs(), case.arriving()
    first, *others = (arrays_of(layer.backward(layer.forward(*arguments)[2], *arriving)) for _ in range(10))
    assert_same_bits(others, [first] * 9)


def test_a_tape_outlives_its_inputs_other_passes_and_the_thread_setting(backend):
    case = Case("lstm", 30, 24, 60, 64, ragged=True).within(backend)
    layer, arguments = case.layer(backend=backend), case.inputs()
    *results, tape = layer.forward(*arguments)
    expected = arrays_of(layer.backward(tape, *case.arriving()))
    for array in flat(arguments, results):
        array[...] = 1
    for _ in range(3):
        layer.forward(*case._replace(seed=3).inputs())
    fusedrnn.set_num_threads(1)
    assert_same_bits(arrays_of(layer.backward(tape, *case.arriving())), expected)


def test_padding_gets_no_gradient_and_an_empty_row_passes_its_state_on(backend):
    case, lengths = Case(layers=2, directions=2), [5, 2, 0]
    layer, (x, state, _), (dy, dstate) = case.layer(backend=backend), case.inputs(), case.arriving()
    x[2:, 1] = dy[2:, 1] = x[:, 2] = dy[:, 2] = np.nan
    into = fusedrnn.Gradients(x=np.full_like(x, np.nan))
    grads = layer.backward(layer.forward(x, state, lengths)[2], dy, dstate, into=into)
    assert all(np.isfinite(array).all() for array in arrays_of(grads))
    assert ((grads.x == 0) == np.isnan(x)).all()
    assert_same_bits(grads.state[:, 2], dstate[:, 2])


def test_every_row_empty(backend):
    case = Case("lstm", steps=300, layers=2, directions=2)
    layer, (x, state, _), (dy, dstate) = case.layer(backend=backend), case.inputs(), case.arriving()
    grads = layer.backward(layer.forward(x, state, [0, 0, 0])[2], dy, dstate)
    assert not any(array.any() for array in [grads.x, *grads.params.values()])
    assert_same_bits(grads.state, dstate)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_empty_input(backend, steps, batch):
    case = Case("lstm", steps, batch)
    layer, (dy, dstate) = case.layer(backend=backend), case.arriving()
    tape = layer.forward(*case.inputs())[2]
    data, deltas = layer.backward_data(tape, dy, dstate)
    for grads in (layer.backward(tape, dy, dstate), layer.backward_weights(deltas, into=data)):
        zeros = [np.zeros_like(array) for array in layer.params.values()]
        assert_same_bits(arrays_of(grads), [np.zeros((steps, batch, 6), "f"), dstate, zeros])


def test_batch_first_unbatched_and_strided(backend):
    case = Case("lstm", batch=1, layers=2, directions=2)
    (x, state, _), (dy, dstate) = case.inputs(), case.arriving()
    plain, first = case.layer(backend=backend), case.layer(backend=backend, batch_first=True)
    expected = arrays_of(plain.backward(plain.forward(x, state)[2], dy, dstate))

    grads = first.backward(first.forward(x.swapaxes(0, 1), state)[2], np.asfortranarray(dy.swapaxes(0, 1)), dstate)
    assert_close([grads.x.swapaxes(0, 1), *arrays_of(grads)[1:]], expected)

    x, state, dy, dstate = (each(lambda array: array[:, 0], value) for value in (x, state, dy, dstate))
    grads = first.backward(first.forward(x, state)[2], dy, dstate)
    assert_close(arrays_of(grads), [array[:, 0] for array in expected[:3]] + expected[3:])


def test_half_of_an_lstms_state_gradient_may_be_none(backend):
    case = Case("lstm")
    layer, (_, (dh, dc)) = case.layer(backend=backend), case.arriving()
    tape = layer.forward(*case.inputs())[2]
    assert_same_bits(*(arrays_of(layer.backward(tape, None, (h, dc))) for h in (None, np.zeros_like(dh))))


def test_nan_in_one_row_stays_out_of_the_others_input_gradient(backend):
    case = Case(layers=2, directions=2)
    layer, (dy, _) = case.layer(backend=backend), case.arriving()
    dy[2, 1, 0] = np.nan
    grads = layer.backward(layer.forward(*case.inputs())[2], dy)
    assert np.isnan(grads.x).any(axis=(0, 2)).tolist() == [False, True, False]
    assert np.isnan(grads.params["weight_hh_l0"]).all()


def test_recomputing_shrinks_the_tape_which_grows_with_the_steps():
    def tape_bytes(steps, recompute):
        case = Case("gru", steps, batch=4, width=64, hidden=64)
        return case.layer().forward(*case.inputs(), recompute=recompute)[2]._recorded.layout.tape.size

    sequence = 1000 * 4 * 64 * 4
    assert tape_bytes(1000, recompute=False) == pytest.approx(6 * sequence, rel=0.02)  # x, h, r, z, n and h_n
    assert tape_bytes(1000, recompute=True) == pytest.approx(2 * sequence, rel=0.02)
    assert tape_bytes(3000, recompute=False) == pytest.approx(18 * sequence, rel=0.02)
