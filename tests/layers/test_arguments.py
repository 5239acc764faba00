"""Bad arguments raise, name the cause, and reach no generated code."""

import pickle

import numpy as np
import pytest
from support import assert_same_bits, flat, linux_only, run_python

import fusedrnn
from fusedrnn.kernels.parallel.job import Job

X, H = np.zeros((5, 2, 13), "f"), np.zeros((1, 2, 4), "f")
Y = np.zeros((5, 2, 4), "f")


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(Job, "run", lambda *_, **__: pytest.fail("generated code ran"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., :2]}, ValueError, r"x must have shape \(T, N, 13\).*got \(5, 2, 2\)"),
        ({"x": X[0, 0]}, ValueError, r"x must have shape.*got \(13,\)"),
        ({"x": X[None]}, ValueError, "x must have shape"),
        ({"x": X.astype("d")}, TypeError, "x must have.*float32, got float64"),
        ({"x": X.astype(X.dtype.newbyteorder())}, TypeError, "x must have.*float32, got .f4"),
        ({"x": X.tolist()}, TypeError, "x must be.*got list"),
        ({"x": None}, TypeError, "x must be.*got NoneType"),
        ({"x": np.ma.array(X)}, TypeError, "x must be.*got a MaskedArray"),
        ({"state": H[:, :1]}, ValueError, r"state must have shape \(1, 2, 4\), got \(1, 1, 4\)"),
        ({"state": H[0]}, ValueError, "state must have shape"),
        ({"x": X[:, 0], "state": H}, ValueError, r"state must have shape \(1, 4\)"),
        ({"state": H.astype("d")}, TypeError, "state must have.*float32, got float64"),
        ({"state": (H, H)}, TypeError, "state must be.*got tuple"),
        ({"lengths": [5]}, ValueError, r"lengths must have shape \(2,\).*got \(1,\)"),
        ({"lengths": [[5, 5]]}, ValueError, "lengths must have shape"),
        ({"lengths": [5, 6]}, ValueError, r"from 0 to 5.*lengths\[1\] = 6"),
        ({"lengths": [-1, 5]}, ValueError, r"lengths\[0\] = -1"),
        ({"lengths": np.array([2**64 - 1, 1], np.uint64)}, ValueError, "from 0 to 5"),
        ({"lengths": [2**70, 1]}, TypeError, "lengths must be integers"),
        ({"lengths": [2.5, 1]}, TypeError, "lengths must be integers.*got float64"),
        ({"lengths": [True, True]}, TypeError, "lengths must be integers.*got bool"),
        ({"lengths": np.ma.array([1, 2])}, TypeError, "mask would be ignored"),
        ({"lengths": [1, [2]]}, TypeError, "lengths must be a sequence"),
        ({"out": Y[1:]}, ValueError, r"out must have shape \(5, 2, 4\), got \(4, 2, 4\)"),
        ({"out": Y.astype("d")}, TypeError, "out must have.*got float64"),
        ({"out": np.broadcast_to(Y, Y.shape)}, ValueError, "out must be writeable"),
        ({"out": np.lib.stride_tricks.as_strided(Y, strides=(0, 16, 4))}, ValueError, "separate memory"),
        ({"out": X[..., :4]}, ValueError, "out.*overlaps x"),
        ({"out": Y, "state": Y[:1]}, ValueError, "out.*overlaps state"),
        ({"out": Y, "out_req": "null"}, ValueError, "out_req must be one of 'write', 'add', got 'null'"),
        ({"out_req": "add"}, ValueError, "needs an array to add to"),
    ],
)
def test_bad_call(no_kernels, arguments, error, message):
    with pytest.raises(error, match=message):
        fusedrnn.GRU(13, 4)(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("state", "message"),
    [(H, "pair.*got ndarray"), ((H,), "pair.*got 1 items"), ((H, None), r"state\[1\] \(c\) must be")],
)
def test_bad_lstm_state(no_kernels, state, message):
    with pytest.raises(TypeError, match=message):
        fusedrnn.LSTM(13, 4)(X, state)


