import json
import os
import pickle
import struct
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from support import CELLS, Case, assert_same_bits, linux_only

import fusedrnn

CHANGES = {"peepholes": True, "state_clip": (-np.inf, 2), "reverse": True, "activations": ["elu", "tanh", "tanh"]}


@pytest.mark.parametrize(
    "case",
    [*(Case(cell, layers=2, directions=2) for cell in CELLS), Case("lstm", layers=2, changes=(*CHANGES.items(),))],
)
def test_a_round_trip(case, tmp_path):
    layer = case.layer(dropout=0.25, batch_first=True, dtype="float64", backend="reference")
    layer.save(tmp_path / "layer")
    for loaded in (fusedrnn.load(str(tmp_path / "layer"), backend="reference"), pickle.loads(pickle.dumps(layer))):
        assert (repr(loaded), loaded._stack, list(loaded.params)) == (repr(layer), layer._stack, list(layer.params))
        assert_same_bits(list(loaded.params.values()), list(layer.params.values()))
        loaded.params["bias_hh_l0"] += 1
    assert fusedrnn.load(tmp_path / "layer").backend == "native"


OPTIONS = """{"cell": "rnn_relu", "input_size": 1, "hidden_size": 1, "output_size": 1, "layers": 1, "directions": 1,
"bias": false, "dtype": "float32", "reverse": false, "activations": [], "clip": null, "peepholes": false,
"coupled": false, "state_clip": null, "state_clip_nan": false, "batch_first": false, "dropout": 0.0}"""
METADATA = {"format": "fusedrnn layer", "version": "1", "options": OPTIONS}
ARRAYS = {"weight_ih_l0": np.array([[2]], "f"), "weight_hh_l0": np.array([[3]], "f")}


def test_version_1_opens(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "layer", METADATA)
    assert fusedrnn.load(tmp_path / "layer")(np.ones((2, 1), "f"))[0].tolist() == [[2], [8]]


def _with(metadata=(), arrays=(), **options):
    changed = METADATA | {"options": json.dumps(json.loads(OPTIONS) | options)} | dict(metadata)
    return safetensors.numpy.save(ARRAYS | dict(arrays), changed)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "cut off, damaged, or not a safetensors file"),
        (_with()[:-1], "cut off"),
        (pickle.dumps([1] * 99), "not a safetensors file"),
        (struct.pack("<Q", 1 << 60) + b"{}", "not a safetensors file"),
        (safetensors.numpy.save(ARRAYS), "layer.save did not write it"),
        (_with({"version": "2"}), "needs a newer fusedrnn"),
        (_with({"options": "[" * 100_000}), "cannot be read as a saved layer"),
        (_with(hidden_size=10**9, output_size=10**9), "weight_ih_l0 must have shape"),
        (_with(layers=10**9), "num_layers must be from 1 to 4096"),
        (_with(bias=True), "missing or unexpected: 'bias_hh_l0'"),
        (_with(peepholes=True), "only for an LSTM"),
        (_with(dropout="much"), "dropout must be a number"),
        (_with(arrays={"weight_hh_l0": np.array([[3]])}), "must be float32, got I64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(contents, message, tmp_path):
    (tmp_path / "layer").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        fusedrnn.load(tmp_path / "layer")


@linux_only
def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    fusedrnn.GRU(2, 3).save(tmp_path / "link")
    assert (fusedrnn.load(tmp_path / "real").hidden_size, (tmp_path / "real").stat().st_mode & 0o777) == (3, 0o600)
    with pytest.raises(IsADirectoryError):
        fusedrnn.GRU(2, 3).save(tmp_path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (tmp_path / "layer").write_bytes(b"old")
    with (
        mock.patch("os.fsync", side_effect=OSError(28, "No space left")),
        pytest.raises(OSError, match=r"left.*layer'"),
    ):
        fusedrnn.GRU(2, 3).save(tmp_path / "layer")
    assert (os.listdir(tmp_path), (tmp_path / "layer").read_bytes()) == (["layer"], b"old")
    with pytest.raises(FileNotFoundError):
        fusedrnn.load(tmp_path / "nothing")
