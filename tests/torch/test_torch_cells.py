"""Users' cells, the regularisers, resets and histories in PyTorch, against the cells' functions in a plain loop."""

import copy
import io
import pickle
from types import SimpleNamespace

import onnxruntime
import plain_cells
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch_support import assert_same, engine_calls, results_and_gradients

import fusedrnn
from fusedrnn import cells
from fusedrnn.cells import layer_norm, linear, log, minimum, relu, sqrt, tanh, vector, where
from fusedrnn.torch import GRU, LSTM, RNN, CellLayer, accelerate, allow_compile, freeze, restore

# PyTorch's compiler, exporters and forward mode warn of their own use of its deprecated parts.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

NOISE = {"recurrent_dropout": 0.3, "weight_dropout": 0.2, "zoneout": 0.25}
DEEP = {"num_layers": 2, "bidirectional": True}
LENGTHS = [3, 0, 4]
RESETS = torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 1], [1, 1, 0]], dtype=torch.bool)


def oddity(x, h, c, d):
    """It uses "hh" twice, and its derivative is infinite where x is 0, as in the padding."""
    a, b = linear(x, "ih", gates=2, bias=False)
    u, v = linear(h, "hh", gates=2)
    c = where(a > 0, minimum(u, c), relu(v)) + sqrt(b * b) * vector("gain", initial=0.5)
    return tanh(layer_norm(c) + linear(h * tanh(d), "hh")), c, where(u >= v, log(1 + d * d), a)


KINDS = {
    "oddity": (oddity, lambda **options: CellLayer(oddity, 4, 5, **options)),
    "GRU": (cells.gru, lambda **options: GRU(4, 5, **options)),
    "LSTM": (cells.lstm_projected, lambda **options: LSTM(4, 5, proj_size=3, **options)),
    "RNN": (cells.rnn, lambda **options: RNN(4, 5, **options)),
}


def build(kind, dtype=torch.float64, **options):
    torch.manual_seed(0)
    return KINDS[kind][1](dtype=dtype, **options)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


X = random(4, 3, 4)


def states_for(module):
    stack = module._options().stack()
    return [random(stack.layers * stack.directions, 3, width) for width in stack.state_widths]


def as_hx(states):
    return tuple(states) if len(states) > 1 else states[0]


def fused_call(**extras):
    def call(module, x, *states):
        torch.manual_seed(1)
        return tree_leaves(module(x, as_hx(states), history=True, **extras))

    return call


def plain_call(kind, **extras):
    """With the masks of `fused_call`."""

    def call(module, x, *states):
        torch.manual_seed(1)
        seed = int(torch.randint(2**63 - 1, ())) if module.training else None
        layer = SimpleNamespace(_stack=module._options().stack(), dropout=module.dropout)
        parameters = dict(module.named_parameters())
        return tree_leaves(plain_cells.run(KINDS[kind][0], layer, parameters, x, states, seed=seed, **extras))

    return call


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_is_fused_and_matches_the_loop(kind, training):
    module = build(kind, dropout=0.2, **DEEP, **NOISE).train(training)
    assert module._options().stack().zoneout[0] == 0.25
    inputs = [X, *states_for(module)]
    for extras in [{}, {"resets": RESETS}, {"resets": RESETS, "lengths": [4, 4, 4] if kind == "oddity" else LENGTHS}]:
        expected = results_and_gradients(module, plain_call(kind, **extras), inputs)
        with engine_calls() as calls:
            assert_close(results_and_gradients(module, fused_call(**extras), inputs), expected)
            with torch.no_grad():
                results = fused_call(**extras)(module, *inputs)
        assert_close(results, expected[: len(results)])
        assert calls == ["forward", "backward", "forward" if training else "infer"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["oddity", "LSTM"])
def test_double_backward_repeats_the_masks(kind, training):
    def penalised(call):
        def gradients(module, *inputs):
            loss = sum((result**2).sum() for result in call(module, *inputs))
            return list(torch.autograd.grad(loss, [*inputs, *module.parameters()], create_graph=True))

        return gradients

    module = build(kind, dropout=0.2, **DEEP, **NOISE).train(training)
    extras = {"resets": RESETS, "lengths": None if kind == "oddity" else LENGTHS}
    calls = (fused_call(**extras), plain_call(kind, **extras))
    assert_close(*(results_and_gradients(module, penalised(call), [X, *states_for(module)]) for call in calls))


