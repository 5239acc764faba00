"""Each argument of each public call, in turn, is given each of some odd values."""

import inspect
import math
from contextlib import suppress

import numpy as np
from fuzzing import Trials

import fusedrnn
from fusedrnn import keras, mxnet, onnx
from fusedrnn.cells import linear, tanh


def ones(*shape):
    return np.ones(shape, "f")


def odd_values():
    scalars = [None, True, 0, 1, -1, 2**63, 10**400, 0.5, math.nan, math.inf, 1j, np.int8(2), np.float16(0.5)]
    others = ["", "add", "a\0", b"x", object(), len, range(10**18), {}, {"x": 1}, {1: 2}, [], [None], (1, 1), [[1], 2]]
    arrays = [ones(), ones(0), ones(2), ones(2, 2), np.ma.array(ones(2)), np.array(["a", "b"]), np.zeros((2, 2), "V4")]
    return [*scalars, *others, *arrays, [ones(2), ones(2)], [np.zeros((2, 2), "V4")] * 2, (2**62,) * 4]


def cell(x, h):
    return tanh(linear(x, "ih") + linear(h, "hh"))


def calls():
    """Each function, with good arguments."""
    lstm, x, image, taps = fusedrnn.LSTM(2, 2, backend="reference"), ones(2, 2, 2), ones(1, 1, 3, 3), ones(1, 1, 1, 1)
    frozen, sizes = lstm.freeze(), {"input_size": 2, "hidden_size": 2}
    flat, attributes = mxnet.from_layer(lstm)
    attributes |= {"backend": "reference", "lstm_state_clip_min": -1, "lstm_state_clip_max": 1}
    operands = {"data": x, "parameters": flat, "state": ones(1, 2, 2), "state_cell": ones(1, 2, 2)} | attributes
    stream, model = frozen.stream(2), onnx.export(lstm)
    return [
        *[(kind, sizes) for kind in (fusedrnn.GRU, fusedrnn.LSTM, fusedrnn.RNN)],
        (fusedrnn.CellLayer, {"cell": cell} | sizes),
        *[(function, {"x": x}) for function in (lstm, frozen, lstm.forward)],
        (lstm.backward, {"tape": lambda: lstm.forward(x)[2], "dy": x}),
        *[(function, {}) for function in (lstm.freeze, frozen.stream, stream.reset, stream.get_state)],
        *[(function, {"path": "layer"}) for function in (lstm.save, frozen.save, fusedrnn.load)],
        (lstm.load_state_dict, {"mapping": lstm.state_dict()}),
        (lstm.precision_error, {"precision": "float16", "x": x}),
        *[(stream.step, {"x": x[0]}), (stream.feed, {"x": x}), (stream.set_state, {"state": stream.get_state()})],
        (fusedrnn.gemm, {"a": x[0], "b": x[1]}),
        (fusedrnn.conv2d, {"x": image, "w": taps}),
        (fusedrnn.conv2d_backward_data, {"dy": image, "w": taps, "x_shape": image.shape}),
        (fusedrnn.conv2d_backward_weights, {"dy": image, "x": image, "w_shape": taps.shape}),
        (fusedrnn.conv2d_algorithm, {"x_shape": image.shape, "w_shape": image.shape}),
        (keras.from_weights, {"weights": [ones(2, 6), ones(2, 6), ones(2, 6)]}),
        (mxnet.rnn, operands),
        (mxnet.rnn_forward, operands | {"sequence_length": [1, 2], "use_sequence_length": True}),
        (mxnet.rnn_backward, {"tape": lambda: mxnet.rnn_forward(**operands)[1], "out_grads": x}),
        (mxnet.to_layer, {"parameters": flat, "input_size": 2} | attributes),
        (mxnet.from_layer, {"layer": lstm}),
        (onnx.export, {"layer": lstm}),
        (onnx.load, {"path": model}),
        (onnx.Backend.prepare, {"model": model}),
        (onnx.Backend.prepare(model, backend="reference").run, {"inputs": [x]}),
    ]


def test_odd_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("fusedrnn.layers.dense._convolution", lambda *_: lambda **_: None)  # it would compile
    trials = Trials(ValueError, TypeError, MemoryError)
    for function, good in calls():
        parameters = inspect.signature(function).parameters.values()
        names = {*good, *(p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name[0] != "_")}
        for name, value in [(name, value) for name in sorted(names) for value in odd_values()]:
            arguments = {key: given() if key == "tape" else given for key, given in good.items()}
            with (
                trials.of((getattr(function, "__name__", "call"), name, value)),
                suppress(FileNotFoundError, IsADirectoryError),
            ):
                function(**arguments | {name: value})
    trials.check()
