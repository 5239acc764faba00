"""The drop-in modules among PyTorch's tools, and `accelerate`."""

import copy
import io
import pickle

import pytest
import torch
from support import flat, linux_only
from test_torch_modes import DispatchLog
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch_support import LAYERS, NAMES, assert_same, engine_calls, results_and_gradients, twins

import fusedrnn.torch
from fusedrnn.torch import accelerate, restore

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


def run(module, x):
    return module(x)


class Initialised(nn.GRU):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight_hh_l0)


class Doubling(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0], None


class Model(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.parts = nn.ModuleDict({"rnn": kind(4, 6), "cell": nn.GRUCell(6, 2)})

    def forward(self, x):
        return self.parts["cell"](self.parts["rnn"](x)[0][-1])


@pytest.mark.parametrize("kind", [nn.LSTM, Initialised])
def test_accelerate_keeps_parameters_hooks_mode_and_optimiser(kind):
    model, seen = Model(kind).eval(), []
    plain, parameters, rnn = copy.deepcopy(model), list(model.parameters()), model.parts["rnn"]
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, plain)]
    rnn.register_forward_hook(lambda *_: seen.append("hook"))

    assert accelerate(model) is model
    assert isinstance(rnn, kind)
    assert not rnn.training
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    with engine_calls() as calls:
        for each, optimiser in zip((model, plain), optimisers, strict=True):
            each(X).sum().backward()
            optimiser.step()
    assert (seen, calls) == (["hook"], ["forward"] * 2 + ["backward"] * 2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

    assert restore(model) is model
    assert type(rnn) is kind
    assert vars(rnn).keys() == vars(plain.parts["rnn"]).keys()


def test_a_forward_of_its_own_is_left_alone_and_reported():
    model = Model(Doubling)
    model.parts["cell"].forward = model.parts["cell"].forward
    with pytest.warns(UserWarning, match=r"parts.rnn \(Doubling\), parts.cell \(GRUCell\).*torch.enable\(\)"):
        accelerate(model)
    assert [type(module) for module in model.parts.values()] == [Doubling, nn.GRUCell]
    with pytest.warns(UserWarning, match="not restored.*the model itself"):
        restore(type("Derived", (fusedrnn.torch.GRU,), {})(2, 2))
    with pytest.raises(TypeError, match="model must be"):
        accelerate([model])
    with pytest.warns(UserWarning, match=r"nothing was accelerated.*torch.enable\(\)"):
        accelerate(nn.Linear(2, 2))


@pytest.mark.parametrize("kind", [nn.LSTM, Initialised])
def test_pickling_and_deepcopy(kind):
    model = accelerate(Model(kind))
    pickled, expected = pickle.dumps(model), model(X)
    assert b"fusedrnn.torch." not in pickled
    for replica in (pickle.loads(pickled), copy.deepcopy(model)):
        with engine_calls() as calls:
            assert torch.equal(replica(X), expected)
        assert calls == ["forward"] * 2
        assert type(restore(replica).parts["rnn"]) is kind


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("first", ["accelerate", "change"])
@pytest.mark.parametrize(
    "change", [nn.utils.weight_norm, parametrizations.weight_norm, lambda m, name: prune.l1_unstructured(m, name, 0.5)]
)
def test_parametrisations_and_pruning(change, first):
    module = accelerate(nn.GRU(4, 6)) if first == "accelerate" else nn.GRU(4, 6)
    accelerate(change(module, "weight_hh_l0"))
    optimiser = torch.optim.SGD(module.parameters(), lr=1)
    with engine_calls() as calls:
        module(X)[0].sum().backward()
        optimiser.step()
        y = module(X)[0]
    assert calls == ["forward", "backward", "forward"]
    assert all(parameter.grad.any() for parameter in module.parameters())
    fresh = nn.GRU(4, 6)
    fresh.load_state_dict({name: getattr(module, name) for name in fresh.state_dict()})
    torch.testing.assert_close(y, fresh(X)[0])
    if parametrize.is_parametrized(module):
        assert type(parametrize.remove_parametrizations(module, "weight_hh_l0")) is fusedrnn.torch.GRU


def _copying_what_is_saved(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return function(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function, x: checkpoint(function, x, use_reentrant=False),
        lambda function, x: checkpoint(function, x, use_reentrant=True),
        _copying_what_is_saved,
    ],
)
def test_checkpointing_repeats_the_same_dropout(wrap):
    def gradients(wrap):
        module, x = twins("LSTM", 4, 6, num_layers=2, dropout=0.5)[0], X.clone().requires_grad_()
        wrap(lambda x: module(x)[0], x).square().sum().backward()
        return [x.grad, *(parameter.grad for parameter in module.parameters())]

    torch.testing.assert_close(gradients(wrap), gradients(lambda function, x: function(x)), rtol=0, atol=0)


@linux_only
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_dataloader_workers():
    module, x = fusedrnn.torch.GRU(64, 128).requires_grad_(False), torch.randn(40, 32, 64)
    expected = module(x)[0]
    loader = torch.utils.data.DataLoader(
        [x, x], num_workers=1, collate_fn=lambda batch: module(batch[0])[0], multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(y, expected) for y in loader] == [True, True]


def test_symbolic_tracing_keeps_them_as_leaves():
    model = accelerate(Model())
    traced = torch.fx.symbolic_trace(model)
    with engine_calls() as calls:
        assert torch.equal(traced(X), model(X))
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning")
def test_scripting_and_quantising_after_restore():
    model = accelerate(Model())
    expected, saved = model(X), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, X + 1), saved)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(X), expected)
    with pytest.raises(TypeError, match="restore"):
        torch.jit.script(model)
    torch.testing.assert_close(torch.jit.script(restore(model))(X), expected)
    assert "quantized" in type(torch.ao.quantization.quantize_dynamic(model).parts["rnn"]).__module__


