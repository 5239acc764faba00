"""`enable`: torch.nn's own modules, with and without it."""

import copy
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import flat, run_python
from test_torch_modes import DispatchLog, FunctionLog, Subclass, flops, loss
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_support import LAYERS, NAMES, enabled, engine_calls, results_and_gradients, twins

import fusedrnn.torch
from fusedrnn.torch import aten, disable, enable, routes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


def plain(name, **options):
    return twins(name, 4, 6, **options)[1], X[0] if "Cell" in name else X


def without_and_with(function):
    """Returns both results, and the native back end's calls."""
    expected = function()
    with enabled(), engine_calls() as calls:
        return expected, function(), calls


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru, self.cell = nn.LSTM(4, 6, batch_first=True), nn.GRU(6, 6), nn.LSTMCell(6, 2)

    def forward(self, x):
        return self.cell(self.gru(self.lstm(x)[0])[0][-1])[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in LAYERS for options in ({"bias": False}, DEEP)),
        ("LSTM", {"proj_size": 3, **DEEP}),
        ("RNN", {"nonlinearity": "relu", "dtype": torch.float64}),
    ],
)
def test_layers_agree_and_are_laid_out_alike(name, options):
    module, x = plain(name, **options)[0], X.to(options.get("dtype", X.dtype))

    def call(module, x):
        y, state = module(x, module(x)[1])
        packed, last = module(pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False))
        return flat(y, state, packed.data, last, module(x[0]))

    expected, found, calls = without_and_with(lambda: results_and_gradients(module, call, [x]))
    assert_close(found, expected)
    assert calls == ["forward"] * 4 + ["backward"] * 4
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            expected, found, calls = without_and_with(lambda: call(module, x))
        assert_close(found, expected, check_stride=True)
        assert len(calls) >= 3


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"nonlinearity": "relu"}])
@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "RNNCell"])
def test_cells_agree(name, options):
    if "nonlinearity" in options and name != "RNNCell":
        options = {"dtype": torch.float64}
    cell, x = plain(name, **options)[0], X.to(options.get("dtype", X.dtype))

    def call(cell, x):
        return cell(x[2], cell(x[1], cell(x[0]))), cell(x[0, 0])

    expected, found, calls = without_and_with(lambda: results_and_gradients(cell, call, [x]))
    assert_close(found, expected)
    assert calls == ["forward"] * 4 + ["backward"] * 4
    with torch.inference_mode():
        expected, found, calls = without_and_with(lambda: call(cell, x))
    assert_close(found, expected, check_stride=True)
    assert "infer" in calls


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "RNNCell"])
def test_a_repeated_step_notices_every_difference(name, bias):
    def after_ordinary_calls(function):
        with enabled(), torch.no_grad():
            first, *others = [cell(x, hx) for _ in range(3)]
            with mock.patch.object(routes, "choose", side_effect=AssertionError):
                assert_close([*others, cell(x, hx)], [first] * 3, rtol=0, atol=0)
            return function()

    def edited():
        cell.weight_hh.data.neg_()
        results = cell(x, hx)
        cell.weight_hh.data.neg_()
        return results

    def with_tangents():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(flat(cell(forward_ad.make_dual(x, x), hx))[0]).tangent

    def freed():
        (empty := x.clone()).untyped_storage().resize_(0)
        return aten._last_steps[id(cell.weight_ih)][1]((empty, hx, *cell.parameters()))

    cell, x = plain(name, bias=bias)
    hx = torch.no_grad()(cell)(x)
    for function in [
        edited,
        with_tangents,
        lambda: cell(x + 1, hx),
        lambda: cell(x[:2]),
        lambda: cell(x.mT.contiguous().mT, hx),
        lambda: cell(x._neg_view(), hx),
        lambda: flops(lambda: cell(x, hx)),
        lambda: flat(torch.enable_grad()(cell)(x, hx))[0].requires_grad,
        lambda: flat(torch.autocast("cpu")(cell)(x, hx))[0].element_size(),
        lambda: torch.rnn_relu_cell(x, hx, *cell.parameters()) if name == "RNNCell" else 0,
    ]:
        assert_close(after_ordinary_calls(function), torch.no_grad()(function)())
    assert after_ordinary_calls(freed) is None


def test_a_large_step_of_inference_is_left_to_pytorch():
    cell, x = nn.RNNCell(256, 256), torch.randn(8, 256)
    with enabled(), torch.no_grad(), fusedrnn.torch.explain() as report:
        found = cell(x)
    assert torch.equal(found, cell(x))
    assert [(row.ran_by, "faster" in row.reason) for row in report.rows] == [("PyTorch", True)]


@pytest.mark.parametrize("steps", [1, 5])
def test_results_can_be_viewed_and_changed_in_place(steps):
    module, weight = plain("GRU", num_layers=2, batch_first=True)[0], torch.ones(6, requires_grad=True)

    def call(module, x):
        y, h = module(x[:, :steps])
        with torch.no_grad():
            constant, last = module(x[:, :steps])
        last.detach_()
        return y.mul_(2).transpose(0, 1).view(-1), h.mul_(2).view(-1), constant.mul_(weight)

    assert_close(*without_and_with(lambda: results_and_gradients(module, call, [X.transpose(0, 1)]))[:2])