@pytest.mark.parametrize("create_graph", [False, True])
def test_packed_and_padded_agree_and_padding_makes_no_nan(create_graph):
    module, lengths = build("oddity", dropout=0.2, **DEEP, **NOISE), [4, 2, 1]

    def gradients(packed, create_graph):
        torch.manual_seed(1)
        x = X.clone().requires_grad_()
        y, states = module(pack_padded_sequence(x, lengths)) if packed else module(x, lengths=lengths)
        y = pad_packed_sequence(y)[0] if packed else y
        loss = sum((result**2).sum() for result in (y, *states))
        return y, *torch.autograd.grad(loss, [x, *module.parameters()], create_graph=create_graph)

    assert_close(gradients(True, create_graph), gradients(False, False))
    assert_close(gradients(False, create_graph), gradients(True, False))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["oddity", "GRU"])
def test_calling_conventions(kind, frozen):
    live, other = (build(kind, batch_first=flag, **DEEP, **NOISE).eval() for flag in (False, True))
    other, states = freeze(other, "float64") if frozen else other, states_for(live)
    y, *rest = plain_call(kind, resets=RESETS, lengths=LENGTHS)(live, X, *states)
    got = fused_call(resets=RESETS.T.float(), lengths=LENGTHS)(other, X.transpose(0, 1), *states)
    assert_close(got, [y.transpose(0, 1), *rest])
    got = fused_call(resets=RESETS[:, 2].int().tolist())(other, X[:, 2], *(state[:, 2] for state in states))
    assert_close(got, [result[..., 2, :] for result in (y, *rest)])

    expected = plain_call(kind)(live, X, *states)[: 1 + len(states)]
    with torch.no_grad():
        for _ in range(2):  # the second takes the fast path
            y, final = other(X.transpose(0, 1), as_hx(states))
            assert_close((y.transpose(0, 1), final), (expected[0], as_hx(expected[1:])))
        _, final, history = other(X[:0].transpose(0, 1), as_hx(states), resets=RESETS[:0].T, history=True)
    assert_close((final, history), (as_hx(states), as_hx([state[None][:0] for state in states])))


def test_some_histories_alone_have_gradients_and_resets_may_be_refilled():
    module, resets = build("LSTM", **NOISE), RESETS.clone()

    def ours(*arguments):
        history = fused_call(resets=resets)(*arguments)[-1]
        resets.zero_()
        return history

    calls = (ours, lambda *arguments: plain_call("LSTM", resets=RESETS)(*arguments)[-1])
    assert_close(*(results_and_gradients(module, call, [X, *states_for(module)]) for call in calls))


