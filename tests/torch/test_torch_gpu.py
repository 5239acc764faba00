"""The drop-in modules on a GPU, where PyTorch's own operators do the work."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch_support import LAYERS, NAMES, assert_same, engine_calls, results_and_gradients, twins

from fusedrnn.torch import accelerate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


def run(module, x):
    return module(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_leave_gpu_tensors_alone(name, dtype):
    ours, theirs = twins(name, 4, 6, dtype=dtype, device="cuda")
    with engine_calls() as calls:
        assert_same(ours, theirs, run, (X[0] if "Cell" in name else X).to("cuda", dtype))
    assert calls == []


@pytest.mark.parametrize("name", LAYERS)
def test_packed_sequences(name):
    def call(module, x):
        y, state = module(pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False))
        return y.data, state

    assert_same(*twins(name, 4, 6, num_layers=2, bidirectional=True, device="cuda"), call, X.cuda())


@pytest.mark.parametrize("name", LAYERS)
def test_a_module_moves_there_and_back(name):
    module = twins(name, 4, 6, num_layers=2, dtype=torch.float64)[0]
    expected = results_and_gradients(module, run, [X.double()])
    there = results_and_gradients(module.cuda(), run, [X.double().cuda()])
    torch.testing.assert_close([tensor.cpu() for tensor in there], expected)
    with engine_calls() as calls:
        torch.testing.assert_close(results_and_gradients(module.cpu(), run, [X.double()]), expected)
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize("name", LAYERS)
def test_accelerate_and_autocast(name):
    theirs = twins(name, 4, 6, device="cuda")[1]
    ours = accelerate(copy.deepcopy(theirs))
    ours.flatten_parameters()
    with torch.autocast("cuda"):
        torch.testing.assert_close(ours(X.cuda()), theirs(X.cuda()))


@pytest.mark.parametrize("name", LAYERS)
def test_lengths_may_be_on_the_gpu(name):
    module, lengths = twins(name, 4, 6, dtype=torch.float64)[0], torch.tensor([5, 0, 2])
    expected = module(X.double(), lengths=lengths)[0]
    torch.testing.assert_close(module.cuda()(X.double().cuda(), lengths=lengths.cuda())[0].cpu(), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_mixed_devices_are_refused(name):
    module = twins(name, 4, 6)[0]
    with pytest.raises((RuntimeError, ValueError)):
        module(X.cuda())
    with pytest.raises((RuntimeError, ValueError)):
        module.cuda()(X)
