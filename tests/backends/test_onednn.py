"""What the tests over all back ends do not reach."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Case,
    arrays_of,
    assert_close,
    assert_gradients_match_reference,
    assert_same_bits,
    cases,
    doubled,
    needs_onednn,
    run_python,
)

import fusedrnn
from fusedrnn.backends.onednn import recurrent

pytestmark = needs_onednn


@given(cases(dtype=st.just("float32"), ragged=st.just(False)), st.sampled_from([0, 0.3]), st.booleans())
@settings(max_examples=60)
def test_every_cell_depth_and_direction(case, dropout, changed):
    changes = {
        "lstm": ("peepholes", True),
        "lstm_projected": ("peepholes", True),
        "rnn_tanh": ("activations", "sigmoid"),
    }
    case = case._replace(changes=(changes[case.cell],)) if changed and case.cell in changes else case
    layer, (x, state, _) = case.layer(backend="onednn"), case.inputs()
    expected = case.oracle(layer)(doubled(x), doubled(state))
    assert_close([layer(x, state), layer.freeze()(x, state)], [expected, expected], least_scale=case.least_scale)
    assert_gradients_match_reference(case, dropout=dropout, backend="onednn")


def test_each_pass_has_its_own_primitive_and_backward_can_be_repeated():
    case = Case("gru", layers=2)
    layer, (x, state, _) = case.layer(backend="onednn"), case.inputs()
    with mock.patch("fusedrnn.backends.onednn.engine.plan_for", side_effect=recurrent.plan_for) as plan_for:
        layer(x, state)
        tape = layer.forward(x, state)[2]
        first = layer.backward(tape, *case.arriving())
    assert [call.args[1] for call in plan_for.call_args_list][::2] == ["inference", "training", "backward"]
    assert_same_bits(arrays_of(layer.backward(tape, *case.arriving())), arrays_of(first))


def test_problems_of_equal_sizes_do_not_collide_and_the_cache_is_bounded():
    layers = [
        kind(8, 8, backend="onednn", **options)
        for kind, options in [
            (fusedrnn.RNN, {}),
            (fusedrnn.RNN, {"nonlinearity": "relu"}),
            (fusedrnn.RNN, {"reverse": True}),
            (fusedrnn.GRU, {}),
            (fusedrnn.GRU, {"reset_after": False}),
        ]
    ]
    frozen, x = [layer.freeze() for layer in layers], np.random.default_rng(0).standard_normal(8 * 2000, "f")
    for steps, batch in [*((t, n) for t in (1, 2, 3) for n in range(1, 20)), (2, 200), (200, 2), (1, 1)]:
        for layer, snapshot in zip(layers, frozen, strict=True):
            twin = fusedrnn.layers.live.layer_over(layer._stack, layer.params, backend="native")
            inputs = x[: steps * batch * 8].reshape(steps, batch, 8)
            assert_close(snapshot(inputs), twin(inputs))
    assert recurrent.plan_for.cache_info().currsize == 256


def test_many_python_threads_share_a_layer():
    case = Case("lstm", 10, 8, 32, 48, layers=2, directions=2)
    layer, inputs = case.layer(backend="onednn").freeze(), [case._replace(seed=seed).inputs() for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda given: layer(*given), inputs * 5)), [layer(*given) for given in inputs] * 5)


def test_what_it_cannot_do_is_refused():
    layer, x = fusedrnn.GRU(2, 3, backend="onednn"), np.zeros((4, 1, 2), "f")
    for call, message in [
        (lambda: layer(x, lengths=[4]), "cannot take lengths"),
        (lambda: layer.forward(x, recompute=True), "cannot recompute"),
        (lambda: fusedrnn.GRU(2, 3, dtype="float64", backend="onednn"), "with float64"),
        (lambda: fusedrnn.LSTM(2, 3, clip=1, coupled=True, backend="onednn"), "with clip or coupled"),
        (lambda: fusedrnn.RNN(2, 3, activations="elu", backend="onednn"), "with activations"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_switch_and_a_missing_library():
    source = "print(fusedrnn.GRU(2, 3, backend='native').backend); print(fusedrnn.GRU(2, 3).backend)"
    assert run_python(source, FUSEDRNN_BACKEND="onednn").stdout == "native\nonednn\n"
    result = run_python(source, check=False, FUSEDRNN_BACKEND="onednn", FUSEDRNN_ONEDNN_LIBRARY="/no/libdnnl.so")
    assert result.stdout == "native\n"
    assert "pip install '.[onednn]'" in result.stderr


def test_the_thread_limit_and_fork():
    source = """
        import os, signal
        def threads(): return len(os.listdir("/proc/self/task"))
        layer, x = fusedrnn.GRU(128, 128, backend="onednn"), np.ones((20, 32, 128), "f")
        before, most = threads(), fusedrnn.get_num_threads(); fusedrnn.set_num_threads(1); layer(x)
        assert threads() == before
        fusedrnn.set_num_threads(most); y = layer(x)[0]
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int((layer(x)[0] != y).any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(source)
