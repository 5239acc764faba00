"""Stores a small file of every format, what it gives on fixed inputs, and the public interface, as a release has them.

Run it once for a release, from the repository's root, with that release's source in front of the installed package:

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src:tests .venv/bin/python -m released.make

It writes `tests/released/VERSION`, and refuses to replace that folder: users' files are not made again either.
The folder 0.1.0 is from commit a527dac, with PyTorch 2.13. The times in its benchmark results mean nothing.
"""

import contextlib
import itertools
import json
import math
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copytree
from unittest import mock

import numpy as np
import safetensors.numpy
import torch
from released import interface, observing, users
from torch import nn
from torch.nn.utils import prune
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fusedrnn
import fusedrnn.torch as fused
from fusedrnn import cells
from fusedrnn.bench.results import files
from fusedrnn.cli.main import app

HERE = Path(__file__).resolve().parent
REGULARISERS = {"recurrent_dropout": 0.25, "weight_dropout": 0.25, "zoneout": (0.25, 0.5)}


def live_layers():
    activations = [("hard_sigmoid", 0.25, 0.5), ("scaled_tanh", 0.9, 1.1), "softsign"]
    activations += ["sigmoid", ("elu", 0.5), ("leaky_relu", 0.2)]
    the_rest = ["softplus", ("affine", 0.5, 0.1), "relu", ("thresholded_relu", 0.1)]
    changes = {"clip": 0.9, "peepholes": True, "coupled": True, "state_clip": (-0.2, math.inf), "state_clip_nan": True}
    return {
        "gru": fusedrnn.GRU(3, 4, 2, batch_first=True, dropout=0.25, bidirectional=True, seed=0),
        "gru_reset_before": fusedrnn.GRU(3, 3, bias=False, reset_after=False, reverse=True, skip_input=True, seed=1),
        "gru_changed": fusedrnn.GRU(3, 4, bidirectional=True, activations=the_rest, seed=10),
        "lstm": fusedrnn.LSTM(3, 4, seed=2),
        "lstm_projected": fusedrnn.LSTM(3, 4, proj_size=2, dtype="float64", seed=3),
        "lstm_changed": fusedrnn.LSTM(3, 4, bidirectional=True, activations=activations, **changes, seed=4),
        "lstm_regularised": fusedrnn.LSTM(3, 4, **REGULARISERS, seed=5),
        "rnn_tanh": fusedrnn.RNN(3, 4, seed=6),
        "rnn_relu": fusedrnn.RNN(3, 4, nonlinearity="relu", seed=7),
        "own_cell": fusedrnn.CellLayer(users.every_operation, 3, 4, proj_size=2, seed=8),
    }


def frozen_layers():
    live, uneven = live_layers(), fusedrnn.LSTM(3, 4, 2, seed=9)
    uneven.params["weight_ih_l1"][0, 0] = 300  # which int8 would spoil, so that matrix is kept wider
    return {
        "frozen_float32": live["gru"].freeze(),
        "frozen_float64": live["lstm_projected"].freeze(),
        "frozen_float16": live["lstm"].freeze("float16"),
        "frozen_int8": live["lstm"].freeze("int8"),
        "frozen_partly_int8": uneven.freeze("int8"),
        "frozen_changed": live["lstm_changed"].freeze(),
        "frozen_own_cell": live["own_cell"].freeze("int8"),
    }


def other_pickles(x):
    live, named, slotted = live_layers(), users.NamedGRU(3, 4, seed=0), users.SlottedLSTM(3, 4, seed=0)
    named.note, slotted.note = "in a dict", "in a slot"
    streams = {"stream_gru": named.freeze().stream(2), "stream_lstm_int8": live["lstm"].freeze("int8").stream(2)}
    for stream in streams.values():
        stream.feed(x)
    y, _, tape = live["lstm"].forward(x)
    return streams | {
        "subclass_with_dict": named,
        "subclass_with_slots": slotted,
        "backend_reference": fusedrnn.GRU(3, 4, backend="reference", seed=0),
        "backend_onednn": fusedrnn.GRU(3, 4, backend="onednn", seed=0),
        "frozen_backend_reference": fusedrnn.GRU(3, 4, backend="reference", seed=0).freeze(),
        "params": live["lstm"].params,
        "gradients": live["lstm"].backward(tape, y),
        "cell_with_options": partial(cells.lstm, gate=cells.sigmoid, candidate=cells.tanh),
    }


def own_cell(**options):
    return fused.CellLayer(users.every_operation, 3, 4, proj_size=2, **options)


