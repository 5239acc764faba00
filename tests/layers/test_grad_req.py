"""Write, add and null requests, and everything that backward refuses."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Case, arrays_of, as_state, assert_close, assert_same_bits, cases, flat, forced_plan, plans

from fusedrnn import Gradients
from fusedrnn.kernels.rnn.backward import Backward, BackwardLinear

WORDS = ["write", "add", "null"]


def prepared(case, **options):
    layer = case.layer(**options)
    tape, arriving = layer.forward(*case.inputs())[2], case.arriving()
    return layer, tape, arriving, layer.backward(tape, *arriving)


def filled(like, value, order="C"):
    def fill(array):
        return np.full(array.shape, value, array.dtype, order)

    return Gradients(
        fill(like.x), as_state([*map(fill, flat(like.state))]), {k: fill(v) for k, v in like.params.items()}
    )


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("word", WORDS)
def test_one_word_for_all(backend, word, order):
    layer, tape, arriving, plain = prepared(
        Case("lstm", layers=2, directions=2, ragged=True).within(backend), backend=backend
    )
    into = filled(plain, np.nan if word == "write" else 1, order)
    buffers = arrays_of(into)
    assert layer.backward(tape, *arriving, into=into, grad_req=word) is into
    assert all(a is b for a, b in zip(arrays_of(into), buffers, strict=True))
    assert_close(buffers, [{"write": g, "add": 1 + g, "null": np.ones_like(g)}[word] for g in arrays_of(plain)])


@settings(max_examples=80)
@given(case=cases(), plan=plans, data=st.data())
def test_a_word_for_each(backend, case, plan, data):
    case = case.within(backend)
    with forced_plan(**plan):
        layer, tape, arriving, plain = prepared(case, backend=backend)
        count, states = len(arrays_of(plain)), len(flat(plain.state))
        words = data.draw(st.lists(st.sampled_from([*WORDS, "null"]), min_size=count, max_size=count))
        by_name = dict(zip(layer.params, words[1 + states :], strict=True))
        request = {"x": words[0], "state": as_state(words[1 : 1 + states])}
        request |= by_name if case.seed % 2 else {"params": by_name}
        grads = layer.backward(tape, *arriving, into=filled(plain, 1), grad_req=request)
    for word, got, want in zip(words, arrays_of(grads), arrays_of(plain), strict=True):
        if word == "add":
            assert_close(got, 1 + want, case.dtype, least_scale=1)  # the sum's first term
        else:
            assert_same_bits(got, want if word == "write" else np.ones_like(want))


def test_what_is_not_wanted_is_not_made(backend):
    layer, tape, arriving, plain = prepared(Case("lstm", layers=3), backend=backend)
    request = {"x": "null", "state": "null", "params": "null", "bias_hh_l1": "write"}
    grads = layer.backward(tape, *arriving, grad_req=request)
    assert (grads.x, grads.state, list(grads.params)) == (None, None, ["bias_hh_l1"])
    assert_same_bits(grads.params["bias_hh_l1"], plain.params["bias_hh_l1"])
    assert layer.backward(tape, *arriving, grad_req={"state": ("null", "write")}).state[0] is None
    assert_same_bits(arrays_of(layer.backward(tape, *arriving, into=grads)), arrays_of(plain))


def test_null_skips_the_work(monkeypatch):
    layer, tape, arriving, _ = prepared(Case(layers=3, directions=2))
    seen = []
    for record in (Backward, BackwardLinear):
        monkeypatch.setattr(record, "of", lambda of=record.of, **fields: seen.append(fields) or of(**fields))
    layer.backward(tape, *arriving, grad_req={"x": "null", "state": "null", "params": "null", "weight_hh_l1": "write"})
    # These are the top layer's two directions, and one direction below.
    assert [fields["dx"].fields["width"] for fields in seen if "dx" in fields] == [14, 14, 0]
    assert [fields["wants_weight"] for fields in seen if "sums" in fields] == [False] * 5 + [True]


def test_a_state_gradient_can_be_fed_back_in_place(backend):
    layer, tape, (dy, _), grads = prepared(Case(), backend=backend)
    expected = layer.backward(tape, dy, grads.state.copy())
    assert_same_bits(arrays_of(layer.backward(tape, dy, grads.state, into=grads)), arrays_of(expected))


def _last_buffer(change):
    return lambda call: call["into"].params.update(bias_hh_l0=change(call["into"].params["bias_hh_l0"], call))


REFUSALS = [
    ({"grad_req": "accumulate"}, ValueError, "grad_req must be one of 'write', 'add', 'null', got 'accumulate'"),
    ({"grad_req": None}, TypeError, "grad_req must be"),
    ({"grad_req": {"params": "Add"}}, ValueError, r"grad_req\['params'\].*got 'Add'"),
    ({"grad_req": {"weights": "add"}}, ValueError, "keys of grad_req.*got 'weights'"),
    ({"grad_req": {"params": {"weight_hh_l9": "add"}}}, ValueError, "got 'weight_hh_l9'"),
    ({"grad_req": {"params": {"bias_hh_l0": 1}}}, ValueError, "bias_hh_l0.*got 1"),
    ({"grad_req": {"state": ("add", "add")}}, ValueError, r"grad_req\['state'\]"),
    ({"grad_req": "add", "into": None}, ValueError, "needs an array to add to in into.x"),
    ({"into": {}}, TypeError, "into must be a fusedrnn.Gradients"),
    ({"dy": np.zeros((5, 3, 8), "f")}, ValueError, r"dy must have shape \(5, 3, 7\), got \(5, 3, 8\)"),
    ({"dy": np.zeros((5, 3, 7))}, TypeError, "dy must have.*got float64"),
    ({"dstate": np.zeros((3, 7), "f")}, ValueError, "dstate must have shape"),
    ({"tape": "tape"}, TypeError, "tape must be what forward returned"),
    (lambda call: call.update(tape=prepared(Case())[1]), ValueError, "tape must come from this layer"),
    (lambda call: call.update(grad_req="add") or call["into"].params.popitem(), ValueError, "add to.*bias_hh_l0"),
    (lambda call: call["into"].params.update(typo=None), ValueError, "into.params.*got 'typo'"),
    (_last_buffer(lambda buffer, _: buffer[1:]), ValueError, r"bias_hh_l0'\] must have shape \(21,\), got \(20,\)"),
    (_last_buffer(lambda buffer, _: buffer.astype("d")), TypeError, "bias_hh_l0.*got float64"),
    (_last_buffer(lambda buffer, _: np.broadcast_to(buffer, 21)), ValueError, "bias_hh_l0.*writeable"),
    (
        _last_buffer(lambda _, call: call["into"].params["bias_ih_l0"]),
        ValueError,
        "bias_ih_l0.*overlaps into.params.'bias_hh_l0",
    ),
    (_last_buffer(lambda _, call: call["dy"].ravel()[:21]), ValueError, "overlaps dy"),
    (_last_buffer(lambda _, call: call["dstate"].ravel()), ValueError, "overlaps dstate"),
    ({"grad_req": {"params": {"bias_hh_l0": "bogus"}, "bias_hh_l0": "null"}}, ValueError, "got 'bogus'"),
    (lambda call: call["self"].__init__(2, 2), ValueError, "tape must come from this layer"),
    (_last_buffer(lambda _, call: call["self"].params["bias_ih_l0"]), ValueError, "overlaps bias_ih_l0"),
]


@pytest.mark.parametrize(("spoil", "error", "message"), REFUSALS)
def test_a_refusal_writes_nothing(spoil, error, message):
    layer, tape, (dy, dstate), plain = prepared(Case())
    into = filled(plain, 1)
    buffers, call = arrays_of(into), {"self": layer, "tape": tape, "dy": dy, "dstate": dstate, "into": into}
    spoil(call) if callable(spoil) else call.update(spoil)
    with pytest.raises(error, match=message):
        type(layer).backward(**call)
    assert all((buffer == 1).all() for buffer in buffers)


@pytest.mark.parametrize("hidden", [3, 300])
def test_a_change_to_any_parameter_is_noticed(backend, hidden):
    layer, tape, arriving, plain = prepared(
        Case("lstm", hidden=hidden, dtype="float64").within(backend), backend=backend
    )
    for array in layer.params.values():
        for where in (np.s_[0], np.s_[array.size // 2], np.s_[-1], np.s_[:]):
            array.ravel()[where] *= -1
            with pytest.raises(ValueError, match="before the parameters change"):
                layer.backward(tape, *arriving)
            array.ravel()[where] *= -1
    assert_same_bits(arrays_of(layer.backward(tape, *arriving)), arrays_of(plain))


def test_changes_that_cancel_in_a_plain_sum_are_noticed():
    layer, tape, arriving, _ = prepared(Case(hidden=512))
    weights = layer.params["weight_hh_l0"]
    for row in range(0, 1500, 10):
        weights[row : row + 2, 7] *= -1
        with pytest.raises(ValueError, match="before the parameters change"):
            layer.backward(tape, *arriving)
        weights[row : row + 2, 7] *= -1


def test_buffers_may_be_views_of_one_array(backend):
    layer, tape, arriving, plain = prepared(Case(), backend=backend)
    table = np.zeros((21, 6 + 7 + 2), "f")
    into = Gradients(
        params=dict(zip(layer.params, [table[:, :6], table[:, 6:13], table[:, 13], table[:, 14]], strict=True))
    )
    assert_same_bits(arrays_of(layer.backward(tape, *arriving, into=into)), arrays_of(plain))


def test_each_part_takes_only_its_own_requests():
    layer, tape, arriving, _ = prepared(Case())
    deltas = layer.backward_data(tape, *arriving)[1]
    with pytest.raises(ValueError, match="got 'params'"):
        layer.backward_data(tape, *arriving, grad_req={"params": "write"})
    with pytest.raises(ValueError, match="got 'x'"):
        layer.backward_weights(deltas, grad_req={"x": "write"})
    with pytest.raises(TypeError, match="what backward_data returned"):
        layer.backward_weights(tape)
    with pytest.raises(ValueError, match="deltas must come from this layer"):
        copy.deepcopy(layer).backward_weights(deltas)


def test_large_gradients_stay_the_callers_while_any_view_of_them_lives():
    layer, tape, arriving, first = prepared(Case("gru", steps=2, batch=2, width=300, hidden=300))
    kept, expected = first.params["weight_hh_l0"][::2], first.params["weight_hh_l0"][::2].copy()
    del first
    for _ in range(3):
        for array in arrays_of(layer.backward(tape, *arriving)):
            array[...] = 7
    assert_same_bits(kept, expected)