def test_parameters_are_the_numpy_layers():
    for cell, options in [(cells.layer_norm_lstm, DEEP), (cells.lstm_projected, {"proj_size": 3, **DEEP})]:
        module, layer = (
            nn.utils.skip_init(CellLayer, cell, 4, 25, **options),
            fusedrnn.CellLayer(cell, 4, 25, **options),
        )
        prune.identity(module, list(layer.params)[-1])
        module.reset_parameters()
        prune.remove(module, list(layer.params)[-1])
        assert [(n, p.shape) for n, p in module.named_parameters()] == [(n, p.shape) for n, p in layer.params.items()]
        for name, parameter in module.named_parameters():
            if name.startswith(("gain", "shift")):
                assert parameter.tolist() == layer.params[name].tolist()
            else:
                assert 0.15 < parameter.abs().max() <= 0.2
    assert_close(build("oddity").state_dict(), build("oddity").state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_closure_and_the_options_survive_copying(frozen):
    scale = 0.5
    module = CellLayer(lambda x, h: tanh(linear(x, "ih") + scale * linear(h, "hh")), 4, 5, dtype=X.dtype, zoneout=0.25)
    model = nn.ModuleList([module, build("LSTM", **NOISE | {"zoneout": (0.1, 0.2)})]).eval()
    expected, model = [each(X) for each in model], freeze(model, "float64") if frozen else model
    assert "CellLayer(cell, 4, 5, zoneout=0.25" in repr(model)
    assert "proj_size=3, recurrent_dropout=0.3, weight_dropout=0.2, zoneout=(0.1, 0.2)" in repr(model)
    assert b"fusedrnn.torch." not in pickle.dumps(model)
    for replica in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert repr(replica) == repr(model)
        assert_close([each(X) for each in replica], expected)


def test_freezing_and_restoring_keep_the_cell_and_the_options():
    model = nn.ModuleList([build("oddity", **NOISE), build("GRU", weight_dropout=0.5)]).eval()
    before, described = copy.deepcopy(model.state_dict()), repr(model)
    accelerate(model[0], "reference")
    freeze(model, "float64").load_state_dict(before)
    assert not list(model.parameters())
    assert_close(model.state_dict(), before)
    for name in ("gain_l0", "zoneout"):
        with pytest.raises(AttributeError, match=f"{name} cannot be set on a frozen"):
            setattr(model[0], name, 0.5)
    with pytest.raises(RuntimeError, match=r"cannot apply weight_dropout: call eval"):
        model[1].train()(X)
    with pytest.warns(UserWarning, match=r"torch.nn lacks: 1 \(\w*GRU\) has weight_dropout$"):
        restore(model)
    assert (repr(model), type(model[0]), type(model[1])) == (described, CellLayer, GRU)
    assert_close(dict(model.named_parameters()), dict(before))
    model[1].weight_dropout = 0
    assert vars(restore(model)[1]).keys() == vars(nn.GRU(4, 5)).keys()


def test_options_can_be_set_but_a_subclass_keeps_its_own_attribute():
    class Own(nn.GRU):
        def __init__(self):
            super().__init__(4, 5, dtype=X.dtype)
            self.zoneout, self.weight_dropout = 0.5, nn.Dropout()

    module = Own()
    expected = module(X)
    accelerate(module).zoneout = 0.75
    assert (module.zoneout, type(module.weight_dropout), module.recurrent_dropout) == (0.75, nn.Dropout, 0)
    assert_close(module(X), expected)
    module = accelerate(nn.GRU(4, 5, dtype=X.dtype))
    module.zoneout = 1
    assert not module(X)[0].any()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: CellLayer(lambda x, h: x + h, 4, 4), ValueError, "straight into linear"),
        (lambda: CellLayer(cells.gru, 4, 5, proj_size=2), ValueError, "has no projection"),
        (lambda: CellLayer(cells.gru, 4, 5, dropout=0.5), ValueError, "between layers"),
        (lambda: CellLayer(cells.gru, 4, 5, dtype="float32"), TypeError, "dtype must"),
        (lambda: CellLayer(lambda x, h: linear(x, "ih") + h, 4, 5, weight_dropout=0.5), ValueError, "'hh'"),
        (lambda: GRU(4, 5, recurrent_dropout=2), ValueError, "recurrent_dropout must be from 0 to 1"),
        (lambda: LSTM(4, 5, zoneout=[0.1] * 3), ValueError, "each of the 2 states"),
        (lambda: build("oddity")(X, (X, X)), TypeError, "a tuple of 3 tensors"),
        (lambda: build("GRU")(X, resets=RESETS.T), ValueError, r"resets must have shape \(4, 3\)"),
        (lambda: build("GRU")(X, resets=RESETS * 2), ValueError, "0 and 1, got 2"),
        (lambda: build("GRU", torch.bfloat16)(X.bfloat16(), resets=RESETS / 2), ValueError, "0 and 1, got 0.5"),
        (lambda: build("GRU")(X, resets="yes"), TypeError, "resets must"),
        (lambda: build("GRU")(X, history=1), TypeError, "history must"),
        (lambda: build("GRU")(pack_padded_sequence(X, [4, 2, 1]), history=True), ValueError, "lengths="),
        (lambda: build("GRU")(pack_padded_sequence(X, [4, 2, 1]), resets=RESETS), ValueError, "lengths="),
        (lambda: build("GRU", backend="reference")(X, resets=RESETS), ValueError, "cannot take resets"),
        (lambda: build("GRU", backend="reference", zoneout=0.5)(X), ValueError, "zoneout"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("kind", ["oddity", "GRU"])
def test_transforms_autocast_and_other_dtypes_keep_everything(kind):
    module, extras = build(kind, **DEEP, **NOISE).eval(), {"resets": RESETS, "lengths": [4, 3, 4]}
    states = states_for(module)

    def ours(x, resets=RESETS):
        return tree_leaves(module(x, as_hx([s.to(x.dtype) for s in states]), extras["lengths"], resets, True))

    def plain(x):
        return plain_call(kind, **extras)(module, x, *states)

    expected = plain(X)
    assert_close(torch.func.jvp(ours, (X,), (X.cos(),)), torch.func.jvp(plain, (X,), (X.cos(),)))
    mapped = torch.vmap(ours)(torch.stack([-X, X]), torch.stack([~RESETS, RESETS]))
    assert_close([result[1] for result in mapped], expected)
    with engine_calls() as calls:
        module.float()
        with torch.autocast("cpu", torch.float16):
            cast = ours(X.float())
        module.half()
        for results in (cast, ours(X.half())):
            torch.testing.assert_close([result.double() for result in results], expected, rtol=0, atol=0.02)
    assert calls == ["forward"] * 2
    assert module.to("meta")(X.half().to("meta"), resets=RESETS)[0].shape == expected[0].shape


@pytest.mark.parametrize("name", NOISE)
def test_the_loop_draws_masks_of_its_own(name):
    """Each output is 1 times its mask's factor."""
    module, share = RNN(1, 100, nonlinearity="relu", bias=False, dtype=torch.bfloat16, **{name: 0.75}), 0.75
    with torch.no_grad():
        module.weight_ih_l0.fill_(name == "zoneout")
        module.weight_hh_l0.copy_(torch.eye(100) * (name != "zoneout"))
    torch.manual_seed(0)
    x, h = torch.ones(2, 4, 1, dtype=torch.bfloat16), torch.full((1, 4, 100), name != "zoneout", dtype=torch.bfloat16)
    first, second = torch.vmap(module, randomness="same")(x[None], h[None])[0][0]
    assert first.unique().tolist() == [0, 1 if name == "zoneout" else 4]
    assert (first == 0).float().mean() == pytest.approx(share, abs=0.12)
    assert torch.equal(first == 0, second == 0) == (name != "zoneout")
    assert torch.equal(first[0], first[1]) == (name == "weight_dropout")


@pytest.mark.parametrize("kind", ["oddity", "GRU"])
def test_compiling_and_exporting_need_no_graph_break(kind):
    torch.compiler.reset()
    allow_compile()
    module = build(kind, dropout=0.2, **DEEP, **NOISE)
    compiled, inputs = (
        torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
        [X, *states_for(module)],
    )
    with engine_calls() as calls:
        for training in (True, False):
            assert_same(compiled.train(training), module, fused_call(resets=RESETS), *inputs)
        saved, extras = io.BytesIO(), {"resets": RESETS, "history": True}
        torch.export.save(torch.export.export(module, (X,), extras), saved)
        extras["resets"] = ~RESETS
        assert_close(torch.export.load(io.BytesIO(saved.getvalue())).module()(X, **extras), module(X, **extras))
    assert calls == ["forward", "backward"] * 4 + ["forward"] * 2


def test_the_loop_can_be_compiled():
    torch.compiler.reset()
    module, batches = build("oddity", zoneout=0.25).eval(), torch.stack([X[:2], X[2:]])
    mapped = torch.vmap(lambda x: module(x))
    assert_close(torch.compile(mapped, fullgraph=True, backend="aot_eager")(batches), mapped(batches))


class Episodes(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = build(kind, torch.float32, **NOISE)

    def forward(self, x, resets):
        y, _, history = self.rnn(x, resets=resets, history=True)
        return y, history[-1]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["oddity", "LSTM"])
def test_tracing_and_onnx_keep_everything(kind):
    model, file, x = Episodes(kind).eval(), io.BytesIO(), X.float()
    torch.onnx.export(model, (x, RESETS), file, dynamo=False, input_names=["x", "resets"])
    got = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": -x.numpy(), "resets": ~RESETS.numpy()})
    traced = torch.jit.trace(model, (x, RESETS), check_trace=False)
    expected = torch.fx.symbolic_trace(model)(-x, ~RESETS)
    torch.testing.assert_close(expected, model(-x, ~RESETS))
    torch.testing.assert_close([*map(torch.from_numpy, got), *traced(-x, ~RESETS)], [*expected, *expected])