def test_out_may_not_be_a_parameter(no_kernels):
    layer = fusedrnn.GRU(13, 4)
    with pytest.raises(ValueError, match="overlaps weight_hh_l0"):
        layer(X[:, 0], out=layer.params["weight_hh_l0"][:5])


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        ("GRU", {"input_size": 0}, ValueError),
        ("GRU", {"hidden_size": -1}, ValueError),
        ("GRU", {"hidden_size": 4.0}, TypeError),
        ("GRU", {"num_layers": True}, TypeError),
        ("GRU", {"num_layers": 10**12}, ValueError),
        ("GRU", {"bias": "no"}, TypeError),
        ("GRU", {"batch_first": None}, TypeError),
        ("GRU", {"bidirectional": 2}, TypeError),
        ("GRU", {"dropout": 1.5, "num_layers": 2}, ValueError),
        ("GRU", {"dropout": 0.5}, ValueError),
        ("GRU", {"dropout": float("nan")}, ValueError),
        ("GRU", {"reset_after": 0}, TypeError),
        ("GRU", {"dtype": "float16"}, ValueError),
        ("GRU", {"dtype": "banana"}, ValueError),
        ("GRU", {"dtype": None}, ValueError),
        ("GRU", {"backend": "cuda"}, ValueError),
        ("GRU", {"seed": -1}, ValueError),
        ("GRU", {"proj_size": 2}, TypeError),
        ("LSTM", {"proj_size": 4}, ValueError),
        ("RNN", {"nonlinearity": "gelu"}, ValueError),
    ],
)
def test_bad_option(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        getattr(fusedrnn, kind)(**{"input_size": 3, "hidden_size": 4} | options)


def test_nothing_is_silently_ignored():
    layer = fusedrnn.GRU(3, 4)
    for name in ("batch_first", "hidden_size", "training", "weight_hh_l0", "params"):
        with pytest.raises(AttributeError):
            setattr(layer, name, True)
    with pytest.raises(ValueError, match=r"precision.*got 'float64'"):
        layer.freeze(precision="float64")
    with pytest.raises(KeyError, match="weight_hh_l1"):
        layer.params["weight_hh_l1"] = np.zeros((12, 4))


def test_the_argument_wins_over_the_environment(monkeypatch, no_kernels):
    monkeypatch.setenv("FUSEDRNN_BACKEND", "reference")
    assert fusedrnn.GRU(13, 4)(X)[0].shape == Y.shape
    assert fusedrnn.GRU(13, 4, backend="native").backend == "native"
    monkeypatch.setenv("FUSEDRNN_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"FUSEDRNN_BACKEND.*got 'fast'"):
        fusedrnn.GRU(13, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra": 1}, ValueError, "unexpected 'extra'"),
        ({"bias_hh_l0": None}, ValueError, "lacks 'bias_hh_l0'"),
        ({"bias_hh_l0": np.zeros(1)}, ValueError, r"bias_hh_l0 must have shape \(12,\), got \(1,\)"),
        ({"bias_hh_l0": np.zeros(12, complex)}, TypeError, "bias_hh_l0.*complex128"),
        ({"bias_hh_l0": np.full(12, 1e300)}, ValueError, "bias_hh_l0 must fit in float32"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, error, message):
    layer = fusedrnn.GRU(3, 4)
    before = layer.state_dict()
    mapping = {name: array for name, array in (fusedrnn.GRU(3, 4).state_dict() | change).items() if array is not None}
    with pytest.raises(error, match=message):
        layer.load_state_dict(mapping)
    assert_same_bits(list(layer.params.values()), list(before.values()))


@pytest.mark.parametrize("size", [10**7, 10**10, 10**30])
def test_a_layer_too_large_is_a_memory_error(size):
    with pytest.raises(MemoryError):
        fusedrnn.LSTM(size, size)


@pytest.mark.parametrize("steps", [10**13, 10**17])
def test_an_output_too_large_is_a_memory_error(steps):
    with pytest.raises(MemoryError):
        fusedrnn.GRU(1, 1000)(np.broadcast_to(np.float32(0), (steps, 1, 1)))


@linux_only
def test_scratch_too_large_is_a_memory_error():
    source = """
        import resource
        layer, x = fusedrnn.LSTM(1, 1000, proj_size=1), np.zeros((1, 200_000, 1), "f")
        layer(x[:, :1])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, used + 2**31))
        try:
            layer(x)
        except MemoryError as error:
            print(error, layer(x[:, :2])[0].shape)
    """
    assert run_python(source).stdout.endswith("bytes (1, 2, 1)\n")


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError), ("2", TypeError)])
def test_bad_thread_count(count, error):
    with pytest.raises(error, match="count must be"):
        fusedrnn.set_num_threads(count)


