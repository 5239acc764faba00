"""Dispatch modes, function modes and tensor-likes see what they see with torch.nn."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import NAMES, engine_calls, twins

import fusedrnn
from fusedrnn.torch import CellLayer, accelerate, freeze, restore

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


def loss(module, x=X):
    return tree_leaves(module(x))[0].square().sum()


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def twins_and_input(name):
    return (*twins(name, 4, 6), X[0]) if "Cell" in name else (*twins(name, 4, 6, **DEEP), X)


@pytest.mark.parametrize("name", NAMES)
def test_flops_are_torch_nns(name):
    def counts(module):
        with torch.no_grad():
            module(x), module(x)  # so that there is a fast path
            inference = flops(lambda: module(x))
        return inference, flops(lambda: loss(module, x).backward())

    ours, theirs, x = twins_and_input(name)
    assert counts(ours) == counts(theirs)
    assert counts(ours)[0] > 0 or name == "LSTM"  # PyTorch has no formula for oneDNN's LSTM
    with engine_calls() as calls:
        loss(ours, x).backward()
    assert calls == ["forward", "backward"]
    assert vars(restore(ours)).keys() == vars(theirs).keys()


def test_flops_of_backward_alone_and_of_what_is_not_torch_nns_forward():
    ours, theirs = twins("GRU", 4, 6, **DEEP)
    assert flops(loss(ours).backward) == flops(loss(theirs).backward) > 0
    assert_close(*([parameter.grad for parameter in module.parameters()] for module in (ours, theirs)))
    expected = flops(lambda: loss(theirs).backward())
    for module in (torch.export.export(ours, (X,)).module(), CellLayer(fusedrnn.cells.gru, 4, 6, **DEEP)):
        assert flops(lambda module=module: loss(module).backward()) == expected
    with FakeTensorMode():
        assert flops(lambda: loss(accelerate(nn.GRU(4, 6, **DEEP)), torch.empty(X.shape)).backward()) == expected
    with pytest.raises(RuntimeError, match=r"dispatch mode: call fusedrnn\.torch\.restore"):
        flops(lambda: freeze(theirs)(X))


class Log:
    def __init__(self):
        super().__init__()
        self.seen = []

    def record(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class DispatchLog(Log, TorchDispatchMode):
    __torch_dispatch__ = Log.record


class FunctionLog(Log, TorchFunctionMode):
    __torch_function__ = Log.record


@pytest.mark.parametrize("kind", [DispatchLog, FunctionLog])
@pytest.mark.parametrize("name", NAMES)
def test_a_mode_sees_the_same_calls(name, kind):
    def seen(module):
        with kind() as log:
            loss(module, x).backward()
            module(x[0])
            if "Cell" not in name:
                module(pack_padded_sequence(x, [5, 2, 1]))
        return log.seen

    ours, theirs, x = twins_and_input(name)
    assert seen(ours) == seen(theirs) != []


class Subclass(torch.Tensor):
    seen = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(function)
        return super().__torch_function__(function, types, args, kwargs)


class Wrapper:
    """It is like a tensor, without being one."""

    seen = None

    def __init__(self, tensor):
        self.tensor = tensor

    def __getattr__(self, name):
        self.seen.append(name)
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(function)
        return function(*tree_map_only(cls, lambda wrapper: wrapper.tensor, args), **(kwargs or {}))


@pytest.mark.parametrize("kind", [Subclass, Wrapper])
@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_like_sees_the_same_calls(name, place, kind):
    def run(module):
        kind.seen = []
        given = [x, *tree_leaves(theirs(x) if "Cell" in name else theirs(x)[1])]
        given[place] = Wrapper(given[place]) if kind is Wrapper else given[place].as_subclass(kind)
        results = module(given[0], tuple(given[1:]) if "LSTM" in name else given[1])
        return results, list(kind.seen)

    ours, theirs, x = twins_and_input(name)
    (results, seen), (expected, expected_seen) = run(ours), run(theirs)
    assert seen == expected_seen != []
    assert_close(results, expected, rtol=0, atol=0)


@contextmanager
def default_device():
    torch.set_default_device("cpu")
    try:
        yield
    finally:
        torch.set_default_device(None)


@contextmanager
def counting_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        counter = pool.submit(FlopCounterMode(display=False).__enter__).result()
        try:
            yield
        finally:
            pool.submit(counter.__exit__, None, None, None).result()


@pytest.mark.parametrize("context", [default_device, partial(torch.device, "cpu"), counting_in_another_thread])
def test_ordinary_settings_keep_the_kernels(context):
    module, frozen = fusedrnn.torch.GRU(4, 6), freeze(nn.GRU(4, 6))
    with context(), engine_calls() as calls:
        loss(module).backward()
        frozen(X)
    assert calls == ["forward", "backward", "infer"]


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}])
def test_tracers_keep_the_operator(options):
    module = fusedrnn.torch.GRU(4, 6)
    trace = make_fx(lambda parameters, x: torch.func.functional_call(module, parameters, x), **options)
    assert "torch.ops.fusedrnn." in trace(dict(module.named_parameters()), X).code
    with pytest.raises(RuntimeError, match="cannot be traced"):
        make_fx(freeze(module), **options)(X)


def test_transforms_work_under_a_mode():
    ours, theirs = twins("GRU", 4, 6)
    with FunctionLog():
        assert_close(torch.vmap(ours)(X[None])[0][0], theirs(X)[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [(FunctionLog, nullcontext), (nullcontext, DispatchLog)])
def test_checkpointing_repeats_the_route_and_so_the_dropout(forward, backward, reentrant):
    def gradient(wrap):
        module, x = twins("GRU", 4, 6, 2, dropout=0.5)[0], X.clone().requires_grad_()
        with forward():
            total = wrap(partial(loss, module), x)
        with backward():
            total.backward()
        return x.grad

    assert_close(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda function, x: function(x)))