def modules():
    pruned, mixed = fused.GRU(3, 4), users.MixedGRU(3, 4)
    prune.l1_unstructured(pruned, "weight_hh_l0", 0.5)
    pruned.weight_hh_l0 = pruned.weight_hh_l0.detach()  # or PyTorch could not copy it
    pruned.flatten_parameters()
    mixed.note = "mixed"
    frozen = {
        "gru": (fused.GRU(3, 4, 2, batch_first=True, bidirectional=True), "float32"),
        "lstm": (nn.LSTM(3, 4), "int8"),
        "lstm_regularised": (fused.LSTM(3, 4, **REGULARISERS), "float32"),
        "cell_layer": (own_cell(), "int8"),
        "subclass": (users.OwnLSTM(3, 4), "float16"),
        "derived": (users.DerivedGRU(3, 4), "float32"),
    }
    others = {"rnn": nn.RNN(3, 4), "gru_cell": nn.GRUCell(3, 4), "rnn_cell": nn.RNNCell(3, 4, False, "relu")}
    others |= {"lstm_cell": nn.LSTMCell(3, 4), "own_gru_cell": users.OwnGRUCell(3, 4)}
    whole = users.Model(["lstm"], gru=nn.GRU(3, 4), lstm=nn.LSTM(3, 4), cell=nn.GRUCell(3, 4))
    return {
        "gru": fused.GRU(3, 4, 2, batch_first=True, dropout=0.25),
        "lstm_projected": fused.LSTM(3, 4, proj_size=2, dtype=torch.float64),
        "lstm_regularised": fused.LSTM(3, 4, **REGULARISERS),
        "rnn": fused.RNN(3, 4, nonlinearity="relu", bias=False, bidirectional=True, backend="reference").eval(),
        "gru_cell": fused.GRUCell(3, 4),
        "lstm_cell": fused.LSTMCell(3, 4),
        "rnn_cell": fused.RNNCell(3, 4, bias=False),
        "cell_layer": own_cell(),
        "pruned": pruned,
        "derived": users.DerivedGRU(3, 4),
        "subclass": fused.accelerate(users.OwnLSTM(3, 4)),
        "subclass_of_a_cell": fused.accelerate(users.OwnGRUCell(3, 4)),
        "subclass_with_mixin": fused.accelerate(mixed),
        "model": fused.accelerate(whole),
        "frozen_model": fused.freeze(users.Model(**others).eval()),
        **{f"frozen_{name}": fused.freeze(module.eval(), precision) for name, (module, precision) in frozen.items()},
    }


def programs(inputs):
    """A frozen module cannot be exported."""
    example = tuple(torch.tensor(inputs[name]) for name in ("x", "lengths", "resets"))
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")

    def exported(model):
        return torch.export.export(
            model, example, dynamic_shapes=[{0: steps, 1: batch}, {0: batch}, {0: steps, 1: batch}]
        )

    def regularised():
        return users.Model(["lstm"], lstm=fused.LSTM(3, 4, **REGULARISERS), gru=fused.GRU(3, 4, 2, dropout=0.25))

    built_in = {"gru": fused.GRU(3, 4), "lstm": fused.LSTM(3, 4, **REGULARISERS), "cell": fused.LSTMCell(3, 4)}
    built_in |= {"relu": fused.RNN(3, 4, nonlinearity="relu", bias=False), "tanh": fused.RNNCell(3, 4, False)}
    built_in["projected"] = fused.LSTM(3, 4, bias=False, proj_size=2, bidirectional=True, backend="reference")
    with torch.no_grad():
        inference = exported(users.Model(gru=fused.GRU(3, 4)).eval().requires_grad_(False)).run_decompositions()
    return {
        "built_in": exported(users.Model(**built_in).eval()),
        "own_cell": exported(users.Model(["own"], own=own_cell()).eval()),
        "training": exported(regularised()),
        "decomposed_inference": inference,
        "decomposed_training": exported(users.Model(gru=fused.GRU(3, 4, 2, dropout=0.25))).run_decompositions(),
    }


def save_program(program, path):
    for node in program.graph.nodes:  # these name the source files
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def store_objects(inputs):
    """Observes each original, and not what the release reads back, so that whatever a format loses shows."""
    torch.manual_seed(0)
    used = live_layers()
    used["gru"].forward(inputs["x"].swapaxes(0, 1))  # so that its random state is no longer its seed's

    def dump(thing, path):
        path.write_bytes(pickle.dumps(thing))

    groups = [
        ("layers/{}.safetensors", live_layers() | frozen_layers(), lambda layer, path: layer.save(path)),
        ("pickles/{}.pickle", used | frozen_layers() | other_pickles(inputs["x"]), dump),
        ("modules/{}.pt", modules(), torch.save),
        ("modules/{}.pickle", {"gru": fused.GRU(3, 4), "frozen_lstm": fused.freeze(nn.LSTM(3, 4), "int8")}, dump),
        ("programs/{}.pt2", programs(inputs), save_program),
    ]
    for pattern, things, save in groups:
        for name, thing in things.items():
            path = Path(pattern.format(name))
            path.parent.mkdir(exist_ok=True)
            save(thing, path)
            yield path.as_posix(), observing.observe(thing, inputs, 0 if path.suffix == ".safetensors" else None)
            if path.name == "frozen_lstm.pt":
                torch.save(thing.state_dict(), "frozen_state_dict.pt")


