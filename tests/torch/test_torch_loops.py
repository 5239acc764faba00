"""Training through a Python loop of cells or of one-step calls, against torch.nn's."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch_support import NAMES, assert_same, twins

from fusedrnn.backends import loop_steps
from fusedrnn.torch import explain, loops

DOUBLE = {"dtype": torch.float64}
X = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0), **DOUBLE)


def decoded(module, x, step=lambda module, *arguments: module(*arguments)):
    """Each output goes into the next input."""
    outputs, state = [], None
    for frame in x.unbind():
        frame = frame + outputs[-1][:, :1] if outputs else frame
        if isinstance(module, nn.RNNCellBase):
            outputs.append(flat(state := step(module, frame, state))[0])
        else:
            y, state = step(module, frame.unsqueeze(int(module.batch_first)), state)
            outputs.append(y.squeeze(int(module.batch_first)))
    return torch.stack(outputs), state


def loss(module, x=X, **how):
    return sum(result.sin().sum() for result in flat(decoded(module, x, **how)))


def grads(module):
    return [parameter.grad for parameter in module.parameters()]


def assert_alike(name, scenario, **options):
    ours, theirs = twins(name, 4, 5, **DOUBLE, **options)
    torch.testing.assert_close(scenario(ours), scenario(theirs), rtol=1e-11, atol=1e-12)


@contextmanager
def gemms():
    """The tokens of each GEMM for the weights' gradients."""
    found, flush = [], loop_steps.WeightGradients.flush
    with mock.patch.object(loop_steps.WeightGradients, "flush", lambda self: (found.append(self._tokens), flush(self))):
        yield found


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_has_one_gemm_for_the_weights(name):
    with gemms() as tokens:
        assert_same(*twins(name, 4, 5, **DOUBLE), decoded, X)
    assert tokens == [18]


@given(
    name=st.sampled_from(NAMES),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 150), st.integers(1, 150)),
    bias=st.booleans(),
    layers=st.integers(1, 3),
    batch_first=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
@settings(max_examples=60)
def test_any_shape(name, sizes, bias, layers, batch_first, dtype):
    (steps, batch, width, hidden), generator = sizes, torch.Generator().manual_seed(0)
    options = {} if name.endswith("Cell") else {"num_layers": layers, "batch_first": batch_first}
    options |= {"nonlinearity": "relu"} if name.startswith("RNN") and dtype == torch.float64 and bias else {}
    ours, theirs = twins(name, width, hidden, bias=bias, dtype=dtype, **options)
    x = torch.randn(batch, width, steps, generator=generator, dtype=dtype).permute(2, 0, 1).requires_grad_()
    got, wanted = (torch.autograd.grad(loss(module, x), [x, *module.parameters()]) for module in (ours, theirs))
    for a, b in zip(got, wanted, strict=True):
        assert (a - b).abs().max() <= (4e-6 if dtype == torch.float32 else 1e-13) * max(1, b.abs().max())


def test_a_small_rnn_on_a_large_batch_is_left_to_pytorch():
    with gemms() as tokens, explain() as report:
        assert_same(*twins("RNNCell", 4, 5, **DOUBLE), decoded, X.repeat(1, 50, 1))
    assert tokens == []
    assert "PyTorch is faster for one step of a small RNN on a large batch" in {row.reason for row in report.rows}


def test_float32_is_as_accurate_as_pytorchs():
    x, (ours, theirs) = (
        torch.randn(60, 20, 300, generator=torch.Generator().manual_seed(0)),
        twins("LSTMCell", 300, 200),
    )
    with gemms() as tokens:
        found = [torch.autograd.grad(loss(module, x), [*module.parameters()]) for module in (ours, theirs)]
    assert tokens == [1020, 180]
    for a, b, exact in zip(
        *found, torch.autograd.grad(loss(theirs.double(), x.double()), [*theirs.parameters()]), strict=True
    ):
        assert (a - exact).abs().max() <= max(3 * (b - exact).abs().max(), 1e-6 * exact.abs().max())


def test_a_batch_that_changes_and_states_that_are_strided_or_overwritten():
    def scenario(cell):
        h, total = torch.ones(5, 1, **DOUBLE).expand(5, 2000).t().requires_grad_(), 0
        for batch in (2000, 3, 3, 1):
            h = cell(X[0, :1].expand(batch, 4), h[:batch]).relu_()
            total = total + h.sum()
        return torch.autograd.grad(total, [*cell.parameters()])

    ours, theirs = twins("GRUCell", 4, 5, **DOUBLE)
    torch.testing.assert_close(scenario(ours), scenario(theirs))