# What the kernels do not cover

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_other_types_and_devices(name, device):
    dtype = torch.float16 if device == "cuda" else torch.complex64
    ours, theirs = twins(name, 4, 6, dtype=dtype, device=device)
    assert_same(ours, theirs, run, (X[0] if "Cell" in name else X).to(device, dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_lengths_on_pytorchs_operators(name, device):
    module, x = twins(name, 4, 6, bidirectional=True, batch_first=True)[0], X.transpose(0, 1).clone()
    x[1], x[2, 2:] = torch.nan, torch.nan

    def call(module, x, h):
        return module(x, (h, h) if name == "LSTM" else h, lengths=[4, 0, 2])

    inputs = [x, torch.randn(2, 3, 6)]
    expected = results_and_gradients(module, call, inputs)
    with DispatchLog():  # or the CPU's call would be fused
        got = results_and_gradients(module.to(device).half(), call, [tensor.to(device).half() for tensor in inputs])
    torch.testing.assert_close([tensor.float().cpu() for tensor in got], expected, rtol=0, atol=0.02)


def test_arguments_are_checked_on_every_route():
    module = fusedrnn.torch.GRU(4, 6)
    for call, message in [
        (lambda x: module(x, lengths=[9, 1, 2])[0].sum(), r"lengths\[0\] = 9"),
        (lambda x: module(x, torch.zeros(3, 1, 6))[0].sum(), "hx must have shape|Expected hidden size"),
    ]:
        for wrap in (torch.func.grad, torch.autocast("cpu", torch.bfloat16)):
            with pytest.raises((ValueError, RuntimeError), match=message):
                wrap(call)(X)
    lengths = torch.tensor([[5, 0, 2], [1, 2, 3]])
    got = torch.vmap(lambda lengths: module(X, lengths=lengths)[0])(lengths)
    torch.testing.assert_close(got, torch.stack([module(X, lengths=each)[0] for each in lengths]))


def test_meta_tensors():
    assert fusedrnn.torch.GRU(4, 6, device="meta")(X.to("meta"))[0].shape == (5, 3, 6)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("form", ["full", "packed"])
def test_double_backward(name, form):
    def penalty(module, x):
        inputs = x if form == "full" else pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
        y = module(inputs, module(x)[1])[0]  # the state depends on the same parameters
        loss = (y if form == "full" else y.data).square().sum()
        return torch.autograd.grad(loss, [x, *module.parameters()], create_graph=True)

    options = {"proj_size": 3} if name == "LSTM" else {}
    assert_same(*twins(name, 4, 6, 2, bidirectional=True, dtype=torch.float64, **options), penalty, X.double())


def test_double_backward_has_the_same_dropout_and_lengths():
    module, x = twins("GRU", 4, 6, 3, dropout=0.5, bidirectional=True)[0], X.clone().requires_grad_()
    loss = sum(result.square().sum() for result in module(x, lengths=[4, 0, 2]))
    fused, unrolled = (
        torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=True, create_graph=again)
        for again in (False, True)
    )
    torch.testing.assert_close(fused, unrolled)


@pytest.mark.parametrize("name", NAMES)
def test_vmap_and_per_sample_gradients(name):
    (ours, theirs), xs = twins(name, 4, 6), X if "Cell" in name else torch.stack([X, X.flip(0)])

    def loss(parameters, x):
        return flat(torch.func.functional_call(ours, parameters, x))[0].square().sum()

    got = torch.vmap(torch.func.grad(loss), (None, 0))(dict(ours.named_parameters()), xs)
    each = [torch.autograd.grad(flat(theirs(x))[0].square().sum(), list(theirs.parameters())) for x in xs]
    torch.testing.assert_close(list(got.values()), [torch.stack(same) for same in zip(*each, strict=True)])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_forward_mode_and_vectorised_jacobians():
    ours, theirs = twins("LSTM", 4, 6)
    expected = torch.autograd.functional.jacobian(lambda x: theirs(x)[0], X)
    torch.testing.assert_close(torch.autograd.functional.jacobian(lambda x: ours(x)[0], X, vectorize=True), expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(X, X))[0]).tangent
    torch.testing.assert_close(tangent, torch.tensordot(expected, X, 3))
