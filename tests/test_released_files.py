"""Every file that a release wrote opens whole, and gives what it gave then. `released/make.py` stored them."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from released import interface, observing
from safetensors.numpy import load_file
from support import ROOT, needs_onednn

import fusedrnn.torch
from fusedrnn.bench.results.files import read

FOLDER = ROOT / "tests" / "released" / "0.1.0"
FACTS = json.loads((FOLDER / "facts.json").read_text())
OUTPUTS = load_file(FOLDER / "outputs.safetensors")
INPUTS = dict(np.load(FOLDER / "inputs.npz"))
RESULTS = [FOLDER / "results" / f"results.{suffix}" for suffix in ("jsonl", "csv", "tsv")]
# Of the largest value. CPUs round differently, so this is twice what either side may be off from float64.
TOLERANCE = {"float32": 8e-6, "float64": 2e-14}

new_enough = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote the exported programs")


def stored(*folders):
    marks = {"onednn": needs_onednn, ".pt2": new_enough}
    names = [name for name in FACTS if name.split("/")[0] in folders]
    return [pytest.param(name, marks=[mark for word, mark in marks.items() if word in name]) for name in names]


def assert_holds(got, want, where):
    """`got` has all that `want` has. A dict may have gained keys."""
    if isinstance(want, dict):
        for key, value in want.items():
            assert_holds(got[key] if isinstance(got, dict) else getattr(got, key), value, f"{where}, {key}")
    elif isinstance(want, list):
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(want, np.ndarray):
        tolerance = TOLERANCE[want.dtype.name] * abs(want).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, equal_nan=False, err_msg=where, strict=True)
    else:
        assert got == want, where


def assert_as_released(found, name):
    outputs = {key.removeprefix(f"{name}: "): array for key, array in OUTPUTS.items() if key.startswith(f"{name}: ")}
    assert found.keys() == FACTS[name].keys() | outputs.keys()
    assert_holds(found, FACTS[name] | outputs, name)


@pytest.mark.parametrize("name", stored("layers"))
def test_saved_layers(name):
    assert_as_released(observing.observe(observing.opened(FOLDER / name), INPUTS, seed=0), name)


@pytest.mark.parametrize("name", stored("pickles", "modules"))
def test_pickles_open_and_can_be_pickled_again(name):
    thing = observing.opened(FOLDER / name)
    for each in (thing, pickle.loads(pickle.dumps(thing))):
        assert_as_released(observing.observe(each, INPUTS), name)


def test_pickled_functions_and_classes_are_the_public_ones():
    assert observing.opened(FOLDER / "references.pickle").items() <= interface.public_names().items()


def test_pickled_placements():
    [placement] = observing.opened(FOLDER / "placements.pickle").values()
    assert (placement.moved, placement.reason) == (True, "")


def test_a_frozen_modules_state_dict():
    module = fusedrnn.torch.freeze(torch.nn.LSTM(3, 4).eval(), "int8")
    module.load_state_dict(torch.load(FOLDER / "frozen_state_dict.pt"))
    assert_as_released(observing.observe(module, INPUTS), "modules/frozen_lstm.pt")


@pytest.mark.parametrize("name", stored("programs"))
def test_exported_programs(name):
    assert_as_released(observing.observe(observing.opened(FOLDER / name), INPUTS), name)


@pytest.mark.parametrize("name", stored("lm"))
def test_checkpoints_are_sampled_from_and_resumed(name):
    assert_as_released(observing.observe_checkpoint(FOLDER / name, FOLDER / "lm" / "text.txt"), name)


def records(kind):
    """The fields that the release wrote, read without fusedrnn."""
    found = [json.loads(line) for line in RESULTS[0].read_text(encoding="utf-8").splitlines()]
    found = [record | {"error": np.inf} if record.get("error") == "inf" else record for record in found]
    stamp = ("record", "format", "version")
    return [{key: record[key] for key in record if key not in stamp} for record in found if record["record"] == kind]


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.suffix)
def test_results_are_read_with_every_field(path):
    runs, rows = read(path)
    assert_holds(runs, records("run"), "runs")
    assert_holds(rows, records("row"), "rows")


def test_pickled_results():
    (runs, rows), case = observing.opened(FOLDER / "results" / "results.pickle")
    assert_holds(runs, records("run"), "runs")
    assert_holds(rows, records("row")[:1], "rows")
    assert case == rows[0].case


@pytest.mark.parametrize("path", RESULTS[1:], ids=lambda path: path.suffix)
def test_results_are_compared(path):
    timed = sum(row["status"] == "ok" for row in records("row"))
    summary = next(line for line in observing.command("compare", RESULTS[0], path).splitlines() if "mean of" in line)
    assert "1.000" in summary
    assert f"{timed} rows" in summary


def test_results_are_reported(tmp_path):
    observing.command("report", *RESULTS, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in [*(path.name for path in RESULTS), *(row["problem"] for row in records("row")), "not finite"]:
        assert text in page


def test_a_table_of_results_is_resumed(tmp_path, monkeypatch):
    """Its header lacks any column that was added since. It is from another machine, which `--resume` would refuse."""
    monkeypatch.setattr("fusedrnn.cli.bench.running._check_same_machine", lambda earlier, now: None)
    copy = shutil.copyfile(RESULTS[1], tmp_path / "results.csv")
    flags = "--shape 4,4,4 --backend numpy --mode inference --repeats 1 --threads 1 --resume --output"
    observing.command("bench", "gemm", *flags.split(), copy)
    *old, new = read(copy).rows
    assert_holds(old, records("row"), "rows")
    assert (new.backend, new.status) == ("numpy", "ok")
