"""Opens a stored file and uses what it holds, through the public interface alone.

`make.py` runs this on a release and stores the observations. The tests run it on today's code and compare.
An observation is a dict. Its float arrays must stay close, and its other values must stay equal.
"""

import copy
import csv
import hashlib
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from released import users
from torch import nn
from typer.testing import CliRunner

import fusedrnn
import fusedrnn.torch
from fusedrnn.cli.main import app

OPTIONS = """
    input_size hidden_size num_layers bias batch_first dropout bidirectional reverse proj_size nonlinearity reset_after
    activations clip peepholes coupled state_clip state_clip_nan skip_input recurrent_dropout weight_dropout zoneout
    dtype backend precision training note
""".split()  # noqa: SIM905
PROMPTS = ["", "the cat", "the dog", "the owl sleeps"]


def opened(path):
    match path.suffix:
        case ".safetensors":
            return fusedrnn.load(path)
        case ".pickle":
            return pickle.loads(path.read_bytes())
        case ".pt":
            return torch.load(path, weights_only=False)
        case ".pt2":
            return torch.export.load(path)
    raise ValueError(f"{path} is of no known format")


def observe(thing, inputs, seed=None):
    """`inputs` has x, lengths and resets. `seed` is for a live layer whose random state was not stored."""
    match thing:
        case fusedrnn.GRU() | fusedrnn.LSTM() | fusedrnn.RNN() | fusedrnn.CellLayer():
            return _live_layer(thing, inputs, seed)
        case fusedrnn.Frozen():
            return _layer(thing, inputs) | {"precisions": dict(thing.precisions)}
        case fusedrnn.Stream():
            state, outputs = thing.get_state(), [thing.step(frame) for frame in inputs["x"]]
            return {"state": _digest(state), "outputs": _joined(outputs, thing.get_state())}
        case fusedrnn.Gradients():
            return {"names": list(thing.params), "values": _digest(thing.x, thing.state, thing.params)}
        case torch.export.ExportedProgram():
            return _program(thing, inputs)
        case nn.Module():
            return _module(thing, inputs)
        case Mapping():  # a layer's `params`
            return {"names": list(thing), "values": _digest(thing)}
        case partial():  # a cell, with its options
            return _layer(fusedrnn.CellLayer(thing, 3, 4, seed=0), inputs)
    raise TypeError(f"cannot observe a {type(thing).__name__}")


def observe_checkpoint(path, text):
    """Samples from it, and resumes it on `text`."""
    samples = [command("lm", "sample", path, "--prompt", p, "--temperature", 0, "--count", 1) for p in PROMPTS]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder, "checkpoint.safetensors"))
        command("lm", "train", "--resume", "--output", folder, "--data", text)
        rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
        perplexities = [[float(row["train_perplexity"]), float(row["valid_perplexity"])] for row in rows]
    return {"samples": samples, "perplexities": np.array(perplexities, "float32")}


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def _layer(layer, inputs):
    """The second call starts from the first one's final state."""
    x = _sequence(layer, inputs["x"]).astype(layer.dtype)
    first = layer(x)
    second = layer(x, first[1], None if layer.backend == "onednn" else inputs["lengths"])
    return {"options": _options(layer), "outputs": _joined(first, second)}


def _live_layer(layer, inputs, seed):
    found = _layer(layer, inputs) | {"parameters": _digest(layer.state_dict())}
    if not (layer.dropout or layer.weight_dropout or isinstance(layer, fusedrnn.CellLayer)):
        return found  # its training kernels would take seconds to compile, and read nothing more of the file
    y, _, tape = layer.forward(_sequence(layer, inputs["x"]).astype(layer.dtype), seed=seed)
    gradients = layer.backward(tape, y)
    norms = [np.linalg.norm(gradients.params[name]) for name in layer.params]
    return found | {"training outputs": _joined(y), "gradients": _joined(gradients.x, norms)}


def _module(module, inputs):
    recurrent = [m for m in module.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase | fusedrnn.torch.CellLayer)]
    found = {"options": list(map(_options, recurrent)), "parameters": _digest(module.state_dict())}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # some modules cannot be torch.nn's
        restored = fusedrnn.torch.restore(copy.deepcopy(module))
    found["restored"] = [_classes(member) for member in restored.modules()]
    found["restored parameters"] = _digest(restored.state_dict())

    dtype = next(restored.parameters()).dtype
    x, lengths, resets = torch.tensor(inputs["x"], dtype=dtype), *_lengths_and_resets(inputs)

    def call(x):
        if isinstance(module, users.Model):
            return module(x, lengths, resets)
        if isinstance(module, nn.RNNCellBase):
            return module(x[1], module(x[0]))
        first = module(_sequence(module, x))
        return first, module(_sequence(module, x), first[1], lengths)

    if list(module.parameters()):
        found |= _training(call, x, module)
    with torch.no_grad():
        module.eval()
        return found | {"outputs": _joined(call(x))}


def _program(program, inputs):
    operators = sorted({str(node.target) for node in program.graph.nodes if str(node.target).startswith("fusedrnn.")})
    module, x, rest = program.module(), torch.tensor(inputs["x"]), _lengths_and_resets(inputs)
    found = {"operators": operators, "parameters": _digest(program.state_dict)}
    found |= _training(lambda x: module(x, *rest), x, module)
    with torch.no_grad():
        torch.manual_seed(1)
        return found | {"outputs": _joined(module(x, *rest))}


def _training(call, x, module):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    results = call(x)
    loss = sum(tensor.square().sum() for tensor in _leaves(results))
    of_x, *others = torch.autograd.grad(loss, [x, *(p for p in module.parameters() if p.requires_grad)])
    return {"training outputs": _joined(results), "gradients": _joined(of_x, [each.norm() for each in others])}


def _lengths_and_resets(inputs):
    return torch.tensor(inputs["lengths"]), torch.tensor(inputs["resets"])


def _sequence(layer, x):
    return x.swapaxes(0, 1) if layer.batch_first else x


def _options(thing):
    values = {name: getattr(thing, name) for name in OPTIONS if hasattr(thing, name)}
    return {"classes": _classes(thing)} | {name: str(value) for name, value in values.items()}


def _classes(thing):
    """The public classes and the user's own that it is an instance of."""
    kinds = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "CellLayer", "Frozen"]
    homes = {fusedrnn: kinds, fusedrnn.torch: kinds, nn: kinds, users: dir(users)}
    found = {f"{home.__name__}.{name}": getattr(home, name, None) for home, names in homes.items() for name in names}
    return " ".join(name for name, kind in found.items() if isinstance(kind, type) and isinstance(thing, kind))


def _leaves(value):
    value = list(value.values()) if isinstance(value, Mapping) else value
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple | list) else [value]


def _arrays(values):
    return [np.asarray(leaf.detach() if torch.is_tensor(leaf) else leaf) for leaf in _leaves(values)]


def _joined(*values):
    return np.concatenate([array.ravel() for array in _arrays(values)])


def _digest(*values):
    """Stored values must come back bit for bit, with their names, dtypes and shapes."""
    names = [list(value) for value in values if isinstance(value, Mapping)]
    described = [(array.dtype.name, array.shape, array.tobytes()) for array in _arrays(values)]
    return hashlib.sha256(repr((names, described)).encode()).hexdigest()[:16]