def test_it_is_idempotent_silent_and_leaves_nothing(capfd):
    def registered():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in ("lstm.input", "gru.data", "rnn_relu_cell")]

    (module, x), before = plain("GRU"), registered()
    for switches, count in [((disable,), 0), ((enable, enable), 1), ((enable, disable), 0), ((enable,), 1)]:
        for switch in switches:
            switch()
        with engine_calls() as calls:
            y = module(x)[0]
        assert len(calls) == count
    disable()
    y.sum().backward()
    assert registered() == before
    assert capfd.readouterr() == ("", "")


def test_the_back_end_comes_from_the_environment(monkeypatch):
    module, x = plain("GRU")
    monkeypatch.setenv("FUSEDRNN_BACKEND", "reference")
    expected, found, calls = without_and_with(lambda: module(x))
    assert_close(found, expected)
    assert calls == []
    monkeypatch.setenv("FUSEDRNN_BACKEND", "other")
    with pytest.raises(ValueError, match="FUSEDRNN_BACKEND"):
        enable()


@pytest.mark.parametrize("name", ["GRU", "LSTMCell"])
def test_other_threads_are_caught_and_survive_switching(name):
    (module, x), stop = plain(name), threading.Event()
    expected = module(x)

    def work(mode):
        while not stop.is_set():
            with mode():
                assert_close(module(x), expected)

    with ThreadPoolExecutor(2) as pool:
        with enabled(), engine_calls() as calls:
            pool.submit(module, x).result()
        assert calls == ["forward"]
        workers = [pool.submit(work, mode) for mode in (torch.no_grad, torch.inference_mode)]
        for _ in range(50):
            with enabled():
                stop.wait(0.001)
        stop.set()
        for worker in workers:
            worker.result()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("convert", "count"),
    [
        (torch.jit.script, 3),
        (partial(torch.jit.trace, example_inputs=X), 2),  # it records a cell as elementary operators
        (lambda model: torch.export.export(model, (X,)).module(), 3),
    ],
)
def test_torchscript_and_exported_programs_are_caught(convert, count):
    model = convert(Tagger())
    expected, found, calls = without_and_with(lambda: results_and_gradients(model, lambda model, x: model(x), [X]))
    assert_close(found, expected)
    assert calls == ["forward"] * count + ["backward"] * count
    with torch.inference_mode():
        assert without_and_with(lambda: model(X))[2] == ["infer"] * count


def test_a_module_from_inference_mode_runs_outside_it():
    with torch.inference_mode():
        module, x, h = plain("GRU")[0].requires_grad_(False), X.clone(), torch.ones(1, 3, 6)
    expected, found, calls = without_and_with(lambda: module(x, h))
    assert_close(found, expected)
    assert (calls, found[0].requires_grad) == (["infer"], expected[0].requires_grad)


def test_dropout_follows_the_seed_and_the_mode():
    ours, theirs = twins("LSTM", 4, 6, 2, dropout=0.5)
    with enabled():
        for training in (True, False):
            results = [(torch.manual_seed(1), module.train(training)(X))[1] for module in (ours, theirs)]
            assert_close(*results)


def test_bad_calls_get_pytorchs_errors():
    def outcome(function):
        try:
            return flat(function())
        except Exception as error:
            return type(error), str(error)

    gru, lstm, h = list(plain("GRU")[0].parameters()), list(plain("LSTM")[0].parameters()), torch.zeros(1, 3, 6)
    flags, data = (True, 1, 0.0, False, False), X.flatten(0, 1)[:6]
    deep, sizes = list(plain("GRU", num_layers=2)[0].parameters()), torch.tensor
    for function in [
        lambda: torch.gru(X[:0], h, gru, *flags, False),
        lambda: torch.gru(X[:, :0], h[:, :0], gru, *flags, False),
        lambda: torch.gru(X[0], h[0], gru, *flags, False),
        lambda: torch.gru(X[..., :3], h, gru, *flags, False),
        lambda: torch.gru(X.double(), h, gru, *flags, False),
        lambda: torch.gru(X.long(), h, gru, *flags, False),
        lambda: torch.gru(X, h[:, :2], gru, *flags, False),
        lambda: torch.gru(X, h[:, :1], gru, *flags, False),
        lambda: torch.gru(X, h, gru[:3], *flags, False),
        lambda: torch.gru(X, h, gru[::-1], *flags, False),
        lambda: torch.gru(X, h, gru, True, 10**9, 0.0, False, False, False),
        lambda: torch.gru(X, h.repeat(2, 1, 1), deep, True, 2, 1.5, True, False, False),
        lambda: torch.gru(data, sizes([1, 2, 3]), h, gru, *flags),
        lambda: torch.gru(data, sizes([3, 2, 2]), h, gru, *flags),
        lambda: torch.gru(data, sizes([3, 2]), h, gru, *flags),
        lambda: torch.gru(data, sizes([3.0, 2.0, 1.0]), h, gru, *flags),
        lambda: torch.lstm_cell(X[0], [], *lstm),
        lambda: torch.lstm_cell(X[0], [h[0]], *lstm),
        lambda: torch.lstm_cell(X[0], [h[0], h[0, :, :5]], *lstm),
        lambda: torch.gru_cell(X, h, *gru),
        lambda: torch.gru_cell(X[0], h[0], *gru[:3]),
        lambda: torch.gru_cell(X[0], h[0], *gru[:2], None, gru[3]),
        lambda: torch.gru_cell(X[0], h[0], *gru[:3], gru[3][:1]),
        lambda: torch.gru_cell(X[0], h[0], gru[0].detach().to_sparse(), *gru[1:]),
        lambda: torch.gru_cell(X[0]._neg_view(), h[0].to("meta"), *gru),
    ]:
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                expected, found, calls = without_and_with(partial(outcome, function))
            assert calls == []
            if isinstance(expected, tuple):
                assert found == expected
            else:
                assert_close(found, expected, rtol=0, atol=0)


