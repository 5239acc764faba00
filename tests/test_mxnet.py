import numpy as np
import pytest
from support import ROOT, Case, arrays_of, assert_close, assert_same_bits, flat

import fusedrnn
from fusedrnn import mxnet

RECORDED = ROOT.parent / "shared" / "data" / "mxnet"
NAMES = ["data", "parameters", "state", "state_cell"]


@pytest.mark.parametrize("mode", ["gru", "lstm", "rnn_relu", "rnn_tanh"])
@pytest.mark.parametrize("directions", ["uni", "bi"])
def test_against_mxnets_own_results(backend, mode, directions):
    if not RECORDED.is_dir():
        pytest.skip("MXNet's results are not beside this checkout")
    data = np.load(RECORDED / f"{mode}_{directions}.npz")
    attributes = {name: data[name].item() for name in ("mode", "state_size", "num_layers", "bidirectional")}
    arguments = {name: data[name] for name in NAMES if name in data} | attributes | {"backend": backend}
    results = [name for name in ("output", "state_out", "state_cell_out") if name in data]
    outputs, tape = mxnet.rnn_forward(**arguments, state_outputs=True)
    grads = mxnet.rnn_backward(tape, [data[f"grad_{name}"] for name in results])
    assert len(grads) == len(results) + 1
    pairs = [*zip(results, outputs, strict=True), *((f"grad_{name}", array) for name, array in grads.items())]
    for name, got in [*pairs, ("output", mxnet.rnn(**arguments))]:
        np.testing.assert_allclose(got, data[name], rtol=0, atol=1e-5 * min(1, abs(data[name]).max()))


def problem(**changes):
    case = Case("lstm", layers=2, directions=2, **changes)
    layer, (x, state, lengths) = case.layer(), case.inputs()
    parameters, attributes = mxnet.from_layer(layer)
    return case, layer, [x, parameters, *state], attributes, lengths


def test_projection_lengths_and_clipping():
    case = Case("lstm_projected", layers=2, directions=2, ragged=True, changes=(("state_clip", (-0.3, 0.2)),))
    layer, (x, state, lengths) = case.layer(dropout=0.5), case.inputs()
    parameters, attributes = mxnet.from_layer(layer)
    assert attributes.items() >= {"projection_size": 4, "lstm_state_clip_max": 0.2, "p": 0.5}.items()
    assert np.array_equal(parameters[28 * 10 :][:28], layer.params["weight_hr_l0"].ravel())
    arguments = {"sequence_length": lengths.astype("f"), "use_sequence_length": True, "state_outputs": True}
    outputs, tape = mxnet.rnn_forward(x, parameters, *state, **arguments, **attributes, seed=1)
    *expected, their_tape = layer.forward(x, state, lengths, seed=1)
    assert_same_bits(outputs, expected)
    grads = mxnet.rnn_backward(tape, flat(case.arriving()))
    as_a_layer = fusedrnn.Gradients(grads["data"], (grads["state"], grads["state_cell"]))
    as_a_layer.params |= mxnet.to_layer(grads["parameters"], 6, **attributes).params
    assert_same_bits(arrays_of(as_a_layer), arrays_of(layer.backward(their_tape, *case.arriving())))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_clipping_nan_is_ignored_without_bounds(cell):
    case = Case(cell)
    layer, (x, state, _) = case.layer(), case.inputs()
    x[2, 0] = np.nan
    parameters, attributes = mxnet.from_layer(layer)
    attributes["lstm_state_clip_nan"] = True
    y = mxnet.rnn(x, parameters, *flat(state), **attributes)
    assert np.isnan(y[2:, 0]).all()
    assert_same_bits(y, layer(x, state)[0])
    assert repr(mxnet.to_layer(parameters, case.width, **attributes)) == repr(layer)


@pytest.mark.parametrize("turn", range(3))
def test_a_request_for_each(backend, turn):
    case, _, inputs, attributes, _ = problem()
    tape, dy = mxnet.rnn_forward(*inputs, **attributes, backend=backend)[1], case.arriving()[0]
    plain = mxnet.rnn_backward(tape, dy)
    words = dict(zip(NAMES, (["write", "add", "null"] * 2)[turn:], strict=False))
    into = {name: np.ones((*array.shape, 2), "f")[..., 0] for name, array in plain.items()}
    assert mxnet.rnn_backward(tape, dy, into=into, grad_req=words).keys() == {n for n in NAMES if words[n] != "null"}
    for name, word in words.items():
        assert_close(into[name], {"write": plain[name], "add": plain[name] + 1, "null": plain[name] * 0 + 1}[word])


def test_the_vector_is_read_at_every_call_and_copied_by_to_layer():
    _, layer, inputs, attributes, _ = problem(bias=False)
    copy = mxnet.to_layer(inputs[1], 6, **attributes)
    assert_close(mxnet.rnn(*inputs, **attributes), layer(inputs[0], tuple(inputs[2:]))[0])
    inputs[1][...] = inputs[3][...] = 0
    assert not mxnet.rnn(*inputs, **attributes).any()
    assert copy.params["weight_hh_l0"].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_size": 8}, r"parameters must have shape \(2688,\), got \(2128,\)"),
        ({"mode": "GRU"}, "mode must be one of"),
        ({"use_sequence_length": True}, "sequence_length must be given"),
        ({"lstm_state_clip_min": 0}, "given together"),
        ({"mode": "gru", "projection_size": 2}, "only for mode 'lstm'"),
        ({"p": 2}, "p must be from 0 to 1"),
        ({"size": 2}, "the RNN operator got an unexpected keyword"),
        ({"lstm_state_clip_nan": "yes"}, "lstm_state_clip_nan must be"),
    ],
)
def test_bad_attributes(changes, message):
    _, _, inputs, attributes, _ = problem()
    with pytest.raises((ValueError, TypeError), match=message):
        mxnet.rnn(*inputs, **attributes | changes)


def test_bad_requests_and_layers():
    case, _, inputs, attributes, _ = problem()
    tape, dy = mxnet.rnn_forward(*inputs, **attributes)[1], case.arriving()[0]
    for call, message in [
        (lambda: mxnet.rnn_backward(tape, dy, grad_req={"parameters": "add"}), "needs an array to add to"),
        (lambda: mxnet.rnn_backward(tape, dy, grad_req={"x": "null"}), "the keys of grad_req"),
        (lambda: mxnet.rnn_backward(tape, [dy, dy]), "each of the 1 outputs"),
        (lambda: mxnet.rnn(*inputs[:3], **attributes), "state_cell must be given"),
        (lambda: mxnet.rnn(*inputs[:3], inputs[3][:1], **attributes), "state_cell must have shape"),
        (lambda: mxnet.from_layer(fusedrnn.GRU(2, 2, reset_after=False)), "reset_after=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
