"""Whatever a checkpoint holds, the language model's commands work or say what is wrong."""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from fuzzing import Trials, damaged_bytes, damaged_json, seeded
from test_lm import lm
from typer.testing import CliRunner

from fusedrnn.cli.main import app
from fusedrnn.lm import checkpoint, plot, runs, sampling
from fusedrnn.lm.settings import UserError
from fusedrnn.lm.workers import Workers

SETTINGS = {"impl": "torch", "layers": 1, "embedding": 2, "hidden": 2, "batch_size": 99, "buckets": (5,), "epochs": 1}


def train(folder, given):
    trainer = runs.prepare(folder, given, resume=True, overwrite=False, workers=Workers(torch.device("cpu")))
    return list(trainer.epochs(folder, 1e9, lambda *_: None))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "text").write_text("a b c. " * 70)
    train(folder, SETTINGS | {"data": str(folder / "text")})
    with safetensors.safe_open(folder / checkpoint.CHECKPOINT, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def saved(original, run):
    return safetensors.torch.save(original[0], original[1] | {"run": json.dumps(run)})


def sample(folder):
    list(sampling.sample(folder, "a", 1, 1, 0))


def resume(folder):
    try:
        train(folder, {"epochs": 2})
    except OSError as error:  # the text is no longer where the settings say
        assert error.filename  # noqa: PT017


def draw(folder):
    plot.plot([folder], Path(folder, "plot.svg"))


@pytest.mark.parametrize(("use", "count"), [(sample, 60), (resume, 40), (draw, 4)])
def test_a_damaged_run(use, count, original, tmp_path):
    trials, whole = Trials(UserError), json.loads(original[1]["run"])
    for rng in seeded(count):
        key = "history" if use is draw else rng.choice([*whole, "settings", None])
        run = whole | {key: damaged_json(rng, whole[key])} if key else damaged_json(rng, whole)
        contents = damaged_bytes(rng, saved(original, whole)) if rng.random() < 0.2 else saved(original, run)
        (tmp_path / checkpoint.CHECKPOINT).write_bytes(contents)
        with trials.of(run[key] if key else run):
            use(tmp_path)
    trials.check()


def write(original, folder, **changes):
    (folder / checkpoint.CHECKPOINT).write_bytes(saved(original, json.loads(original[1]["run"]) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"history": [[math.inf, 2.0, 2.0, 1, 1]]}, "must have epoch 1's"),
        ({"history": [[1, -2.0, 2.0, 1, 1]]}, "perplexity must be at least 1"),
        ({"position": {"batches": 0, "loss": 10**400, "seconds": 0}}, "its loss must be from 0"),
        ({"position": {"batches": 1, "loss": 0, "seconds": 0}}, "1 batches in 0.0 seconds"),
        ({"position": {"batches": 9, "loss": 0, "seconds": 1}}, "has done 9 batches of 1"),
        ({"position": {}}, "lacks 'batches'"),
        ({"vocabulary": "abcdef"}, "vocabulary must be of type list"),
        ({"settings": {"buckets": [5], "data": "a\0"}}, "--data must be a name"),
        ({"settings": {"buckets": [5], "clip": 10**400}}, "--clip must be"),
        ({"settings": {"buckets": [5], "layers": True}}, "--layers must be"),
        ({"settings": {"buckets": [5], "\x1b[2J": 1}}, "?[2J"),
    ],
)
def test_the_fault_is_named(changes, message, original, tmp_path):
    assert message in lm(
        "train", "--resume", "--epochs", 2, "--output", write(original, tmp_path, **changes), fails=True
    )


def test_words_are_printed_harmlessly(original, tmp_path):
    assert lm("sample", write(original, tmp_path, vocabulary=["\x9b\ud800"] * 6)).startswith("??")


def test_a_run_that_diverged_is_drawn(original, tmp_path):
    draw(write(original, tmp_path, history=[[1, 2.0, math.nan, 1, 1], [2, 1e304, math.inf, 1, 1]]))
    assert "Perplexity" in (tmp_path / "plot.svg").read_text()


def test_words_that_the_output_cannot_encode(original, tmp_path):
    folder = write(original, tmp_path, vocabulary=["é日"] * 6)
    assert CliRunner(charset="latin-1").invoke(app, ["lm", "sample", str(folder)]).stdout.startswith("é?")