@pytest.mark.parametrize("edit", ["in place", "replaced"])
def test_an_edit_between_steps_is_seen(edit):
    def step(cell, *arguments):
        cell.weight_hh.data = cell.weight_hh.data.mul_(0.9) if edit == "in place" else cell.weight_hh.data * 0.9
        return cell(*arguments)

    def scenario(cell):
        (total := loss(cell, step=step)).backward()
        return total, grads(cell)

    assert_alike("LSTMCell", scenario)


def test_an_optimiser_step_before_backward_is_an_error():
    total = loss(cell := twins("GRUCell", 4, 5, **DOUBLE)[0])
    with torch.no_grad():
        cell.weight_hh.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("name", ["GRUCell", "LSTM"])
def test_passes_over_one_graph_do_not_mix(name):
    def scenario(module):
        x, parameters = X.clone().requires_grad_(), [*module.parameters()]
        y, other = decoded(module, x)[0], loss(module, -X)  # a second graph, made before any backward pass
        found = [
            torch.autograd.grad(y[3].sum(), inputs, retain_graph=True) for inputs in (x, parameters[1], parameters)
        ]
        y[1].sum().backward(inputs=[x], retain_graph=True)
        assert grads(module) == [None] * 4
        y.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        other.backward()
        return found, x.grad, grads(module)

    assert_alike(name, scenario)


def test_a_pass_for_the_input_alone_has_no_gemm():
    x, cell = X.clone().requires_grad_(), twins("GRUCell", 4, 5, **DOUBLE)[0]
    with gemms() as tokens:
        torch.autograd.grad(loss(cell, x), x)
        loss(cell.requires_grad_(False), x).backward()
    assert tokens == []


def test_a_pass_that_failed_leaves_nothing_for_the_next():
    def scenario(cell):
        first = cell(X[0])
        total, hook = cell(X[2], cell(X[1], first)).sum(), first.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            total.backward(retain_graph=True)
        hook.remove()
        cell.zero_grad()
        total.backward()
        return grads(cell)

    assert_alike("GRUCell", scenario)


def test_what_needs_a_gradient_may_change_while_a_graph_lives():
    def scenario(cell):
        cell.weight_ih.requires_grad_(False)
        cell.bias_hh.requires_grad_(False)
        first = loss(cell)
        cell.weight_ih.requires_grad_(True)
        (first + loss(cell, -X)).backward()
        return grads(cell)

    assert_alike("GRUCell", scenario)


def test_hooks_run_once_with_the_whole_gradient():
    def scenario(cell):
        seen = []
        cell.weight_hh.register_hook(lambda gradient: (seen.append(gradient.clone()), 2 * gradient)[1])
        cell.bias_ih.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
        loss(cell).backward()
        return sorted(seen, key=torch.Tensor.dim), grads(cell)

    assert_alike("LSTMCell", scenario)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("change", [parametrizations.weight_norm, lambda m, name: prune.l1_unstructured(m, name, 0.5)])
def test_computed_and_tied_weights(change, cached):
    def scenario(cell):
        change(cell, "weight_hh")
        cell.bias_hh = cell.bias_ih
        for _ in range(2):
            with parametrize.cached() if cached else nullcontext():
                loss(cell).backward()
        return grads(cell)

    assert_alike("GRUCell", scenario)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_around_some_steps(reentrant):
    def step(cell, x, h):
        return checkpoint(cell, x, h, use_reentrant=reentrant) if x.sum() > 0 and h is not None else cell(x, h)

    def scenario(cell):
        loss(cell, step=step).backward()
        return grads(cell)

    assert_alike("GRUCell", scenario)


def test_saved_tensor_hooks_may_change_the_layout():
    def scenario(cell):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)
        ):
            loss(cell).backward()
        return grads(cell)

    assert_alike("LSTMCell", scenario)


def test_second_and_batched_derivatives():
    def scenario(cell):
        x = X.clone().requires_grad_()
        dx, dw = torch.autograd.grad(total := loss(cell, x), [x, cell.weight_hh], create_graph=True)
        batched = torch.autograd.grad(total, cell.weight_ih, X[0, 0], is_grads_batched=True, retain_graph=True)
        (total + dx.square().sum() + dw.square().sum()).backward()
        return batched, x.grad, grads(cell)

    assert_alike("GRUCell", scenario)


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_compiled_autograd():
    def scenario(cell):
        total = loss(cell, X[:3])
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: total.backward(), backend="eager")()
        torch.compiler.reset()
        return grads(cell)

    assert_alike("GRUCell", scenario)


