"""Runs some of the PyTorch tests with the public fallbacks. Importing this changes the process, so it gets its own."""

import importlib
import re
import warnings
from functools import reduce
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedrnn


class Absent:
    """It hides an attribute that a class inherits from an immutable one."""

    def __get__(self, instance, owner):
        raise AttributeError


# The names are gone while the package is imported, and then put back, since PyTorch itself needs them.
importlib.import_module("torch._dynamo")
paths = re.findall(
    r'_find\(\s*"(.*?):(.*?)"', Path(fusedrnn.__file__).with_name("torch").joinpath("private.py").read_text()
)
assert len(paths) > 10
with pytest.MonkeyPatch.context() as patch:
    for module, path in paths:
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, importlib.import_module(module))
        if name in vars(owner):
            patch.delattr(owner, name)
        elif isinstance(owner, type):
            patch.setattr(owner, name, Absent(), raising=False)
    from fusedrnn.torch import accelerate, allow_compile, fast_path, private

private.PARAMETERS, private.WEIGHT_NAMES = "_no_parameters", "_no_names"
plain, tools, frozen, modes, mixed, enabled = (
    importlib.import_module(f"test_torch{name}")
    for name in ("", "_tools", "_frozen", "_modes", "_mixed_precision", "_enable")
)
warnings.simplefilter("ignore", DeprecationWarning)

plain.test_cells_in_a_loop("LSTMCell", (3, 5), bias=True)
plain.test_weights_are_never_stale("data", steps=1)
plain.test_the_input_may_be_changed_in_place_or_made_in_inference_mode()
plain.test_a_gradient_that_is_known_to_be_zero_and_a_cell_with_one_bias()
plain.test_the_tape_lives_as_long_as_the_graph_needs_it()
assert not fast_path._cache
mixed.test_autocast_gives_torch_nns_types("GRU", {}, torch.bfloat16)
enabled.test_layers_agree_and_are_laid_out_alike("LSTM", enabled.DEEP)
enabled.test_bad_calls_get_pytorchs_errors()
tools.test_arguments_are_checked_on_every_route()
tools.test_vmap_and_per_sample_gradients("GRU")
tools.test_forward_mode_and_vectorised_jacobians()
for change in (parametrizations.weight_norm, lambda module, name: prune.l1_unstructured(module, name, 0.5)):
    frozen.test_computed_weights_are_taken_as_the_next_call_would(change, "GRU", "weight_hh_l0", tools.X)
modes.test_a_mode_sees_the_same_calls("GRU", modes.FunctionLog)

ours, theirs = plain.twins("GRU", 4, 6)
torch.testing.assert_close(plain.make_fx(ours)(tools.X)(-tools.X), theirs(-tools.X))
assert "fusedrnn.rnn" in torch.export.export(accelerate(nn.GRU(4, 6)), (tools.X,)).graph_module.code
with pytest.warns(UserWarning, match="allow_compile did nothing"):
    allow_compile()
for allowed in (False, True):
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allowed):
        whole = allowed and torch.__version__ >= "2.13"  # 2.8 cannot trace the fallback for the weights' names
        plain.assert_same(torch.compile(ours, backend="eager", fullgraph=whole), theirs, tools.run, tools.X)
