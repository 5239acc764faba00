"""The language model, mostly through its commands."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import unicodedata

import numpy as np
import pytest
import safetensors.torch
import torch
from support import linux_only
from typer.testing import CliRunner

from fusedrnn.cli.main import app
from fusedrnn.lm import checkpoint, corpus, text
from fusedrnn.lm.batches import batches, tensors
from fusedrnn.lm.model import LanguageModel
from fusedrnn.lm.settings import Settings

SOUNDS = {"cat": "mews", "dog": "barks", "cow": "lows", "owl": "hoots"}
SMALL = ["--embedding", "8", "--hidden", "16", "--batch-size", "7", "--buckets", "6,9,12", "--learning-rate", "0.02"]


def story(sentences=200):
    """Only a model that remembers the animal can know its sound."""
    rng = np.random.default_rng(0)
    animals = rng.choice(list(SOUNDS), sentences)
    return "".join(f"The {a} in the café {'really ' * rng.integers(4)}{SOUNDS[a]}.\n" for a in animals)


def lm(*arguments, fails=False):
    result = CliRunner().invoke(app, ["lm", *map(str, arguments)], catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result.stderr if fails else result.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(story(), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "_$x^{$"
    lm("train", "--data", data, "--output", folder, *SMALL, "--epochs", 30, "--dropout", 0, "--layers", 1)
    return folder


def perplexities(folder):
    with open(folder / "metrics.csv") as file:
        return np.array(
            [[float(row["train_perplexity"]), float(row["valid_perplexity"])] for row in csv.DictReader(file)]
        )


def weights(folder):
    return safetensors.torch.load_file(folder / "checkpoint.safetensors")


def test_it_learns_to_remember(trained):
    assert perplexities(trained)[-1, 1] < 1.45  # the text's own is 16 ** (1 / 9.5), or 1.34; with no memory, 1.55
    for animal, sound in SOUNDS.items():
        assert lm("sample", trained, "--prompt", f"The {animal}", "--temperature", 0, "--count", 1).endswith(
            f"{sound} .\n"
        )
    first, again, other = (lm("sample", trained, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("mode", ["gru", "lstm", "rnn_tanh", "rnn_relu"])
def test_the_implementations_agree(mode, data, tmp_path):
    for impl in ("fused", "torch", "unfused"):
        options = ["--mode", mode, "--impl", impl, "--epochs", 1, "--dropout", 0, "--optimiser", "sgd"]
        lm("train", "--data", data, "--output", tmp_path / impl, *SMALL, *options)
        torch.testing.assert_close(weights(tmp_path / impl), weights(tmp_path / "fused"))
        np.testing.assert_allclose(perplexities(tmp_path / impl), perplexities(tmp_path / "fused"), rtol=1e-5)


def test_padding_counts_for_nothing(data):
    settings = Settings(data=str(data), embedding=4, hidden=4, buckets=(8, 9, 12))
    loaded, cpu = corpus.load(settings), torch.device("cpu")
    model, sentences = LanguageModel(settings, len(loaded.vocabulary)).eval(), loaded.train[:9]
    assert len(set(map(len, sentences))) > 1
    torch.testing.assert_close(model(*tensors(sentences, cpu)), sum(model(*tensors([one], cpu)) for one in sentences))
    assert model(*tensors([], cpu)) == 0

    groups = batches(loaded.train, settings.buckets, 7, np.random.default_rng(0))
    assert sorted(id(sentence) for group in groups for sentence in group) == sorted(map(id, loaded.train))
    assert {frozenset(map(len, group)) for group in groups} <= set(map(frozenset, [{8}, {9}, {10}, {11}, {10, 11}]))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode() + b"\x1a",
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n \n\n").replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.replace("\n", " ").encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
)
def test_text_as_people_save_it(saved, data, tmp_path):
    (tmp_path / "saved.txt").write_bytes(saved(story()))
    assert corpus.load(Settings(data=str(tmp_path / "saved.txt"))).digest() == corpus.load(Settings(str(data))).digest()


@pytest.mark.parametrize(
    "contents", ["a " * 150_000 + "é", "# coding: cp1251\né", "+AOk- " * 9, "a\x1a", "BM é"], ids=len
)
def test_utf8_is_never_taken_for_something_else(contents, tmp_path):
    (path := tmp_path / "text").write_bytes(contents.encode())
    assert text.read(path, None) == contents


def test_a_named_encoding_wins(tmp_path):
    (path := tmp_path / "text").write_bytes("é".encode("utf-8-sig"))
    assert text.read(path, "latin-1") == "ï»¿Ã©"


def test_words_and_sentences():
    source = "Don\N{RIGHT SINGLE QUOTATION MARK}t pay 3.50... <unk>\nहिन्दी, 'ok'?"
    first, second = ["don't", "pay", "3.50", "..."], ["हिन्दी", ",", "'", "ok", "'", "?"]
    assert list(text.sentences(source, "punctuation")) == [first, ["<unk>", *second]]
    assert list(text.sentences(source, "lines")) == [[*first, "<unk>"], second]


def test_a_folder_an_encoding_and_sentences_longer_than_any_bucket(tmp_path):
    for name, contents in {"a.Train.txt": "é b " * 500, "a.valid.txt": "é c", "pretest.txt": "b", ".test": "b"}.items():
        (tmp_path / name).write_text(contents, encoding="cp1252")
    loaded = corpus.load(Settings(str(tmp_path), encoding="cp1252", buckets=(101,)))
    assert loaded.vocabulary == ["<eos>", "<unk>", "é", "b"]
    assert ([len(s) for s in loaded.train], loaded.valid[0].tolist(), loaded.test) == ([101] * 10, [2, 1, 0], [])


def test_the_default_text_is_pythons_own():
    loaded = corpus.load(Settings())
    assert "statement" in loaded.vocabulary
    assert sum(map(len, loaded.train)) > 50_000


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (story().encode("cp1252"), [], "not UTF-8 text: it has the byte 0xe9 in line 1"),
        (np.random.default_rng(0).bytes(4000), [], "not UTF-8 text"),
        (b"PK\0\0\0\0" * 99, [], "not plain text"),
        (b"", [], "too little text: 0 words"),
        (b"Too short.", [], "too little text: 3 words"),
        (b"a a. b. " + b"x " * 200, ["--buckets", 500], "left for training has too little text: 3 words"),
        (story().encode(), ["--encoding", "undefined"], "--encoding must name"),
        (None, [], "No such file"),
        (story().encode(), ["--encoding", "klingon"], "--encoding must name"),
        (story().encode(), ["--min-count", 999], "lower --min-count"),
        (story().encode(), ["--hidden", 0], "--hidden must be from 1"),
        (story().encode(), ["--dropout", "nan"], "--dropout must be from 0"),
        (story().encode(), ["--buckets", "5,x"], "--buckets must be lengths"),
        (story().encode(), ["--device", "abacus"], "--device abacus cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named_and_nothing_is_written(contents, options, message, tmp_path):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    assert message in lm("train", "--data", tmp_path / "text", "--output", tmp_path / "run", *options, fails=True)
    assert not (tmp_path / "run").exists()


def test_a_huge_file_and_an_incomplete_folder_are_refused(tmp_path):
    with open(tmp_path / "train.txt", "wb") as file:
        file.truncate(text.LARGEST_FILE + 1)
    for path, message in {tmp_path / "train.txt": "larger than 256 MiB", tmp_path: "has no valid file"}.items():
        assert message in lm("train", "--data", path, "--output", tmp_path / "run", fails=True)
    (tmp_path / "train.txt").rename(tmp_path / "train_dev.txt")
    assert "for only one of" in lm("train", "--data", tmp_path, "--output", tmp_path / "run", fails=True)


def test_a_run_is_not_lost_by_mistake(trained, data, tmp_path):
    before, other = (trained / "checkpoint.safetensors").read_bytes(), tmp_path / "other.txt"
    other.write_text(story(201), encoding="utf-8")
    for options, message in [
        ([], "already holds a run"),
        (["--resume", "--hidden", 17], "--hidden was 16"),
        (["--resume", "--data", other], "the text is not the one"),
        (["--overwrite", "--data", tmp_path / "missing"], "No such file"),
    ]:
        assert message in lm("train", "--output", trained, *options, fails=True)
    assert (trained / "checkpoint.safetensors").read_bytes() == before
    lm("train", "--output", trained, "--resume", "--buckets", "12,9,6", "--data", data)
    (tmp_path / "metrics.csv").write_text("someone else's")
    assert "already has a metrics.csv" in lm("train", "--output", tmp_path, fails=True)


def test_after_overwrite_the_old_run_is_never_resumed(trained, data, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    options = ["train", "--output", tmp_path / "run", "--data", data, "--mode", "rnn_relu", "--optimiser", "sgd"]
    for how in ("--overwrite", "--resume"):
        assert "diverged" in lm(*options, "--learning-rate", 1e6, how, fails=True)
    lm(*options, "--epochs", 1)  # a run that saved no step is no loss
    lm(*options, "--resume", "--learning-rate", 1)


@linux_only
def test_resuming_after_a_kill_gives_the_same_bits(data, tmp_path):
    options = ["--data", str(data), *SMALL, "--epochs", "5"]
    lm("train", *options, "--output", tmp_path / "unbroken")
    folder = tmp_path / "killed"
    command = [sys.executable, "-m", "fusedrnn", "lm", "train", *options[:-1], "1000", "--output", folder]
    with subprocess.Popen([*command, "--save-every", "0"], stdout=subprocess.DEVNULL) as process:
        while not ((folder / "checkpoint.safetensors").exists() and checkpoint.read_run(folder).history):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert len(checkpoint.read_run(folder).history) < 5
    for name in (checkpoint.CHECKPOINT, checkpoint.METRICS):  # as a kill in mid-write leaves
        (folder / f"{name}.{'0' * 16}.tmp").touch()
    assert "Resuming after" in lm("train", "--output", folder, "--resume", "--epochs", 5)
    torch.testing.assert_close(weights(folder), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert np.array_equal(perplexities(folder), perplexities(tmp_path / "unbroken"))
    assert sorted(os.listdir(folder)) == ["checkpoint.safetensors", "metrics.csv"]


@pytest.mark.parametrize(
    ("metadata", "settings", "message"),
    [
        ({"version": "2"}, {}, "needs a newer fusedrnn"),
        ({"format": "pt"}, {}, "something else wrote it"),
        ({"run": "[" * 100_000}, {}, "cannot be read"),
        ({}, {"hidden": 65_536, "layers": 256}, "cannot be read"),
        ({}, {"mode": ["gru"]}, "--mode must be one of"),
    ],
)
def test_damaged_checkpoints(metadata, settings, message, trained, tmp_path):
    with safetensors.safe_open(trained / "checkpoint.safetensors", "pt") as file:
        original = file.metadata()
    run = json.loads(original["run"])
    run["settings"] |= settings
    safetensors.torch.save_file(weights(trained), tmp_path / "bad", original | {"run": json.dumps(run)} | metadata)
    assert message in lm("sample", tmp_path / "bad", fails=True)


def test_a_cut_off_or_missing_checkpoint(trained, tmp_path):
    (tmp_path / "cut").write_bytes((trained / "checkpoint.safetensors").read_bytes()[:-9])
    assert "cannot be read" in lm("sample", tmp_path / "cut", fails=True)
    assert "there is no checkpoint" in lm("plot", tmp_path, fails=True)


def test_the_plot_overlays_runs_and_keeps_their_names_as_text(trained, data, tmp_path):
    lm("train", "--data", data, "--output", tmp_path / "second", *SMALL, "--epochs", 1, "--mode", "lstm")
    lm("plot", trained, tmp_path / "second", "--output", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "_$x^{$ (gru, fused)" in picture
    assert "second (lstm, fused)" in picture


@linux_only
def test_two_processes_train_as_one_does(data, tmp_path):
    options = ["lm", "train", "--data", str(data), *SMALL, "--epochs", "2", "--dropout", "0", "--optimiser", "sgd"]
    lm(*options[1:], "--output", tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "-m", "fusedrnn", *options, "--output", tmp_path / "two"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Epoch 2") == 1
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"))
    np.testing.assert_allclose(perplexities(tmp_path / "two"), perplexities(tmp_path / "one"), rtol=1e-5)
