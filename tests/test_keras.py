import os
import warnings

import h5py
import numpy as np
import pytest
from support import ROOT, assert_close, flat

import fusedrnn
from fusedrnn.keras import from_weights

MODELS = ROOT.parent / "shared" / "data" / "models"


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=str(tmp_path_factory.mktemp("keras")))
    with warnings.catch_warnings(action="ignore"):
        import keras
    return keras


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "options", "both_ways"),
    [
        ("SimpleRNN", {"activation": None}, True),
        ("SimpleRNN", {"activation": "relu", "use_bias": False}, False),
        ("GRU", {}, True),
        ("GRU", {"reset_after": False, "recurrent_activation": "hard_sigmoid"}, True),
        ("GRU", {"reset_after": False, "use_bias": False, "go_backwards": True}, False),
        ("LSTM", {"activation": "leaky_relu"}, False),
        ("LSTM", {"use_bias": False}, True),
    ],
)
def test_against_keras(keras, kind, options, both_ways):
    theirs = getattr(keras.layers, kind)(5, return_sequences=True, return_state=True, **options)
    theirs, rng = keras.layers.Bidirectional(theirs) if both_ways else theirs, np.random.default_rng(0)
    x = rng.standard_normal((3, 6, 4), "f")
    theirs(x)
    theirs.set_weights([rng.uniform(-0.6, 0.6, array.shape).astype("f") for array in theirs.get_weights()])
    y, *states = (result.detach().numpy() for result in theirs(x))
    ours = from_weights(theirs.get_weights(), keras_version=3, **{k: v for k, v in options.items() if k != "use_bias"})
    got, final = ours(x)
    assert_close(got[:, ::-1] if ours.reverse else got, y)
    assert_close([state[direction] for direction in range(1 + both_ways) for state in flat(final)], states)


@pytest.mark.parametrize(("version", "gate"), [(2, 0.7), (3, 2 / 3)])
def test_the_two_hard_sigmoids(version, gate):
    weights = [np.zeros((1, 3), "f"), np.zeros((1, 3), "f"), np.array([1, 0, 0], "f")]  # the update gate is first
    layer = from_weights(weights, recurrent_activation="hard_sigmoid", keras_version=version)
    assert layer(np.zeros((1, 1), "f"), np.ones((1, 1), "f"))[0].item() == pytest.approx(gate)


def test_dtlns_keras_weights_match_its_onnx_form():
    if not MODELS.is_dir():
        pytest.skip("the models are not beside this checkout")
    with h5py.File(MODELS / "dtln.h5") as file:
        for name, theirs in zip(["lstm", "lstm_1"], fusedrnn.onnx.load(MODELS / "dtln_1.onnx").values(), strict=True):
            ours = from_weights(
                [file[f"{name}/{name}/{kind}:0"][()] for kind in ("kernel", "recurrent_kernel", "bias")]
            )
            x = np.random.default_rng(0).random((50, ours.input_size), "f")
            assert_close(ours(x), theirs(x))


GRU = [np.zeros((2, 9), "f"), np.zeros((3, 9), "f")]


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (GRU, {}, "reset_after must be given"),
        ([*GRU, np.zeros(9)], {"reset_after": True}, "contradicts the bias"),
        ([*GRU, np.zeros(8)], {}, r"the bias must have shape \(9,\)"),
        ([*GRU, np.zeros(9)], {"recurrent_activation": "hard_sigmoid"}, "keras_version must be 2 or 3"),
        ([*GRU, np.zeros(9)], {"activation": "gelu"}, "an activation must be one of"),
        ([np.zeros((2, 6)), np.zeros((3, 6))], {}, "must be of a SimpleRNN, GRU or LSTM"),
        ([np.zeros((2, 6)), np.zeros(6)], {}, "must be a kernel, a recurrent kernel"),
        (GRU[:1], {}, "a list of 2 or 3"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(weights, options, message):
    with pytest.raises(ValueError, match=message):
        from_weights(weights, **options)
