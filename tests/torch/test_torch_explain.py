"""`explain`, and the warning about the Python loop."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_support import enabled, engine_calls, twins

import fusedrnn.torch
from fusedrnn import cells
from fusedrnn.torch import CellLayer, explain, freeze, timing, unrolled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


def summary(report):
    return sorted((row.layer, row.shape, row.ran_by, row.calls) for row in report.rows)


def calls_of_each_form(namespace):
    torch.manual_seed(0)
    lstm, cell = namespace.LSTM(4, 6, 2, batch_first=True, bidirectional=True), namespace.GRUCell(4, 6)
    results = [lstm(X)[0], lstm(X[:4, :2])[0], lstm(pack_padded_sequence(X, [5, 2, 1]))[0].data]
    results += [cell(X[1], cell(X[0]))]
    sum(result.sum() for result in results).backward()
    return [*results, cell.weight_hh.grad]


@pytest.mark.parametrize(
    ("namespace", "context", "ran_by"),
    [(nn, nullcontext, "PyTorch"), (nn, enabled, "fusedrnn"), (fusedrnn.torch, nullcontext, "fusedrnn")],
)
def test_each_kind_of_call_gets_a_row_and_runs_as_it_would(namespace, context, ran_by):
    with context():
        expected = calls_of_each_form(namespace)
        with explain() as report:
            assert_close(calls_of_each_form(namespace), expected, rtol=0, atol=0)
        calls_of_each_form(namespace)
    assert summary(report) == [
        ("GRUCell", "T=1 N=3 I=4 H=6", ran_by, 2),
        ("LSTM", "T=2..3 N=4..5 I=4 H=6 L=2 D=2", ran_by, 2),
        ("LSTM", "T=5 N=3 I=4 H=6 L=2 D=2 packed", ran_by, 1),
    ]
    for row in report.rows:
        assert row.training
        assert ("enable() is off" in row.reason) == (row.backward_seconds is None) == (ran_by == "PyTorch")
        assert row.shape in str(report)
        assert row.reason[1:] in str(report)
    assert sum(row.share for row in report.rows) == pytest.approx(
        sum(row.seconds + (row.backward_seconds or 0) for row in report.rows) / report.seconds
    )
    assert 0 < sum(row.share for row in report.rows) < 1


@pytest.mark.parametrize("context", [nullcontext, enabled])
def test_a_fallback_is_counted_once_with_its_reason(context):
    def reasons(call):
        with context(), explain() as report:
            call()
        return [(row.ran_by, row.calls, row.reason) for row in report.rows]

    def counted():
        with FlopCounterMode(display=False):
            ours(X)

    ours, on_meta = fusedrnn.torch.GRU(4, 6), fusedrnn.torch.GRU(4, 6, device="meta")
    for call, ran_by, word in [
        (counted, "PyTorch", "a mode"),
        (lambda: on_meta(X.to("meta")), "PyTorch", "not on the CPU"),
        (lambda: ours(X._neg_view()), "PyTorch", "plain dense"),
        (lambda: torch.vmap(ours)(X[None]), "Python loop", "torch.func"),
    ]:
        ((found, calls, reason),) = reasons(call)
        assert (found, calls) == (ran_by, 1)
        assert word in reason


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_frozen_exported_and_other_threads():
    ours, theirs = twins("GRU", 4, 6)
    scripted, exported = torch.jit.trace(theirs, X), torch.export.export(ours, (X,)).module()
    frozen, custom = freeze(nn.LSTMCell(4, 6)), CellLayer(cells.layer_norm_lstm, 4, 6)
    with explain() as report, ThreadPoolExecutor(1) as pool:
        pool.submit(torch.inference_mode()(scripted), X).result()
        exported(X)[0].sum().backward()
        frozen(X[0]), frozen(X[0]), custom(X)
    assert summary(report) == [
        ("CellLayer", "T=5 N=3 I=4 H=6", "fusedrnn", 1),
        ("GRU", "T=5 N=3 I=4 H=6", "PyTorch", 1),
        ("GRU", "T=5 N=3 I=4 H=6", "fusedrnn", 1),
        ("LSTMCell", "T=1 N=3 I=4 H=6", "fusedrnn", 2),
    ]
    assert [row.layer for row in report.rows if row.backward_seconds] == ["GRU"]


@pytest.mark.filterwarnings("ignore:The tensor attributes")  # the exporter's, about torch.nn's own
def test_blocks_nest_and_end_cleanly_and_tracing_is_no_call():
    module = nn.GRU(4, 6)
    with explain() as outer:
        with pytest.raises(RuntimeError, match="input_size"), explain() as inner:
            module(module(X)[0])
        fusedrnn.torch.enable()
        module(X)
        with explain() as empty:
            torch.export.export(module, (X,))
    assert [[row.calls for row in report.rows] for report in (outer, inner, empty)] == [[1, 1], [1], []]
    assert str(empty).startswith("No recurrent call")
    assert not timing.reports
    with engine_calls() as calls:
        module(X)
    assert calls == ["forward"]


def test_only_the_first_python_loop_warns(monkeypatch):
    def penalty():
        torch.autograd.grad(module(X)[0].sum(), module.weight_hh_l0, create_graph=True)

    monkeypatch.setattr(unrolled, "_has_warned", False)
    module = fusedrnn.torch.GRU(4, 6)
    with pytest.warns(UserWarning, match="Python loop.*explain"), explain() as report:
        penalty()
    assert ["differentiated again" in row.reason for row in report.rows if row.ran_by == "Python loop"] == [True]
    with warnings.catch_warnings(action="error"):
        penalty()
        torch.vmap(module)(X[None])