def store_checkpoints():
    """Each run is stopped in the middle of an epoch."""
    Path("lm").mkdir()
    sounds = itertools.cycle(["cat mews", "dog barks", "owl sleeps and hoots", "dog barks", "cat mews"])
    Path("lm/text.txt").write_text("".join(f"The {sound}.\n" for sound in itertools.islice(sounds, 50)))
    small = "--embedding 4 --hidden 4 --batch-size 4 --buckets 5,8 --dropout 0 --epochs 8 --save-every 0"
    runs = {"gru_adam": "--layers 1 --learning-rate 0.05", "lstm_sgd": "--mode lstm --optimiser sgd --learning-rate 2"}
    for name, flags in runs.items():
        steps = itertools.count()

        def interrupt(*_, steps=steps):
            if next(steps) == 90:
                raise KeyboardInterrupt

        # A checkpoint holds its text's absolute path, which would name this folder.
        with register_optimizer_step_pre_hook(interrupt), mock.patch.object(Path, "absolute", lambda path: path):
            arguments = f"lm train --data lm/text.txt --output lm/{name} {small} {flags}"
            observing.command(*arguments.split(), status=130)
        path = f"lm/{name}/checkpoint.safetensors"
        yield path, observing.observe_checkpoint(Path(path), "lm/text.txt")


def store_results():
    """One file of three runs, and the same records in the other formats."""
    Path("results").mkdir()
    for flags in [
        "gemm --shape 8,8,8 --backend native,numpy --mode inference --precision float32,bfloat16",
        "rnn --shape 4,2,3 --backend native,torch --mode training --resume",
        "alexnet --batch-size 1 --backend torch --mode inference --resume",
    ]:
        command = f"bench {flags} --repeats 3 --threads 1 --output results/results.jsonl"
        subprocess.run([sys.executable, "-m", "fusedrnn", *command.split()], check=True, stdout=subprocess.DEVNULL)
    runs, rows = files.read(Path("results/results.jsonl"))
    # No back end fails on request, so the other statuses are written by hand.
    rows += [
        replace(rows[0], label='=1+1, "é"', status="wrong", reason="not finite", samples=(), error=math.inf),
        replace(rows[0], label="007", status="failed", reason="two\nlines", samples=(), error=None),
    ]
    rows[0] = replace(rows[0], sensors={"cpu": {"temperature_c": 50.5}})
    runs = [replace(run, machine=run.machine | {"system": platform.system()}) for run in runs]
    Path("results/results.jsonl").unlink()
    for suffix, run in itertools.product(["jsonl", "csv", "tsv"], runs):
        writer = files.Writer(Path(f"results/results.{suffix}"), resume=True)
        writer.start(run)
        writer.add([row for row in rows if row.benchmark == run.command.split()[2]])


def store_references():
    """A pickle names a function or a class by the module that defines it."""
    things = {name: thing for name, thing in interface.public_names().items() if callable(thing)}
    Path("references.pickle").write_bytes(pickle.dumps(things))
    _, rows = results = files.read(Path("results/results.jsonl"))
    Path("results/results.pickle").write_bytes(pickle.dumps((results._replace(rows=rows[:1]), rows[0].case)))
    with tempfile.TemporaryDirectory() as folder:
        fusedrnn.onnx.export(fusedrnn.GRU(3, 4), path := Path(folder, "gru.onnx"))
        placements = fusedrnn.onnx.InferenceSession(path, move="all").placements()
    Path("placements.pickle").write_bytes(pickle.dumps(placements))


def write_json(path, entries):
    """With one entry on each line."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    Path(path).write_text(f"{{\n{lines}\n}}\n")


def store_everything():
    write_json("python.json", interface.python_listing(interface.public_names()))
    write_json("commands.json", interface.command_listing(app))
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((3, 2, 3), "float32"), "lengths": np.array([2, 3])}
    inputs["resets"] = np.array([[False, False], [False, True], [False, False]])
    np.savez("inputs.npz", **inputs)
    facts, arrays = {}, {}
    for path, found in [*store_objects(inputs), *store_checkpoints()]:
        facts[path] = {name: value for name, value in found.items() if not isinstance(value, np.ndarray)}
        arrays |= {f"{path}: {name}": value for name, value in found.items() if name not in facts[path]}
    write_json("facts.json", facts)
    Path("outputs.safetensors").write_bytes(safetensors.numpy.save(arrays))
    store_results()
    store_references()


def main():
    if (folder := HERE / fusedrnn.__version__).exists():
        sys.exit(f"{folder} exists, and a release's files are made only once")
    if Path(fusedrnn.__file__).resolve().is_relative_to(HERE.parent.parent):
        sys.exit(f"{fusedrnn.__file__} is this checkout's: put a release's src on PYTHONPATH")
    print(f"Storing the formats of {fusedrnn.__file__}")
    os.environ["PYTHONPATH"] = str(Path(fusedrnn.__file__).resolve().parent.parent)  # for the benchmarks' processes
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        store_everything()
        for path in filter(Path.is_file, Path().rglob("*")):  # PyTorch's archives are not compressed
            if any(
                home.encode() in path.read_bytes()
                for home in (str(HERE), sys.prefix, os.environ["PYTHONPATH"], scratch)
            ):
                sys.exit(f"{path} holds a path of this machine")
        copytree(scratch, folder)


if __name__ == "__main__":
    main()
