"""examples/recurrent_ppo.py, without sb3-contrib. benchmarks/programs.py checks it against the real policy."""

import copy
import runpy
import sys

import pytest
import torch
from support import ROOT

EXAMPLE = str(ROOT / "examples" / "recurrent_ppo.py")


def row_by_row(features, state, starts, lstm):
    """Runs each sequence alone, one step at a time."""
    outputs, finals = [], []
    for index, rows in enumerate(torch.arange(len(features)).chunk(state[0].shape[1])):
        own = tuple(part[:, index] for part in state)
        for row in rows:
            y, own = lstm(features[row][None], tuple(part * (1 - starts[row]) for part in own))
            outputs.append(y)
        finals.append(own)
    return torch.cat(outputs), tuple(torch.stack(parts, 1) for parts in zip(*finals, strict=True))


@pytest.mark.parametrize(("sequences", "steps", "layers"), [(3, 7, 1), (4, 4, 2), (5, 1, 1)])
def test_one_call_with_resets_equals_a_loop(sequences, steps, layers):
    torch.manual_seed(0)
    plain = torch.nn.LSTM(4, 6, layers)
    policy = torch.nn.ModuleDict({"lstm": copy.deepcopy(plain)})
    runpy.run_path(EXAMPLE)["use_resets"](policy)
    features, starts = torch.randn(sequences * steps, 4, requires_grad=True), torch.zeros(sequences * steps)
    starts[::3] = 1
    state = tuple(torch.randn(2, layers, sequences, 6))

    def results(process, lstm):
        y, final = process(features, state, starts, lstm)
        return y, final, torch.autograd.grad(y.square().sum(), [features, *lstm.parameters()])

    torch.testing.assert_close(results(policy._process_sequence, policy.lstm), results(row_by_row, plain))


def test_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    with pytest.raises(SystemExit, match="pip install sb3-contrib"):
        runpy.run_path(EXAMPLE, run_name="__main__")