def everything_with(i, f, b, s, folder):
    """Results and stored bytes of every call that takes scalars. `i`, `f`, `b` and `s` make those of each kind."""
    random = np.random.default_rng(0)
    x, images, filters = (random.standard_normal(shape, "f") for shape in [(5, 2, 100), (1, 2, 6, 6), (3, 2, 3, 3)])
    shared = {"batch_first": b(False), "dropout": f(0.5), "bidirectional": b(False), "seed": i(1), "zoneout": f(0.25)}
    shared |= {"reverse": b(False), "recurrent_dropout": f(0.25), "weight_dropout": f(0.25), "dtype": s("float32")}
    built_in = shared | {"bias": b(True), "clip": f(2.5), "skip_input": b(False)}
    lstm = {"peepholes": b(True), "coupled": b(False), "state_clip": (i(0), f(1.5)), "state_clip_nan": b(True)}
    sizes, lengths = (i(100), i(100), i(2)), [i(5), 3]  # products of these overflow the narrow types
    fusedrnn.set_num_threads(i(1))
    arrays, stored = [], [repr(fusedrnn.get_num_threads())]
    for layer in [
        fusedrnn.GRU(*sizes, reset_after=b(True), **built_in),
        fusedrnn.LSTM(*sizes, proj_size=i(3), **lstm, **built_in),
        fusedrnn.RNN(*sizes, activations=[(s("leaky_relu"), f(0.5))], **built_in),
        fusedrnn.CellLayer(fusedrnn.cells.lstm_projected, *sizes, proj_size=i(3), **shared),
    ]:
        for each in (layer, layer.freeze(s("float32"))):
            each.save(folder / "layer")
            stored += [repr(fusedrnn.load(folder / "layer")), repr(each), b"scalar" in pickle.dumps(each)]
    layer = fusedrnn.GRU(*sizes, dropout=f(0.5), seed=i(1))  # only this one is run, since each would compile anew
    y, *_, tape = layer.forward(x, None, lengths, recompute=b(False), seed=i(2), history=b(False))
    stream = (frozen := layer.freeze()).stream(i(2))
    arrays += [y, layer.backward(tape, y).x, stream.feed(x, lengths), stream.get_state([i(1), 0])]
    arrays += frozen(x, None, lengths, resets=[[b(False), b(True)]] * 5, history=b(True))
    stream.reset(i(1))
    arrays.append(stream.step(x[0]))
    geometry = {"stride": (i(1), i(2)), "padding": i(100), "algorithm": s("direct")}
    x_shape, w_shape = [*map(i, images.shape)], [*map(i, filters.shape)]
    arrays += [y := fusedrnn.conv2d(images, filters, **geometry), fusedrnn.gemm(x[0], x[1].T, out_req=s("write"))]
    arrays.append(fusedrnn.conv2d_backward_data(y, filters, x_shape, **geometry))
    arrays.append(fusedrnn.conv2d_backward_weights(y, images, w_shape, **geometry))
    stored.append(fusedrnn.conv2d_algorithm(x_shape, w_shape, **geometry, part=s("data")))
    keras = {"reset_after": b(True), "go_backwards": b(True), "keras_version": i(3), "activation": s("hard_sigmoid")}
    stored.append(repr(fusedrnn.keras.from_weights([x[0, :, :6], x[1, :, :6]], **keras)))
    return flat(*arrays), stored


@pytest.mark.parametrize(("integer", "floating"), [(np.int8, np.float16), (np.uint64, np.float32), (np.int64, float)])
def test_numpy_scalars_work_wherever_pythons_do(integer, floating, tmp_path):
    arrays, stored = everything_with(integer, floating, np.bool_, np.str_, tmp_path)  # first, to fill the caches
    expected_arrays, expected_stored = everything_with(int, float, bool, str, tmp_path)
    assert stored == expected_stored
    assert_same_bits(arrays, expected_arrays)