@pytest.mark.parametrize(("name", "steps"), [("GRUCell", 0), ("GRU", slice(1)), ("GRU", slice(3))])
@pytest.mark.parametrize("made_by", [nullcontext, torch.inference_mode])
def test_the_state_may_be_overwritten_or_made_in_inference_mode(name, steps, made_by):
    ours, theirs = twins(name, 4, 5, **DOUBLE)
    shape = (3, 5) if name == "GRUCell" else (1, 3, 5)
    with made_by():
        state = torch.ones(shape, **DOUBLE)
    y = flat(ours(X[steps], state))[0]
    with made_by():
        state.zero_()
    y.sum().backward()
    flat(theirs(X[steps], torch.ones(shape, **DOUBLE)))[0].sum().backward()
    torch.testing.assert_close(grads(ours), grads(theirs))


def test_a_stacks_output_is_no_view():
    assert not twins("GRU", 4, 5, 2, **DOUBLE)[0](X[:1])[0].detach_().requires_grad


def test_weights_in_a_living_graph_cannot_be_swapped():
    cell = twins("GRUCell", 4, 5, **DOUBLE)[0]
    h = cell(X[0])
    with pytest.raises(RuntimeError, match="use_count"):
        torch.utils.swap_tensors(cell.weight_ih, nn.Parameter(cell.weight_ih.detach()))
    h.sum().backward()


def test_a_graph_that_was_differentiated_keeps_no_weights():
    cell, made = twins("GRUCell", 4, 5, **DOUBLE)[0], []
    prune.l1_unstructured(cell, "weight_hh", 0.5)
    cell.register_forward_hook(lambda *_: made.append(StorageWeakRef(cell.weight_hh.untyped_storage())))
    (total := loss(cell)).backward()
    assert total.grad_fn
    assert [storage.expired() for storage in made] == [True] * 5 + [False]


def test_threads_share_a_cell():
    def scenario(cell):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: torch.autograd.grad(loss(cell, X * n), [*cell.parameters()]), range(24)))

    assert_alike("LSTMCell", scenario)


def test_distributed_data_parallel(tmp_path):
    class Decoder(nn.Module):
        def __init__(self, cell):
            super().__init__()
            self.cell, self.unused = cell, nn.Linear(1, 1)

        def forward(self, x):
            return loss(self.cell, x)

    def scenario(cell):
        model = nn.parallel.DistributedDataParallel(Decoder(cell), find_unused_parameters=True)
        optimiser = torch.optim.SGD(cell.parameters(), 0.01)
        for _ in range(3):
            model(X).backward()
            optimiser.step()
        return [*cell.parameters()]

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_alike("GRUCell", scenario)
    finally:
        torch.distributed.destroy_process_group()


def test_dropout_between_layers_follows_the_seed():
    layer = twins("LSTM", 4, 50, num_layers=2, dropout=0.5, **DOUBLE)[0]

    def seeded(x, seed=0):
        torch.manual_seed(seed)
        return decoded(layer, x)[0][..., :2]

    assert not torch.equal(seeded(X), seeded(X, 1))
    torch.testing.assert_close(torch.no_grad()(seeded)(X), seeded(X))
    assert torch.autograd.gradcheck(seeded, X[:2, :1].clone().requires_grad_())


@pytest.mark.parametrize("ending", ["abandoned", "input only", "failed", "whole"])
def test_nothing_outlives_the_graph(ending):
    gc.collect()
    gc.disable()
    try:
        before, cell, x = len(loops._loops), twins("GRUCell", 4, 5, **DOUBLE)[0], X.clone().requires_grad_()
        total, weight = loss(cell, x), weakref.ref(cell.weight_hh)
        assert len(loops._loops) == before + 1
        if ending == "failed":
            x.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                total.backward()
        elif ending != "abandoned":
            total.backward(inputs=[x] if ending == "input only" else None)
        del total, cell
        if ending == "failed":  # the engine keeps a failed pass's queue until its next one
            x.new_ones((), requires_grad=True).backward()
        assert (len(loops._loops), weight()) == (before, None)
    finally:
        gc.enable()
