"""Comparing the drop-in modules with torch.nn's."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from support import flat

import fusedrnn.torch
from fusedrnn.backends.native import NativeEngine
from fusedrnn.torch import fast_path, loops

LAYERS = ["GRU", "LSTM", "RNN"]
NAMES = [*LAYERS, *(name + "Cell" for name in LAYERS)]


def twins(name, *arguments, **options):
    """Ours and torch.nn's, from one seed."""

    def build(namespace):
        torch.manual_seed(0)
        return getattr(namespace, name)(*arguments, **options)

    return build(fusedrnn.torch), build(torch.nn)


def results_and_gradients(module, call, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results, generator = flat(call(module, *leaves)), torch.Generator().manual_seed(0)
    arriving = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    gradients = torch.autograd.grad(results, [*leaves, *module.parameters()], arriving)
    return [tensor.detach() for tensor in (*results, *gradients)]


def assert_same(ours, theirs, call, *inputs):
    torch.testing.assert_close(*(results_and_gradients(module, call, inputs) for module in (ours, theirs)))


@contextmanager
def enabled():
    fusedrnn.torch.enable()
    try:
        yield
    finally:
        fusedrnn.torch.disable()


@contextmanager
def engine_calls():
    """The native back end's methods, in the order in which they were called. A loop's steps count as its calls."""
    calls = []
    fast_path._cache.clear()

    def spy(owner, attribute, name):
        method = getattr(owner, attribute)
        return mock.patch.object(owner, attribute, lambda *arguments: (calls.append(name), method(*arguments))[1])

    with ExitStack() as stack:
        for name in ("infer", "forward", "backward"):
            stack.enter_context(spy(NativeEngine, name, name))
        stack.enter_context(spy(loops._Route, "__call__", "forward"))
        stack.enter_context(spy(loops, "_backward", "backward"))
        yield calls