def _compiled_graphs(model):
    def record(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    graphs, x = [], X.clone().requires_grad_(torch.is_grad_enabled())  # or PyTorch's compiled LSTM cannot train
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=record))(x)
    return graphs


def _in_inference_mode(graph_of, model):
    with torch.inference_mode():
        return graph_of(model)


def _onnx(model):
    torch.onnx.export(model, (X,), file := io.BytesIO(), dynamo=False)
    return file.getvalue()


def _traced(model):
    with warnings.catch_warnings(record=True, action="always") as caught:
        traced = torch.jit.trace(model, X)
    return (
        traced.lstm.code,
        [node.kind() for node in traced.cell.graph.nodes()],
        [str(warning.message) for warning in caught],
    )


def _decomposed(model):
    program = torch.export.export(model, (X,))
    return program.graph_module.code, program.run_decompositions({}).graph_module.code


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "graph_of",
    [
        _compiled_graphs,
        partial(_in_inference_mode, _compiled_graphs),
        _decomposed,
        _onnx,
        _traced,
        lambda model: make_fx(model)(X).code,
    ],
)
def test_graphs_are_unchanged(graph_of):
    for name in ("lstm", "gru"):  # as in a process that has not compiled yet
        getattr(torch.ops.aten, name).input._dispatch_cache.clear()
    with enabled():
        during = graph_of(Tagger())
    after = graph_of(Tagger())
    for name in ("lstm", "gru"):
        getattr(torch.ops.aten, name).input._dispatch_cache.clear()
    assert during == after == graph_of(Tagger())


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_layers_outside_a_compiled_graph_are_fused():
    torch.compiler.reset()
    model = Tagger()
    with torch._dynamo.config.patch(allow_rnn=False), enabled(), engine_calls() as calls:
        found = torch.compile(model, backend="eager")(X)
    assert_close(found, model(X))
    assert calls == ["forward"] * 3


@pytest.mark.parametrize("name", NAMES)
def test_observers_see_what_they_saw(name):
    def seen(module):
        logs = []
        for kind in (DispatchLog, FunctionLog):
            for mode in (nullcontext, torch.inference_mode):
                with mode(), kind() as log:
                    module(x)
                logs.append(log.seen)
        Subclass.seen = []
        kinds = list(map(type, flat(module(x.as_subclass(Subclass)))))
        return logs, Subclass.seen, kinds, flops(lambda: loss(module, x).backward())

    (ours, theirs), x = twins(name, 4, 6), plain(name)[1]
    expected = seen(theirs)
    with enabled():
        assert seen(theirs) == seen(ours) == expected


def test_transforms_and_other_devices_go_to_pytorch():
    def call():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(gru(forward_ad.make_dual(X, X))[0]).tangent
        with torch.inference_mode():
            shape = meta(X.to("meta"))[0].shape
        return tangent, torch.func.grad(partial(loss, gru))(X), torch.func.jvp(cell, (X[0],), (X[1],)), shape

    gru, cell = plain("GRU")[0], plain("LSTMCell")[0]
    meta = copy.deepcopy(gru).to("meta")
    expected, found, calls = without_and_with(call)
    assert_close(found, expected, rtol=0, atol=0)
    assert calls == []


@pytest.mark.parametrize("backward", [nullcontext, DispatchLog])
def test_checkpointing_repeats_the_route(backward):
    def gradient():
        total = checkpoint(loss, module, x := X.clone().requires_grad_(), use_reentrant=False)
        with backward():
            total.backward()
        return x.grad

    module = plain("GRU")[0]
    assert_close(*without_and_with(gradient)[:2])


def test_pytorchs_own_module_tests():
    """Importing them changes PyTorch's settings, so they get a process."""
    pytest.importorskip("expecttest")
    run_python(f"import runpy; runpy.run_path({str(Path(__file__).with_name('torch_module_info.py'))!r})['main'](11)")


def test_fused_modules_are_unaffected():
    module = fusedrnn.torch.GRU(4, 6)
    expected, found, calls = without_and_with(lambda: module(X))
    assert_close(found, expected, rtol=0, atol=0)
    assert calls == ["forward"]
